"""The methods that a call of an object can reach, and the functions behind them."""

import functools
from collections.abc import Iterable
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from ray_torchsource._core.code.reader import effects_of

CALL_METHODS = ("forward", "__call__", "predict_step")

_assigned_by_class: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()


def assigned_in_a_call(cls: type) -> frozenset[str]:
    """The attribute names that a call of the class's instances may assign, on any object.

    A call is `forward`, `__call__` or `predict_step`, with the class's own methods that those name.
    """
    if cls not in _assigned_by_class:
        methods = reached_methods(cls, CALL_METHODS)
        effects = [effects_of(layer.__code__) for _, method in methods for layer in layers_of(method)]
        assigned = frozenset(name for effect in effects for _, name in effect.assigned)
        assigned |= {target.name for effect in effects for target, _ in effect.defaults if target.attributes}
        _assigned_by_class[cls] = assigned.union(*[effect.moved for effect in effects])
    return _assigned_by_class[cls]


def reached_methods(cls: type, entries: Iterable[str]) -> list[tuple[str, Any]]:
    """The methods named in `entries` and those that they reach through `self`, as (name, function).

    Properties count as methods. Those of `nn.Module` itself are skipped.
    """
    bases = [base for base in cls.__mro__ if base.__module__ != "torch.nn.modules.module"]
    found: dict[tuple[str, int], Any] = {}
    pending = [(name, False) for name in entries]
    while pending:
        name, with_overridden = pending.pop()
        definitions = [vars(base)[name] for base in bases if name in vars(base)]
        if not with_overridden:
            definitions = definitions[:1]
        for position, definition in enumerate(definitions):
            method = function_of(definition)
            if method is None or (name, position) in found:
                continue
            found[name, position] = method
            for layer in layers_of(method):
                effects = effects_of(layer.__code__)
                pending += [(attribute, False) for attribute in effects.own_attributes]
                if effects.hands_on_self:
                    pending += [(attribute, True) for attribute in effects.attributes]
    return [(name, found[name, position]) for name, position in sorted(found)]


def function_of(member: Any) -> FunctionType | None:
    """The function behind a class's member, if that is a method or a property of any kind."""
    kind = type(member)
    if kind is FunctionType:
        return member
    if issubclass(kind, staticmethod | classmethod):
        return function_of(member.__func__)
    if issubclass(kind, property):
        return function_of(member.fget)
    if issubclass(kind, functools.cached_property | functools.partialmethod):
        return function_of(member.func)
    if kind.__module__ == "functools" and hasattr(member, "__wrapped__"):
        return function_of(member.__wrapped__)
    return None


def layers_of(function: FunctionType) -> list[FunctionType]:
    """A function and those in its closure: for a decorated one, each wrapper and the function itself."""
    layers = [function]
    for layer in layers:
        for value in closure_of(layer).values():
            if type(value) is FunctionType and value not in layers:
                layers.append(value)
    return layers


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that a function uses, by name."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    return variables
