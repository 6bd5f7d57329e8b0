"""Checks of users' arguments and of optional packages."""

import math
import sys
from collections.abc import Collection, Iterable
from enum import Enum
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType
from typing import Any


def whole_number(name: str, value: object, *, minimum: int = 1) -> int:
    """Returns `value` as an int, or raises an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number of {minimum} or more, but got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be {minimum} or more, but got {value!r}.")
    return int(value)


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    """Returns `value`, or raises an error that lists the choices."""
    value = value.value if isinstance(value, Enum) else value  # Ray has one for its batch formats.
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}.")
    return value


def require(module: str, *, extra: str) -> ModuleType:
    """Imports an optional package, or says which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This feature needs {module}. In a clone of ray-torchsource, run: pip install '.[{extra}]'",
            name=module,
        ) from error


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional package, which is never imported just to ask."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def amount(name: str, value: object) -> float | None:
    """Returns a number of CPUs, GPUs or bytes, or None for None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be 0 or more, but got {value!r}.")
    return float(value)


def column_list(argument: str, names: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{argument} must be a list of column names, but got {names!r}.")
    if len(set(listed)) < len(listed):
        raise ValueError(f"{argument} names a column twice: {names!r}.")
    return tuple(listed)
