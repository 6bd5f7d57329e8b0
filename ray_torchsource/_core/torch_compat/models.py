"""Compiled models, hooks and state dicts."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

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


def has_thread_settings() -> bool:
    """Whether this thread is inside autocast, a profiler or a mode, none of which another thread would be."""
    modes = torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
    return bool(modes) or torch.is_autocast_enabled("cpu") or torch.autograd._profiler_enabled()


def shallow_copy(layer: nn.Module) -> nn.Module:
    """It shares the layer's tensors and children, but each can be replaced in the copy alone."""
    duplicate = object.__new__(type(layer))
    vars(duplicate).update(vars(layer), _modules=dict(layer._modules), _parameters=dict(layer._parameters))
    return duplicate


def with_children(layer: nn.Module, children: dict[str, nn.Module]) -> nn.Module:
    """A shallow copy that has these children in the place of its own."""
    duplicate = shallow_copy(layer)
    duplicate._modules.update(children)
    return duplicate


def own_values(layer: nn.Module) -> dict[str, Any]:
    """Its attributes, with its weights, buffers and children."""
    return vars(layer) | layer._parameters | layer._buffers | layer._modules


def state_of(layers: list[nn.Module]) -> list[Any]:
    """It differs once one of the layers has got a hook or another attribute, or a weight was written to."""
    state: list[Any] = []
    for layer in layers:
        state.append(has_forward_hooks(layer))
        for value in own_values(layer).values():
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_inference():
                state.append((id(value), value._version, value.data_ptr()))
            else:
                state.append(value if type(value) in (bool, int, float, str) else id(value))
    return state


# What libraries call in the place of `assert`. A mode sees it only where the condition is no tensor.
ASSERTION = torch._assert


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Whether a convolution of it, or with it, gives its result in that layout."""
    return torch._prims_common.suggest_memory_format(tensor) == torch.channels_last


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


def reduced_in_full(layer: nn.Module) -> tuple[Any, ...] | None:
    """For a pickler, a layer that is parametrized or compiled in place. None for any other layer."""
    state = dict(vars(layer))
    compiled = state.pop("_compiled_call_impl", None)
    if compiled is None and not parametrize.is_parametrized(layer):
        return None
    compiler = None if compiled is None else inspect.getclosurevars(compiled).nonlocals["self"]
    kind = parametrize.type_before_parametrizations(layer)
    return object.__new__, (kind,), (state, compiler), None, None, _restore


def _restore(layer: nn.Module, saved: tuple[dict[str, Any], Any]) -> None:
    state, compiler = saved
    vars(layer).update(state)
    if parametrize.is_parametrized(layer):
        parametrize._inject_new_class(layer)
        for name in layer._modules["parametrizations"]:  # type: ignore[union-attr]
            parametrize._inject_property(layer, name)
    if compiler is not None:
        layer._compiled_call_impl = compiler(layer._call_impl)
