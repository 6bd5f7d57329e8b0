"""The settings among the globals and enclosing variables that a function names."""

import os
from collections import OrderedDict, deque
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ray_torchsource._core.code import CALL_METHODS, Read, closure_of, effects_of, function_of
from ray_torchsource._core.held import attributes_of
from ray_torchsource._store.identity import kinds
from ray_torchsource._store.identity.state import State

_NAMES_OF_PLACES = ("__file__", "__name__", "__class__", "__doc__", "__spec__", "__package__")


class Variables:
    """Picks the values that count among a function's variables. `Walk` explains `knows_hooks`."""

    def __init__(self, state: State, knows_hooks: bool) -> None:
        self._state = state
        self._knows_hooks = knows_hooks

    def named_by(self, function: FunctionType) -> dict[str, Any]:
        """The values by name, which for a piece of a variable is dotted, such as "args.threshold"."""
        effects = effects_of(function.__code__)
        closure = closure_of(function)
        reads: dict[str, list[Read]] = {}
        for read in effects.reads:
            if not read.is_parameter and read.root not in _NAMES_OF_PLACES:
                reads.setdefault(read.root, []).append(read)
        variables: dict[str, Any] = {}
        for name in sorted(reads):
            value = closure.get(name, function.__globals__.get(name))
            if not self._state.has_variable(name, value):
                variables |= self._as_read(name, value, reads[name])
        for name, value in list(variables.items()):
            if isinstance(value, type) and name.rpartition(".")[2] in effects.called:
                variables[f"{name}()"] = _constructors(value)
            if type(value) is str:
                variables[name] = _without_folder(value, function.__globals__.get("__file__"))
        return variables

    def _as_read(self, name: str, value: Any, reads: list[Read]) -> dict[str, Any]:
        """A variable, or only the pieces that are read of it: `args.threshold` says nothing of `args.out`."""
        if type(value) is dict and all(read.key is not None and not read.attributes for read in reads):
            keys = {read.key for read in reads}
            settings = {key: item for key, item in self._state.settings_in(value) if key in keys}
            if not settings and self._state.has_keys_of(value):
                return {}
            value = settings
        if type(value) in (dict, OrderedDict, list, deque) and not self._knows_hooks:
            if isinstance(value, dict):
                value = type(value)(self._state.settings_in(value))
            value = _without_activations(value)
            return {name: value} if value else {}
        is_module = issubclass(type(value), ModuleType)
        if is_module and not kinds.is_users_module(value.__name__):
            return {name: value}
        if kinds.is_irrelevant(type(value)) or issubclass(type(value), type):
            return {name: value}
        attributes = attributes_of(value) or {}
        wanted = {read.attributes[0] if read.attributes else "" for read in reads}
        if not is_module and not wanted <= attributes.keys():
            return {name: value}
        pieces: dict[str, Any] = {}
        for attribute in sorted(wanted & attributes.keys()):
            held = attributes[attribute]
            if attribute not in _NAMES_OF_PLACES and not self._is_state_of(value, attribute, held):
                further = [read for read in reads if read.attributes[:1] == (attribute,)]
                further = [read._replace(attributes=read.attributes[1:]) for read in further]
                pieces |= self._as_read(f"{name}.{attribute}", held, further)
        return pieces

    def _is_state_of(self, holder: Any, name: str, value: Any) -> bool:
        if issubclass(type(holder), ModuleType):
            return self._state.has_variable(name, value) or self._state.has_attribute(name, value)
        is_mode = name == "training" and issubclass(type(holder), nn.Module)
        return is_mode or self._state.has_attribute(
            name, value, self._state.call_of(type(holder), CALL_METHODS)
        )


def _constructors(cls: type) -> list[FunctionType]:
    """The user's code that runs when the class is called."""
    functions = []
    for base in filter(kinds.is_users_class, cls.__mro__):
        for name in ("__init__", "__post_init__"):
            function = function_of(vars(base).get(name))
            # The one that `dataclass` writes differs between versions of Python.
            if function is not None and not function.__code__.co_qualname.startswith("__create_fn__"):
                functions.append(function)
    return functions


def _without_folder(text: str, script: Any) -> str:
    """A text without the script's own folder, as in a path that was made from `__file__`."""
    folder = os.path.dirname(script) if isinstance(script, str) else ""
    if len(folder) > 1 and f"{text}{os.sep}".startswith(folder + os.sep):
        return text.removeprefix(folder)
    return text


def _without_activations(container: Any) -> Any:
    """A dict or list without the tensors in it, which a forward hook may have put there."""
    if isinstance(container, dict):
        return type(container)((key, item) for key, item in container.items() if not _may_be_activation(item))
    return [item for item in container if not _may_be_activation(item)]


def _may_be_activation(value: Any, depth: int = 4) -> bool:
    if depth > 0 and isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return all(_may_be_activation(item, depth - 1) for item in items)
    return value is None or isinstance(value, kinds.ARRAYS)
