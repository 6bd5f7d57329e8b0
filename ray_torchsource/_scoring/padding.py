"""Whether a job's outputs show how far their batch was padded, although the model takes an attention mask."""

from collections.abc import Callable, Mapping, Sequence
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
    """Watches `postprocess` on one batch, and changes nothing that it does."""

    def __init__(self, mask: torch.Tensor) -> None:
        super().__init__()
        self._mask = mask
        self._has_used_the_mask = False
        self._has_pooled = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        given = list(leaves([*arguments, *(keywords or {}).values()]))
        self._has_used_the_mask |= any(value is self._mask for value in given)
        if any(word in getattr(function, "__name__", "") for word in _OVER_AN_AXIS):
            self._has_pooled |= any(map(self._has_tokens, given))
        return function(*arguments, **(keywords or {}))

    def shows_padding(self, outputs: Mapping[str, Any]) -> bool:
        """Whether the tokens were pooled without the mask, or an output has an entry for each."""
        pools_blindly = self._has_pooled and not self._has_used_the_mask
        return pools_blindly or any(map(self._has_tokens, outputs.values()))

    def _has_tokens(self, value: Any) -> bool:
        return self._mask.shape[1] in getattr(value, "shape", ())[1:]
