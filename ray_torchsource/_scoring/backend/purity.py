"""Whether a call of a module is a pure function of its input and its weights, so that a graph can replace it.

The layers of torch, torchvision and timm are, unless they assign attributes. Any other class has to show it
in its bytecode: it may name only its own layers, weights and settings, and the torch functions that
`recording.py` lists. That leaves it no way to draw, to keep state, or to reach anything outside.
"""

import dis
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from ray_torchsource._core.code import assigned_in_a_call, reached_methods, with_inner
from ray_torchsource._core.torch_compat.models import has_forward_hooks, is_compiled, own_values
from ray_torchsource._scoring.backend.recording import RECORDED_NAMES

_LIBRARIES = ("torch.nn.modules.", "torchvision.models.", "torchvision.ops.", "timm.")
_MODULES = (torch, nn, nn.functional)
_BUILTINS = ("len", "range", "enumerate", "zip", "reversed", "int", "float", "tuple", "list", "min", "max")
_ATTRIBUTES = RECORDED_NAMES | {"nn", "functional", "float32"}
_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_", "IMPORT_", "YIELD_")
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")


def can_be_copied(layer: nn.Module) -> bool:
    """Hooks and state belong to the user's own layer, and would miss a call of its copy."""
    is_patched = "forward" in vars(layer)
    return not (
        is_patched or is_compiled(layer) or has_forward_hooks(layer) or assigned_in_a_call(type(layer))
    )


def is_a_librarys(module: nn.Module) -> bool:
    """Whether it is built wholly from the libraries' layers, with no hooks or state."""
    return all(_is_from_a_library(layer) and can_be_copied(layer) for layer in module.modules())


def is_pure(module: nn.Module) -> bool:
    """Whether a call of it changes nothing, and reads nothing but its input and what `state_of` lists."""
    for layer in module.modules():
        if not can_be_copied(layer):
            return False
        if not (_is_from_a_library(layer) or _has_pure_code(layer)):
            return False
        if any(map(_is_foreign_function, vars(layer).values())):
            return False
    return True


def _is_from_a_library(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").startswith(_LIBRARIES)


def _is_foreign_function(value: Any) -> bool:
    """A library's layer may have been given the user's function, as its activation for instance."""
    function = getattr(value, "func", value)  # Of a `partial`.
    if not callable(function) or isinstance(function, type):
        return False
    return not (getattr(function, "__module__", None) or "").startswith(("torch", "timm."))


def _has_pure_code(layer: nn.Module) -> bool:
    cls = type(layer)
    if cls.__call__ is not nn.Module.__call__ or cls.__getattr__ is not nn.Module.__getattr__:
        return False
    methods = reached_methods(cls, ["forward"])
    values = own_values(layer)
    names = {name for name, _ in methods} | {name for name, value in values.items() if _is_settled(value)}
    # A name of torch's is harmless only while the layer has nothing else under it.
    class_attributes = set(dir(cls)) - set(dir(nn.Module))
    names |= _ATTRIBUTES - values.keys() - class_attributes
    return all(_is_from_a_library(method) or _is_pure_method(method, names) for _, method in methods)


def _is_settled(value: Any) -> bool:
    """Whether the value can change only in ways that `state_of` shows."""
    if type(value) is tuple:
        return all(map(_is_settled, value))
    is_plain = value is None or type(value) in (bool, int, float, str, torch.Size, torch.dtype)
    return is_plain or isinstance(value, torch.Tensor | nn.Module) or _is_torch_function(value)


def _is_torch_function(value: Any) -> bool:
    name = getattr(value, "__name__", "")
    return name in RECORDED_NAMES and any(getattr(module, name, None) is value for module in _MODULES)


def _is_pure_method(method: FunctionType, attributes: set[str]) -> bool:
    defaults = (*(method.__defaults__ or ()), *(method.__kwdefaults__ or {}).values())
    if method.__closure__ or any(isinstance(value, torch.Tensor | nn.Module) for value in defaults):
        return False
    if not _is_settled(defaults):
        return False
    return all(_is_pure_code(code, method, attributes) for code in with_inner(method.__code__))


def _is_pure_code(code: CodeType, method: FunctionType, attributes: set[str]) -> bool:
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(_EFFECTS):
            return False
        if instruction.opname in _ATTRIBUTE_READS and instruction.argval not in attributes:
            return False
        if instruction.opname == "LOAD_GLOBAL" and not _is_harmless_global(instruction.argval, method):
            return False
    return True


def _is_harmless_global(name: str, method: FunctionType) -> bool:
    if name not in method.__globals__:
        return name in _BUILTINS
    value = method.__globals__[name]
    return any(value is module for module in _MODULES) or _is_torch_function(value)
