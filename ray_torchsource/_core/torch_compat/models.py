"""Compiled models, hooks and state dicts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

# The child under which torch.compile's wrapper holds the model, and so a part of each state dict key.
COMPILED_CHILD = "_orig_mod"


def uncompiled(model: nn.Module) -> nn.Module:
    return dict(model.named_children()).get(COMPILED_CHILD, model)


def is_compiled(layer: nn.Module) -> bool:
    """Whether it runs as a graph, which knows nothing of a change to its layers."""
    is_graph = isinstance(layer, torch.jit.ScriptModule | torch.fx.GraphModule)
    return is_graph or uncompiled(layer) is not layer or layer._compiled_call_impl is not None


def has_forward_hooks(layer: nn.Module) -> bool:
    """Its own, or those that torch runs for every module."""
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(everywhere or layer._forward_hooks or layer._forward_pre_hooks)


def shallow_copy(layer: nn.Module) -> nn.Module:
    """It shares the layer's tensors and children, but each can be replaced in the copy alone."""
    duplicate = object.__new__(type(layer))
    vars(duplicate).update(vars(layer), _modules=dict(layer._modules), _parameters=dict(layer._parameters))
    return duplicate


def named_children(layer: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike torch's method, it names a child that is there twice each time."""
    return [(name, child) for name, child in layer._modules.items() if child is not None]


def times_written(tensor: torch.Tensor) -> int:
    """A count that rises whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def layer_versions(state: Mapping[str, Any]) -> dict[str, Any]:
    """Where a state dict keeps the version that each layer was saved with."""
    return getattr(state, "__dict__", {}).setdefault("_metadata", {})


def exported_by_position(module: nn.Module) -> int:
    """How many arguments an exported program's module takes by position alone. 0 for any other module."""
    spec = getattr(module, "_in_spec", None)
    if spec is None or spec.type is not tuple or spec.num_children != 2:
        return 0
    return spec.child(0).num_children
