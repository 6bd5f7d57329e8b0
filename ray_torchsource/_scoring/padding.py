"""Whether a job's outputs show how far their batch was padded, although the model takes an attention mask."""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ray_torchsource._core.tree import leaves

# What pools or normalises over an axis.
_OVER_AN_AXIS = (
    "mean",
    "sum",
    "max",
    "min",
    "std",
    "var",
    "median",
    "norm",
    "pool",
    "softmax",
    "topk",
    "sort",
)


def is_padded_in_front(mask: Any) -> bool:
    """Most models count positions from the start of the padding, so then a row depends on its batch."""
    return isinstance(mask, torch.Tensor) and mask.ndim == 2 and not bool(mask[:, :1].all())


class PaddingWatch(TorchFunctionMode):
    """Watches `call` and `postprocess` on one batch, and changes nothing that they do.

    Args:
        mask: The batch's.
        watches_call: The model runs inside what is watched, and has to be seen to get the mask.
    """

    def __init__(self, mask: torch.Tensor, *, watches_call: bool = False) -> None:
        super().__init__()
        self._mask = mask
        self._watches_call = watches_call
        self._model_has_the_mask = not watches_call
        self._has_generated = False
        self._has_used_the_mask = False
        self._has_pooled = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        given = [*arguments, *(keywords or {}).values()]
        if self._watches_call and (method := _running_method()) is not None:
            self._note_model(method, given)
        else:
            self._has_used_the_mask |= self._has_the_mask(given)
            if any(word in getattr(function, "__name__", "") for word in _OVER_AN_AXIS):
                self._has_pooled |= any(map(self._has_tokens, leaves(given)))
        return function(*arguments, **(keywords or {}))

    def _note_model(self, method: FrameType, given: list[Any]) -> None:
        is_generate = method.f_code.co_name == "generate"
        if is_generate and not self._has_generated:  # Whisper takes the mask, but computes nothing with it.
            self._model_has_the_mask |= self._has_the_mask(list(method.f_locals.values()))
        self._has_generated |= is_generate
        self._model_has_the_mask = self._model_has_the_mask or self._has_the_mask(given)

    def _has_the_mask(self, values: list[Any]) -> bool:
        return any(value is self._mask for value in leaves(values))

    def shows_padding(self, outputs: Mapping[str, Any]) -> bool:
        """Whether the tokens were pooled without the mask, or an output has an entry for each."""
        if not self._model_has_the_mask:
            return True
        if self._has_generated and any(map(_has_sequences, outputs.values())):
            return True  # Generated tokens are padded to the longest of their batch.
        pools_blindly = self._has_pooled and not self._has_used_the_mask
        return pools_blindly or any(map(self._has_tokens, outputs.values()))

    def _has_tokens(self, value: Any) -> bool:
        return self._mask.shape[1] in getattr(value, "shape", ())[1:]


def _running_method() -> FrameType | None:
    """The innermost "forward" or "generate" method that is under way in this thread."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("forward", "generate") and code.co_varnames[:1] == ("self",):
            return frame
        frame = frame.f_back
    return None


def _has_sequences(column: Any) -> bool:
    return any(isinstance(row, list | tuple | Mapping) or getattr(row, "ndim", 0) for row in column)
