"""The adapter for any `torch.nn.Module`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.borrowing import borrowed
from ray_torchsource._scoring.channels_last import with_channels_last
from ray_torchsource._scoring.inputs import ATTENTION_MASK, Arguments, Batch, argument_names, choose_arguments


class Forward(Adapter):
    """A module, which gets the fields that its `forward` asks for."""

    _arguments: Arguments | None = None  # The first batch decides them.

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        return isinstance(model, nn.Module)

    def __call__(self, batch: Batch) -> Any:
        return self._chosen(batch).call(self._faster, batch)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with borrowed(self.model, self.calling.device) as self.device:
            self._faster = with_channels_last(self.model, autocast=bool(self.calling.autocast))
            yield

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        return self._chosen(batch).names

    def takes_mask(self) -> bool:
        return ATTENTION_MASK in (self.calling.inputs or argument_names(self.model))

    def _chosen(self, batch: Batch) -> Arguments:
        if self._arguments is None:
            self._arguments = choose_arguments(self.model, batch, self.calling.inputs)
        return self._arguments
