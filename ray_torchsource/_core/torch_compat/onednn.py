"""oneDNN's kernels for x86, through the operators that torch registers for its own compiler."""

import functools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor


class Geometry(NamedTuple):
    """A convolution's arguments besides its tensors."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int


class Activation(NamedTuple):
    """A function that a kernel applies to its result, under oneDNN's name, such as "hardtanh" with (0, 6)."""

    name: str = "none"
    scalars: tuple[float, ...] = ()

    def apply_in_place(self, tensor: Tensor) -> None:
        """By torch's own function, for a kernel that has not."""
        name = "silu" if self.name == "swish" else self.name
        getattr(torch.nn.functional, name)(tensor, *self.scalars, inplace=True)


def is_usable() -> bool:
    """Whether this CPU and this build of torch have the kernels, and the user has not turned them off."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


@functools.cache
def outruns_mkl() -> bool:
    """Whether its matrix products beat torch's usual ones. MKL leaves AVX-512 unused on AMD's CPUs."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkl.is_available():
        return False
    try:
        with Path("/proc/cpuinfo").open() as file:
            return "AuthenticAMD" in file.read(1024)
    except OSError:
        return False


def unobserved() -> AbstractContextManager[None]:
    """No `TorchFunctionMode` sees the calls in this `with` block."""
    return torch._C.DisableTorchFunction()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `torch.nn.functional.linear`, for contiguous tensors. The weight may be a `packed_matrix`."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def packed_matrix(weight: Tensor, rows: int) -> Tensor:
    """A copy in the layout that suits an input of so many rows. It is right for any other input too."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def packed_filters(weight: Tensor, geometry: Geometry, input_shape: torch.Size) -> Tensor:
    """The weight in the layout that suits this input. It is right for any other input too."""
    stride, padding, dilation, groups = geometry
    weight = weight.clone(memory_format=torch.channels_last)
    return torch.ops.mkldnn._reorder_convolution_weight(
        weight, padding, stride, dilation, groups, input_shape
    )


def convolution(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    residual: Tensor | None,
    then: Activation,
    *,
    in_place: bool = False,
) -> Tensor:
    """`then(conv2d(x) + residual)`, on channels-last tensors. `in_place` puts that into the residual."""
    stride, padding, dilation, groups = geometry
    shared = filters, bias, padding, stride, dilation, groups
    kernel = torch.ops.mkldnn._convolution_pointwise
    if residual is None:
        return kernel(x, *shared, then.name, then.scalars, "")
    name = None if then == Activation() else then.name
    after = "add", 1.0, name, then.scalars, ""
    if in_place:
        return torch.ops.mkldnn._convolution_pointwise_.binary(residual, x, *shared, *after)
    return kernel.binary(x, residual, *shared, *after)


class Grid(NamedTuple):
    """The 256 numbers that a tensor of `uint8` stands for: `(value - zero) * step`."""

    step: float
    zero: int


class Quantized(NamedTuple):
    """A tensor of `uint8`, with what its values mean."""

    values: Tensor
    grid: Grid


class Int8Weight(NamedTuple):
    """A packed weight of `int8`, with the step of each output channel, and as many zeros."""

    packed: Tensor
    steps: Tensor
    zeros: Tensor


_UNIT_GRID = Grid(1.0, 0)


def packed_int8_matrix(weight: Tensor, steps: Tensor) -> Int8Weight:
    packed = torch.ops.onednn.qlinear_prepack(weight.contiguous(), None)
    return Int8Weight(packed, steps, torch.zeros(len(steps), dtype=torch.int64))


def int8_linear(x: Quantized, weight: Int8Weight) -> Tensor:
    """As `torch.nn.functional.linear` without a bias, in float32."""
    output = *_UNIT_GRID, torch.float32
    return torch.ops.onednn.qlinear_pointwise(x.values, *x.grid, *weight, None, *output, "none", [], "")


def packed_int8_filters(
    weight: Tensor, steps: Tensor, geometry: Geometry, grid: Grid, input_shape: torch.Size
) -> Int8Weight:
    """The weight in the layout that suits this input. It is right for any other input too."""
    packed = torch.ops.onednn.qconv_prepack(weight.contiguous(), steps, *grid, *geometry, input_shape)
    return Int8Weight(packed, steps, torch.zeros(len(steps), dtype=torch.int64))


def int8_convolution(
    x: Quantized,
    filters: Int8Weight,
    bias: Tensor,
    geometry: Geometry,
    residual: Quantized | Tensor | None,
    then: Activation,
    grid: Grid | None,
) -> Tensor:
    """`then(conv2d(x) + residual)`, on this grid or else in float32. Tensors are channels-last.

    The residual must have the result's type, and is overwritten.
    """
    inputs = x.values, *x.grid, *filters
    output = (*_UNIT_GRID, torch.float32) if grid is None else (*grid, None)
    activation = then.name, then.scalars, ""
    kernel = torch.ops.onednn.qconv2d_pointwise
    if residual is None:
        return kernel(*inputs, bias, *geometry, *output, *activation)
    values, its_grid = residual if isinstance(residual, Quantized) else (residual, _UNIT_GRID)
    return kernel.binary(*inputs, values, bias, *geometry, *output, *its_grid, "sum", 1.0, *activation)
