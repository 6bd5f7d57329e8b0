"""Giving a model's linear layers another kernel, while all its code runs as it is."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._core.torch_compat.models import is_compiled

# From the input as a matrix, the weight and the bias to the result. None leaves the product to torch.
Product = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]

LEAST_WEIGHTS = 2**15  # Of a layer that gains from another kernel.
_LEAST_FLOPS = 10**7  # Of one product that gains from oneDNN's float32 kernel.
_CALLS_BEFORE_PACKING = 8  # So many calls gain about what packing a weight costs.
_USUAL_ROWS = 1024


class LinearLayers(TorchFunctionMode):
    """Inside its `with` block, this thread's float32 calls of `functional.linear` go to `product`.

    Attributes:
        calls: The torch functions that it has seen. Each takes a few microseconds longer for that.
        flops: Those of the products that it has replaced.
    """

    def __init__(self, product: Product) -> None:
        super().__init__()
        self._product = product
        self.calls = 0
        self.flops = 0

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        if not torch.compiler.is_compiling():
            self.calls += 1
            if function is functional.linear and not keywords:
                result = self._linear(*arguments)
                if result is not None:
                    return result
        return function(*arguments, **(keywords or {}))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not _is_plain_product(x, weight, bias):
            return None
        result = self._product(x.reshape(-1, x.shape[-1]).contiguous(), weight, bias)
        if result is None:
            return None
        self.flops += 2 * x.numel() * len(weight)
        return result.view(*x.shape[:-1], len(weight))


def _is_plain_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Anything else is left to torch, which also knows what to raise."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    if not (_is_plain(x) and _is_plain(weight) and weight.ndim == 2 and weight.is_contiguous()):
        return False
    if bias is not None and not (_is_plain(bias) and bias.shape == weight.shape[:1] and bias.is_contiguous()):
        return False
    return x.ndim > 0 and x.numel() > 0 and x.shape[-1] == weight.shape[1]


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested or tensor.layout != torch.strided:
        return False
    # Under `torch.vmap`, a tensor is a wrapper without memory of its own.
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.func.debug_unwrap(tensor) is tensor


def float_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """It reads the layer's own weight in each call, so it takes no memory and misses no change."""
    return onednn.linear(x, weight, bias) if _gains(x, weight) else None


def _gains(x: Tensor, weight: Tensor) -> bool:
    return len(x) >= 4 and 2 * len(x) * weight.numel() >= _LEAST_FLOPS


class PackedProducts:
    """As `float_product`, on copies in the kernel's own layout, which it would else make in each call.

    Args:
        weights: Those that may be copied. The caller vouches that they do not change.
        room: The most bytes for the copies.
    """

    def __init__(self, weights: Iterable[Tensor], room: float) -> None:
        self._weights = {id(weight): weight for weight in weights}  # Held, so that no other gets an id.
        self._room = room
        self._lock = threading.Lock()
        self._calls: Counter[int] = Counter()
        self._packed: dict[int, Tensor] = {}

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if not _gains(x, weight):
            return None
        if id(weight) in self._weights and self._is_due(weight):
            self._packed[id(weight)] = onednn.packed_matrix(weight, _USUAL_ROWS)
        return onednn.linear(x, self._packed.get(id(weight), weight), bias)

    def _is_due(self, weight: Tensor) -> bool:
        with self._lock:
            self._calls[id(weight)] += 1
            if self._calls[id(weight)] != _CALLS_BEFORE_PACKING or weight.nbytes > self._room:
                return False
            self._room -= weight.nbytes
            return True


def notices_a_mode(layer: nn.Module) -> bool:
    """Whether the layer runs otherwise inside any mode. Torch's attention then leaves its fused path."""
    return is_compiled(layer) or isinstance(layer, nn.MultiheadAttention)
