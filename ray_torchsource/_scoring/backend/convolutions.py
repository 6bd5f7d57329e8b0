"""The float32 kernel of a fused convolution."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._scoring.backend.fusing import Convolution, is_within

Kernels = dict[fx.Node, Callable[..., Any]]  # By the node that each replaces.
Packed = dict[Any, Any]  # The weights as the kernels take them, which all programs of a network share.

_LARGEST_INPUT = 1e12  # Far enough from float32's end for the sums of the layers that follow.


class NotFinite(ValueError):
    """A fused ReLU would turn NaN into 0, where torch's passes it on."""


def finite_nodes(convolutions: list[Convolution]) -> set[fx.Node]:
    """Those that need no check, since a kernel or a pooling has made them from checked tensors."""
    results = {convolution.last for convolution in convolutions}
    pooled = {user for node in results for user in node.users if user.target is functional.max_pool2d}
    return results | pooled


def check_finite(tensor: Tensor) -> None:
    # Torch reduces a tensor quickly only along its own layout.
    values = tensor.permute(0, 2, 3, 1) if tensor.stride(1) == 1 else tensor
    if not is_within(values, _LARGEST_INPUT):
        raise NotFinite("A convolution's input holds NaN or a huge number, which int8 cannot stand for.")


class InputChecks:
    """Makes a convolution's source and residual channels-last, and checks those that are not in `finite`."""

    def __init__(self, convolution: Convolution, finite: set[fx.Node]) -> None:
        self._checks_source = convolution.source not in finite
        self._checks_residual = convolution.residual not in finite

    def __call__(self, source: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        source = _as_input(source, checks=self._checks_source)
        if residual is not None:
            residual = _as_input(residual, checks=self._checks_residual)
        return source, residual


class FloatKernel:
    """Takes the tensors of the convolution's source and residual, in any layout."""

    def __init__(self, convolution: Convolution, packed: Packed, finite: set[fx.Node]) -> None:
        self._convolution = convolution
        self._checks = InputChecks(convolution, finite)
        key = ("float32", convolution.identity)
        if key not in packed:
            weight, bias = convolution.folded()
            shape = convolution.source.meta["shape"]
            packed[key] = onednn.packed_filters(weight, convolution.geometry, shape), bias
        self._filters, self._bias = packed[key]

    def __call__(self, source: Tensor, residual: Tensor | None = None) -> Tensor:
        source, residual = self._checks(source, residual)
        geometry = self._convolution.geometry
        activation = self._convolution.activation
        in_place = self._convolution.may_overwrite_residual
        return onednn.convolution(
            source, self._filters, self._bias, geometry, residual, activation, in_place=in_place
        )


def _as_input(tensor: Tensor, *, checks: bool) -> Tensor:
    if checks:
        check_finite(tensor)
    return tensor.contiguous(memory_format=torch.channels_last)
