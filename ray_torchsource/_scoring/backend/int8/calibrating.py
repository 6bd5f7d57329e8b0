"""Watching a model in float32 on a few rows, to decide how each of its layers runs in int8."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._scoring.backend.arithmetic import Arithmetic
from ray_torchsource._scoring.backend.convolutions import FloatKernel, Kernels, Packed
from ray_torchsource._scoring.backend.fusing import Convolution
from ray_torchsource._scoring.backend.int8 import TINY
from ray_torchsource._scoring.backend.int8.arithmetic import Layers, named_weights
from ray_torchsource._scoring.backend.int8.convolutions import Int8Kernel
from ray_torchsource._scoring.backend.int8.linear import Int8Linear, smoothing_for
from ray_torchsource._scoring.backend.int8.vectors import as_text
from ray_torchsource._scoring.backend.products import LEAST_WEIGHTS

_HEADROOM = 1.25  # Other rows have larger values, and cutting those off costs more than a coarser grid does.
# A layer stays in float32 if its result is further off than this, as a share of its norm.
_MOST_LINEAR_ERROR = 0.05
_MOST_CONVOLUTION_ERROR = 0.03
_TRIED_TOKENS = 8  # Of each call, to measure that error on.
_TRIED_IMAGES = 4
_TRIED_SIDE = 64


def _range_of(extremes: list[Tensor]) -> list[float]:
    return [float(min(extremes)) * _HEADROOM, float(max(extremes)) * _HEADROOM]


def _error(found: Tensor, exact: Tensor) -> float:
    return float((found - exact).norm() / exact.norm().clamp_min(TINY))


class _SeenLinear:
    """What has gone into one linear layer."""

    def __init__(self, weight: Tensor) -> None:
        self.flops = 0
        self._weight = weight
        self._largest = weight.new_zeros(weight.shape[1])
        self._tokens: list[Tensor] = []

    def note(self, x: Tensor) -> None:
        self.flops += 2 * len(x) * self._weight.numel()
        x = x[x.sum(1).isfinite()]
        if len(x):
            self._largest = torch.maximum(self._largest, x.abs().amax(0))
            self._tokens.append(x[:: -(-len(x) // _TRIED_TOKENS)].clone())

    def settings(self) -> dict[str, Any] | None:
        """None if it has to stay in float32."""
        if not self._tokens:
            return None
        smoothing = smoothing_for(self._weight, self._largest)
        tokens = torch.cat(self._tokens[:: -(-len(self._tokens) // _TRIED_TOKENS)])
        found = Int8Linear(self._weight, smoothing)(tokens, None)
        if _error(found, functional.linear(tokens, self._weight)) <= _MOST_LINEAR_ERROR:
            return {"smoothing": as_text(smoothing)}
        return None


class _SeenConvolution:
    """What has gone into one fused convolution, and has come out of it."""

    def __init__(self, convolution: Convolution, packed: Packed) -> None:
        self.flops = 0
        self._convolution = convolution
        self._packed = packed
        self._inputs: list[Tensor] = []  # The least and the most of each call.
        self._outputs: list[Tensor] = []
        self._means: list[Tensor] = []
        self._patches: list[Tensor] = []

    def note(self, source: Tensor, result: Tensor) -> None:
        self.flops += 2 * result.numel() * self._convolution.weight[0].numel()
        pixels = source.permute(0, 2, 3, 1).reshape(-1, source.shape[1])
        self._inputs += pixels.aminmax()
        self._outputs += result.permute(0, 2, 3, 1).aminmax()
        self._means.append(pixels.mean(0))
        self._patches.append(source[:1, :, :_TRIED_SIDE, :_TRIED_SIDE].clone())
        if len(self._patches) > _TRIED_IMAGES:  # The first ones stay, and the latest.
            del self._patches[-2]

    def settings(self) -> dict[str, Any] | None:
        """None if it has to stay in float32."""
        if not self._patches:
            return None
        settings = {
            "input": _range_of(self._inputs),
            "output": _range_of(self._outputs),
            "means": as_text(torch.stack(self._means).mean(0)),
        }
        alone = self._convolution.without_activation()
        in_int8 = Int8Kernel(alone, self._packed, settings, gives_bytes=False)
        exact = FloatKernel(alone, self._packed, set())
        errors = [_error(in_int8(patch), exact(patch)) for patch in self._patches]  # type: ignore[arg-type]
        return settings if sum(errors) / len(errors) <= _MOST_CONVOLUTION_ERROR else None


class Observer(Arithmetic):
    """Computes in float32, and notes what each layer of `modules` gets."""

    is_exact = False  # It has to see every batch.

    def __init__(self, modules: list[nn.Module]) -> None:
        self._weights = named_weights(modules)
        self._names = {id(weight): name for name, weight in self._weights.items()}
        self._seen: dict[str, _SeenLinear | _SeenConvolution] = {}

    def kernels(self, convolutions: list[Convolution], packed: Packed) -> Kernels:
        kernels = super().kernels(convolutions, packed)
        for convolution in convolutions:
            if (name := self._names.get(id(convolution.weight))) is not None:
                seen: Any = self._seen.setdefault(name, _SeenConvolution(convolution, packed))
                kernels[convolution.last] = functools.partial(_observed, kernels[convolution.last], seen)
        return kernels

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        name = self._names.get(id(weight))
        if name is not None and weight.numel() >= LEAST_WEIGHTS:
            seen: Any = self._seen.setdefault(name, _SeenLinear(weight))
            seen.note(x)
        return super().product(x, weight, bias)

    def layers(self) -> Layers:
        """The settings of those that are to run in int8."""
        with torch.no_grad():
            settings = {name: seen.settings() for name, seen in self._seen.items()}
        return {name: own for name, own in settings.items() if own is not None}

    def flops(self, names: Sequence[str] | None = None) -> int:
        """What these layers have computed, or else all that it has seen."""
        return sum(self._seen[name].flops for name in (self._seen if names is None else names))


def _observed(
    kernel: Callable[..., Tensor], seen: _SeenConvolution, source: Tensor, *others: Tensor
) -> Tensor:
    result = kernel(source, *others)
    with onednn.unobserved():
        seen.note(source, result)
    return result


class UnfusedConvolutions(TorchFunctionMode):
    """Counts the operations of the convolutions that torch itself computes inside its `with` block."""

    flops = 0

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        if function in (functional.conv1d, functional.conv2d, functional.conv3d) and len(arguments) > 1:
            self.flops += 2 * result.numel() * arguments[1][0].numel()
        return result


def without_rows(modules: list[nn.Module]) -> Layers:
    """The settings that need no look at the data: each large linear layer, without smoothing."""
    linears = [layer for module in modules for layer in module.modules() if isinstance(layer, nn.Linear)]
    large = {id(layer.weight) for layer in linears if layer.weight.numel() >= LEAST_WEIGHTS}
    return {
        name: {"smoothing": as_text(torch.ones(1))}
        for name, weight in named_weights(modules).items()
        if id(weight) in large
    }
