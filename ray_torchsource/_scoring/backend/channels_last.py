"""The lesser speed-up: a library's convolutional network runs on a copy whose weights are channels-last.

The layout changes no value, but code can see it, through `view` or `as_strided`. So only networks that are
built wholly from the layers of torch, torchvision and timm get it, which support it. The user's own code
around such a network gets tensors in the usual layout.
"""

from typing import Any

import torch
from torch import nn

from ray_torchsource._core.torch_compat.models import (
    named_children,
    shallow_copy,
    times_written,
    with_children,
)
from ray_torchsource._core.tree import is_dense, map_leaves
from ray_torchsource._scoring.backend.purity import can_be_copied, is_a_librarys

LEAST_CONVOLUTIONS = 4  # Fewer gain less than changing the layout twice costs.


def with_channels_last(module: nn.Module, *, autocast: bool, is_fixed: bool = False) -> nn.Module:
    """A module that gives the same outputs, or `module` itself. Nothing in `module` is changed.

    Unless no code can change the weights, as `is_fixed` says, they are copied anew for each call.
    """
    if not can_be_copied(module):
        return module
    is_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    if is_called and is_a_librarys(module):
        return _running_on_a_copy(module, is_fixed) if _gains(module, autocast) else module
    faster = {
        name: with_channels_last(child, autocast=autocast, is_fixed=is_fixed)
        for name, child in named_children(module)
    }
    if all(faster[name] is child for name, child in named_children(module)):
        return module
    return with_children(module, faster)


def _gains(module: nn.Module, autocast: bool) -> bool:
    weights = [layer.weight for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    if len(weights) < LEAST_CONVOLUTIONS or any(type(weight) is not nn.Parameter for weight in weights):
        return False
    # A GPU's kernels for this layout are the ones in half precision.
    is_half = autocast or weights[0].itemsize == 2
    return weights[0].is_cpu or (weights[0].device.type in ("cuda", "xpu") and is_half)


def _converted(module: nn.Module) -> nn.Module:
    duplicate = with_children(module, {name: _converted(child) for name, child in named_children(module)})
    if isinstance(duplicate, nn.Conv2d):
        # Unlike `contiguous`, `clone` gives a 1 x 1 kernel the strides too.
        weight = duplicate.weight.detach().clone(memory_format=torch.channels_last)
        duplicate.weight = nn.Parameter(weight, requires_grad=False)
    return duplicate


def _running_on_a_copy(module: nn.Module, is_fixed: bool) -> nn.Module:
    """Its children stay the user's, so code that calls one of them by itself runs as it always did."""
    duplicate = shallow_copy(module)
    duplicate.forward = _Forward(module, is_fixed)
    return duplicate


class _Forward:
    """Calls the converted copy for a batch of images, and the user's network for all else."""

    def __init__(self, module: nn.Module, is_fixed: bool) -> None:
        self._module = module
        self._fixed_copy = _converted(module) if is_fixed else None
        self._takes_the_layout = True
        self.__wrapped__ = module.forward  # It gives the names of the arguments.

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = [*arguments, *keywords.values()]
        if (
            not self._takes_the_layout
            or len(given) != 1
            or not _is_images(given[0])
            or torch.is_grad_enabled()
        ):
            return self._module(*arguments, **keywords)
        with torch.inference_mode(False):  # Only an ordinary tensor counts how often it is written to.
            images = given[0].detach().clone(memory_format=torch.channels_last)
        converted = _converted(self._module) if self._fixed_copy is None else self._fixed_copy
        try:
            output = converted(images) if arguments else converted(**dict.fromkeys(keywords, images))
        except Exception:
            # If the input is at fault, this raises too. If not, the layout was.
            output = self._module(*arguments, **keywords)
            self._takes_the_layout = False
            return output
        if times_written(images):  # The caller may count on seeing that change in its own tensor.
            self._takes_the_layout = False
            return self._module(*arguments, **keywords)
        return map_leaves(_in_the_usual_layout, output)


def _is_images(value: Any) -> bool:
    return is_dense(value) and value.ndim == 4 and value.is_contiguous()


def _in_the_usual_layout(leaf: Any) -> Any:
    # `contiguous` would leave the strides of a 1 x 1 map as they are.
    is_map = is_dense(leaf) and leaf.ndim > 2
    return leaf.clone(memory_format=torch.contiguous_format) if is_map else leaf
