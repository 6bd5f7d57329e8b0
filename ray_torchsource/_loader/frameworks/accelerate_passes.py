"""A pass over our loader, as accelerate sees it.

accelerate keeps a stack of the loaders that are being read. `accumulate` asks the top one whether this is
its last batch. `gather_for_metrics` assumes batches of one size, so while a pass of ours is on the stack,
`Accelerator`'s two ways of gathering are replaced. They act as before for any other loader.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, ClassVar

import torch

from ray_torchsource._core.torch_compat.versions import warn_if_untested
from ray_torchsource._loader.frameworks.gathering import Share, gathered_objects, gathered_tensor, trimmed
from ray_torchsource._loader.passes import Step
from ray_torchsource._loader.source import Piece
from ray_torchsource._loader.state import Order


def gradient_state() -> Any:
    """The state that all Accelerators share, or None if none was made."""
    shared = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    if shared is None or not shared._shared_state:
        return None
    warn_if_untested("accelerate")
    return shared()


def is_for_accelerate(loader: Any, state: Any, *, is_a_loop: bool) -> bool:
    """Whether a pass goes on the stack. One that only feeds another loader's training loop does not."""
    if loader._ties.link is not None or not state.in_dataloader:
        return True
    is_sequential = loader._now.source.order == Order.SEQUENTIAL
    return loader._options.evaluates or (is_a_loop and (is_sequential or not torch.is_grad_enabled()))


class AcceleratedPass:
    """One pass's steps. It reads one ahead only when accelerate asks whether there is another."""

    remainder = 0  # accelerate is to cut nothing off itself.

    def __init__(self, loader: Any, steps: Iterator[Step], state: Any) -> None:
        self._ties = loader._ties
        self.ranks = loader._ties.reads_for or loader._opener.ranks()
        self._batch_size = loader.batch_size
        self._is_sequential = loader._now.source.order == Order.SEQUENTIAL
        self._steps = steps
        self._state = state
        self._piece = Piece()
        self._ahead: deque[Step | Exception | None] = deque()

    def steps(self) -> Iterator[Step]:
        before = self._ties.current
        self._ties.current = self
        self._state._add_dataloader(self)
        _Replacements.install()
        try:
            while (step := self._ahead.popleft() if self._ahead else next(self._steps, None)) is not None:
                if isinstance(step, Exception):
                    raise step
                self._piece = step.piece
                yield step
        finally:
            _Replacements.remove()
            if self._state.initialized:
                self._state._remove_dataloader(self)
            self._ties.current = before
            self._steps = iter(())

    @property
    def end_of_dataloader(self) -> bool:
        if not self._ahead:
            try:
                self._ahead.append(next(self._steps, None))
            except Exception as error:  # It belongs to the next step.
                self._ahead.append(error)
        return self._ahead[0] is None

    def gather(self, data: Any) -> Any:
        """As `Accelerator.gather`, for tensors that differ in their number of rows."""
        from accelerate.utils import recursively_apply

        return recursively_apply(gathered_tensor, data, None, self.ranks, error_on_other_type=True)

    def gather_for_metrics(self, data: Any, use_gather_object: bool = False) -> Any:
        """Each sample's result once."""
        from accelerate import PartialState
        from accelerate.utils import recursively_apply

        piece = self._piece
        indices = piece.indices if self._is_sequential else None
        share = Share(piece.size, piece.repeated, self._batch_size, indices)
        if not use_gather_object:
            try:
                recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
            except TypeError:
                use_gather_object = True
        if PartialState().num_processes == 1:
            return trimmed(data, share) if use_gather_object else recursively_apply(trimmed, data, share)
        if use_gather_object:
            return gathered_objects(data, share, self.ranks)
        return recursively_apply(gathered_tensor, data, share, self.ranks)


def current_pass(accelerator: Any) -> AcceleratedPass | None:
    """The pass on top of the stack, if it is one of ours."""
    active = accelerator.gradient_state.active_dataloader
    return active if isinstance(active, AcceleratedPass) else None


class _Replacements:
    """Our ways of gathering, on accelerate's class for as long as any pass of ours is open."""

    _open = 0
    _originals: ClassVar[dict[str, Any]] = {}

    @classmethod
    def install(cls) -> None:
        from accelerate import Accelerator

        cls._open += 1
        if cls._open == 1:
            for name, replace in {"gather": _gather, "gather_for_metrics": _gather_for_metrics}.items():
                cls._originals[name] = getattr(Accelerator, name)
                setattr(Accelerator, name, replace(cls._originals[name]))

    @classmethod
    def remove(cls) -> None:
        cls._open -= 1
        # A pass that the user still holds is closed while the interpreter shuts down.
        if not cls._open and (accelerate := sys.modules.get("accelerate")) is not None:
            for name, original in cls._originals.items():
                setattr(accelerate.Accelerator, name, original)


def _gather(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def gather(self: Any, tensor: Any) -> Any:
        current = current_pass(self)
        if current is None:
            return original(self, tensor)
        # The user may have taken `gather_for_metrics` from the Accelerator before the pass began.
        if sys._getframe(1).f_code.co_qualname == "Accelerator.gather_for_metrics":
            return current.gather_for_metrics(tensor)
        if self.num_processes == 1 or current.ranks.count != self.num_processes:
            return original(self, tensor)
        return current.gather(tensor)

    return gather


def _gather_for_metrics(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def gather_for_metrics(self: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        current = current_pass(self)
        if current is None:
            return original(self, input_data, use_gather_object)
        return current.gather_for_metrics(input_data, use_gather_object)

    return gather_for_metrics
