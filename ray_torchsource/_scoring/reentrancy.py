"""Whether a module can score several batches at once, and in any order, with no way to tell.

It cannot if it has hooks, keeps state, or draws random numbers. A library's layer shows that in what its code
assigns and names. A layer of the user's has to be pure in the back end's sense, and such layers must not
both hold tensors and write to any in place.
"""

import dis
import functools
import re
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, dtype, nn

from ray_torchsource._core.code import (
    CALL_METHODS,
    assigned_in_a_call,
    effects_of,
    layers_of,
    reached_methods,
    with_inner,
)
from ray_torchsource._core.held import held, is_users_file
from ray_torchsource._core.torch_compat.models import (
    has_forward_hooks,
    is_compiled,
    own_values,
    with_children,
)
from ray_torchsource._core.tree import is_dense, leaves
from ray_torchsource._scoring.backend.purity import is_pure

_LIBRARIES = ("torch.nn.", "torchvision.", "timm.", "transformers.")
_DRAWS = re.compile(
    r"rand(om|n|int|perm)?(_|_like)?|bernoulli_?|multinomial|normal_?|uniform_?|gumbel_softmax"
)
_DRAWING_LAYERS = (nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)
_DRAWING_ONLY_IN_TRAINING = ("DropPath", "StochasticDepth")
# What a user's layer may read from the output of a model of transformers.
_OUTPUT_FIELDS = ("logits", "last_hidden_state", "pooler_output", "image_embeds", "text_embeds")
# A model of transformers puts this keyword into its config for the length of a call.
_KEPT_IN_THE_CONFIG = "is_causal"
_UNCHANGEABLE = (tuple, type, FunctionType, BuiltinFunctionType, dtype)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def stays_as_it_is(module: nn.Module, function: object) -> bool:
    """Whether neither a call of the module, nor of the user's function beside it, can change the module."""
    return is_reentrant(module) and not reaches(function, module)


def is_reentrant(module: nn.Module) -> bool:
    """For a module in eval mode."""
    if not all(map(_is_reentrant_layer, module.modules())):
        return False
    own = [layer for layer in module.modules() if not _is_a_librarys(type(layer))]
    holds_tensors = any(isinstance(leaf, Tensor) for layer in own for leaf in leaves(own_values(layer)))
    methods = [method for cls in set(map(type, own)) for method in _methods(cls)]
    return not (holds_tensors and any(map(_writes_in_place, methods)))


def reaches(function: object, module: nn.Module) -> bool:
    """Whether the user's function has a way to the module, or to a setting or a weight of it."""
    parts = [module, *(part for layer in module.modules() for part in own_values(layer).values())]
    changeable = {id(part) for part in parts if not (part is None or isinstance(part, _UNCHANGEABLE))}
    memory = set(map(_memory_of, parts)) - {None}
    for _, value, _ in held((function,)):
        if id(value) in changeable or _memory_of(value) in memory:
            return True
        if isinstance(value, FunctionType) and _names_a_file_of_the_users(value):
            return True
    return False


def _memory_of(value: Any) -> int | None:
    """The address that a tensor shares with its views, and with NumPy's."""
    while isinstance(value, np.ndarray):
        value = value.base
    if type(value) is nn.Parameter:
        value = value.data
    return value.untyped_storage().data_ptr() if is_dense(value) else None


def _names_a_file_of_the_users(function: FunctionType) -> bool:
    """Whatever such a module holds is within the function's reach."""
    names = [name for code in with_inner(function.__code__) for name in code.co_names]
    modules = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    files = [vars(module).get("__file__") for module in modules if isinstance(module, ModuleType)]
    return any(map(is_users_file, filter(None, files)))


def _is_reentrant_layer(layer: nn.Module) -> bool:
    """Apart from its children."""
    if is_compiled(layer) or layer.training or has_forward_hooks(layer) or "forward" in vars(layer):
        return False
    attributes = [value for name, value in vars(layer).items() if name not in _OF_EVERY_MODULE]
    if any(map(_is_unknown_code, leaves(attributes))):
        return False
    cls: type = type(layer)
    if _is_a_librarys(cls):
        return not isinstance(layer, _DRAWING_LAYERS) and _is_reentrant_library_class(cls)
    names = [*layer._modules, *(name for name in _OUTPUT_FIELDS if not hasattr(layer, name))]
    alone = with_children(layer, dict.fromkeys(names, nn.Identity()))
    return is_pure(alone) and not any(_KEPT_IN_THE_CONFIG in _texts(method) for method in _methods(cls))


def _is_unknown_code(value: Any) -> bool:
    """A layer that is kept in a list is among no module's children, so nothing has looked at it."""
    function = getattr(value, "func", value)  # Of a `partial`.
    if not callable(function) or isinstance(function, type):
        return False
    is_a_librarys = (getattr(function, "__module__", None) or "").startswith(("torch", *_LIBRARIES))
    is_a_draw = _DRAWS.fullmatch(getattr(function, "__name__", "")) is not None
    return isinstance(function, nn.Module) or is_a_draw or not is_a_librarys


def _methods(cls: type) -> list[FunctionType]:
    return [function for _, method in reached_methods(cls, CALL_METHODS) for function in layers_of(method)]


@functools.cache
def _is_reentrant_library_class(cls: type) -> bool:
    if assigned_in_a_call(cls) - {_KEPT_IN_THE_CONFIG}:
        return False
    if cls.__name__ in _DRAWING_ONLY_IN_TRAINING or issubclass(cls, nn.modules.batchnorm._BatchNorm):
        return True  # A batch norm counts its batches, but only in training.
    methods = _methods(cls)
    return not (any(map(_writes_to_its_own, methods)) or any(map(_DRAWS.fullmatch, _names(methods))))


def _names(functions: list[FunctionType]) -> Iterator[str]:
    """All that these functions name, and that the helpers in their own files do."""
    functions = list(functions)
    for function in functions:
        for code in with_inner(function.__code__):
            for name in code.co_names:
                yield name
                helper = function.__globals__.get(name)
                if not isinstance(helper, FunctionType) or helper in functions:
                    continue
                if helper.__globals__ is function.__globals__:
                    functions.append(helper)


def _writes_to_its_own(method: FunctionType) -> bool:
    effects = effects_of(method.__code__)
    return any(map(effects.is_self, effects.written | effects.filled))


def _writes_in_place(method: FunctionType) -> bool:
    """To any tensor, as `x += y`, `x.add_(y)` and `torch.add(x, y, out=x)` do."""
    for code in with_inner(method.__code__):
        if any(name.endswith("_") for name in code.co_names):
            return True
        if any(step.opname == "BINARY_OP" and "=" in step.argrepr for step in dis.get_instructions(code)):
            return True
    return not {"out", "inplace"}.isdisjoint(_texts(method))


def _is_a_librarys(cls: type) -> bool:
    return cls.__module__.startswith(_LIBRARIES)


def _texts(method: FunctionType) -> list[str]:
    """The texts among its constants, which include the keywords of its calls."""
    constants = [code.co_consts for code in with_inner(method.__code__)]
    return [constant for constant in leaves(constants) if isinstance(constant, str)]
