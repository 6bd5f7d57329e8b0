"""The adapter for `call=`, where the user's function calls any object."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ray_torchsource._core.tree import leaves
from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.borrowing import borrowed, in_eval_mode
from ray_torchsource._scoring.inputs import ATTENTION_MASK, Batch, argument_names
from ray_torchsource._scoring.signatures import with_samples


class Call(Adapter):
    """Runs `call(model, batch)`.

    A module, or a tuple or dict with modules, is moved to the device. Any other object stays where it is,
    and so do its batches. The modules among its attributes are only put in eval mode.
    """

    runs_users_code = True

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        return calling.call is not None

    def __call__(self, batch: Batch) -> Any:
        call = with_samples(self.calling.call, batch)
        return call(self.model, batch.selected(self.calling.inputs))

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self.moves_batches = bool(_modules_in(self.model))
        with contextlib.ExitStack() as stack:
            for module in reversed(_modules_in(self.model)):  # The first one's device gets the batches.
                self.device = stack.enter_context(borrowed(module, self.calling.device))
            for module in self._held_modules():
                stack.enter_context(in_eval_mode(module))
            yield

    def takes_mask(self) -> bool:
        """The first batch shows whether `call` passes it on."""
        return any(ATTENTION_MASK in argument_names(module) for module in self.modules())

    def generates(self) -> bool:
        return any(hasattr(module, "generate") for module in self.modules())

    def modules(self) -> list[nn.Module]:
        return _modules_in(self.model) + self._held_modules()

    def _held_modules(self) -> list[nn.Module]:
        if isinstance(self.model, nn.Module):
            return []
        return _modules_in(getattr(self.model, "__dict__", {}))


def _modules_in(value: Any) -> list[nn.Module]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, nn.Module)]
