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
    """As `torch.nn.functional.linear`, for contiguous tensors."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def packed_filters(weight: Tensor, geometry: Geometry, input_shape: torch.Size) -> Tensor:
    """The weight in the layout that suits this input. It is right for any other input too."""
    stride, padding, dilation, groups = geometry
    weight = weight.clone(memory_format=torch.channels_last)
    return torch.ops.mkldnn._reorder_convolution_weight(
        weight, padding, stride, dilation, groups, input_shape
    )


def convolution(
    x: Tensor, filters: Tensor, bias: Tensor, geometry: Geometry, residual: Tensor | None, then: Activation
) -> Tensor:
    """`then(conv2d(x) + residual)`, on channels-last tensors."""
    stride, padding, dilation, groups = geometry
    shared = filters, bias, padding, stride, dilation, groups
    kernel = torch.ops.mkldnn._convolution_pointwise
    if residual is None:
        return kernel(x, *shared, then.name, then.scalars, "")
    name = None if then == Activation() else then.name
    return kernel.binary(x, residual, *shared, "add", 1.0, name, then.scalars, "")
