"""A fused convolution in int8, and the pooling between two of them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._core.torch_compat.onednn import Grid, Int8Weight, Quantized
from ray_torchsource._scoring.backend.convolutions import Packed, check_finite
from ray_torchsource._scoring.backend.fusing import Convolution, as_pair
from ray_torchsource._scoring.backend.int8 import LARGEST_WEIGHT, TINY
from ray_torchsource._scoring.backend.int8.vectors import from_text

_CORRECTIONS = 2  # Of the weights in one kernel. Few need more.


def grid_for(least: float, most: float) -> Grid:
    """The one that spans these numbers. Zero is on it, since a convolution pads with that."""
    least = min(least, 0.0)
    step = max(max(most, 0.0) - least, TINY) / 255
    return Grid(step, round(-least / step))


def quantized(tensor: Tensor | Quantized, grid: Grid) -> Quantized:
    """A new tensor on this grid, unless it is on one already."""
    if isinstance(tensor, Quantized):
        return tensor
    check_finite(tensor)
    shifted = (tensor * (1 / grid.step)).add_(grid.zero - 128).clamp_(-128, 127).round_()
    integers = shifted.to(torch.int8).contiguous(memory_format=torch.channels_last)
    return Quantized(integers.view(torch.uint8).bitwise_xor_(128), grid)


def _as_new_floats(tensor: Tensor | Quantized) -> Tensor:
    if isinstance(tensor, Quantized):
        return tensor.values.float().sub_(tensor.grid.zero).mul_(tensor.grid.step)
    check_finite(tensor)
    return tensor.clone(memory_format=torch.channels_last)


class _Filters(NamedTuple):
    weight: Int8Weight
    bias: Tensor
    lost: Tensor  # For each output and input channel, the sum of what the rounding took from the weights.


def _rounded(weights: Tensor) -> Tensor:
    """Each row rounded so that its sum changes little.

    Neighbouring pixels are alike, so the sum of a kernel's errors matters far more than each one does.
    """
    rounded = weights.round()
    if weights.shape[-1] == 1:
        return rounded
    errors = rounded - weights
    for _ in range(_CORRECTIONS):
        excess = errors.sum(-1, keepdim=True).round_().sign_()
        worst = (errors * excess).max(-1, keepdim=True).indices
        rounded.scatter_add_(-1, worst, -excess)
        errors.scatter_add_(-1, worst, -excess)
    return rounded.clamp_(-LARGEST_WEIGHT, LARGEST_WEIGHT)


def _filters_of(convolution: Convolution, grid: Grid) -> _Filters:
    weight, bias = convolution.folded()
    steps = weight.abs().amax((1, 2, 3)).clamp_min(TINY) / LARGEST_WEIGHT
    exact = weight.flatten(2) / steps[:, None, None]
    rounded = _rounded(exact)
    lost = (exact - rounded).sum(2) * steps[:, None]
    integers = rounded.to(torch.int8).reshape(weight.shape)
    shape = convolution.source.meta["shape"]
    return _Filters(
        onednn.packed_int8_filters(integers, steps, convolution.geometry, grid, shape), bias, lost
    )


class Int8Kernel:
    """Takes its source and its residual as floats or as bytes.

    Args:
        convolution, packed: As for `FloatKernel`.
        settings: The layer's, from a calibration.
        gives_bytes: All steps that use the result take a `Quantized`.
    """

    def __init__(
        self, convolution: Convolution, packed: Packed, settings: dict[str, Any], *, gives_bytes: bool
    ) -> None:
        self._convolution = convolution
        self._source_grid = grid_for(*settings["input"])
        self._result_grid = grid_for(*settings["output"]) if gives_bytes else None
        key = ("int8", convolution.identity)
        if key not in packed:
            packed[key] = _filters_of(convolution, self._source_grid)
        self._weight, bias, lost = packed[key]
        # The bias makes up for what the rounded weights lose on the mean input.
        groups = convolution.geometry.groups
        means = from_text(settings["means"]).view(groups, 1, -1)
        self._bias = bias + (lost.view(groups, -1, lost.shape[1]) * means).sum(2).flatten()

    def __call__(
        self, source: Tensor | Quantized, residual: Tensor | Quantized | None = None
    ) -> Tensor | Quantized:
        source = quantized(source, self._source_grid)
        if residual is None:
            return self._convolve(source, None, self._result_grid)
        if isinstance(residual, Quantized) and self._result_grid is not None:
            if not self._convolution.may_overwrite_residual:
                residual = Quantized(residual.values.clone(), residual.grid)
            return self._convolve(source, residual, self._result_grid)
        result = self._convolve(source, _as_new_floats(residual), None)
        return result if self._result_grid is None else quantized(result, self._result_grid)

    def _convolve(
        self, source: Quantized, residual: Tensor | Quantized | None, grid: Grid | None
    ) -> Tensor | Quantized:
        geometry = self._convolution.geometry
        then = self._convolution.activation
        result = onednn.int8_convolution(source, self._weight, self._bias, geometry, residual, then, grid)
        return result if grid is None else Quantized(result, grid)


def is_plain_pooling(node: fx.Node) -> bool:
    """Whether `max_pooled` can do this step."""
    if node.target is not functional.max_pool2d:
        return False
    return as_pair(node.kwargs["dilation"]) == [1, 1] and not node.kwargs["ceil_mode"]


def max_pooled(x: Tensor | Quantized, kernel_size: Any, **options: Any) -> Tensor | Quantized:
    """As `functional.max_pool2d`, which refuses channels-last bytes."""
    if not isinstance(x, Quantized):
        return functional.max_pool2d(x, kernel_size, **options)
    above, left = as_pair(options["padding"])
    values = functional.pad(x.values, (left, left, above, above))
    strides = as_pair(options["stride"] or kernel_size)
    for axis, size, stride in zip((2, 3), as_pair(kernel_size), strides, strict=True):
        values = functools.reduce(torch.maximum, values.unfold(axis, size, stride).unbind(-1))
    return Quantized(values.contiguous(memory_format=torch.channels_last), x.grid)
