"""What a dataset holds: the objects in its attributes, its transforms, its closures and its code."""

import functools
import logging
import site
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ray_torchsource._core.code import closure_of, with_inner

_MAX_DEPTH = 12
_MAX_OBJECTS = 50_000
_MAX_ITEMS = 4096
_DATA = (str, bytes, int, float, type(None), Path, np.generic, np.ndarray)
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")
_INSTALLED = tuple(
    f"{folder}/"
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parents[1],
    )
)


def is_users_file(path: str) -> bool:
    """Whether a source file belongs neither to Python, to an installed package, nor to us."""
    return not path.startswith((*_INSTALLED, "<frozen"))


def held(root: object, *, stop_at: Callable[[Any], bool] | None = None) -> Iterator[tuple[str, Any, Any]]:
    """Yields (path, object, its holder), nearest first. A path is the same in every process.

    It runs no code of the objects', and does not look into lists of data, or into what `stop_at` picks.
    """
    seen, queue = {id(root): root}, deque([("", root, 0)])
    while queue and len(seen) < _MAX_OBJECTS:
        path, holder, depth = queue.popleft()
        for name, value in _contents(holder):
            if id(value) not in seen and not issubclass(type(value), str | int | float | ModuleType):
                seen[id(value)] = value
                yield f"{path}.{name}", value, holder
                if stop_at is not None and stop_at(value):
                    continue
                if depth < _MAX_DEPTH and not (_is_data(value) or issubclass(type(value), logging.Logger)):
                    queue.append((f"{path}.{name}", value, depth + 1))


def is_or_holds(root: object, kind: type) -> bool:
    """Whether `root` is of this class, or wraps such an object at any depth."""
    return isinstance(root, kind) or any(isinstance(value, kind) for _, value, _ in held(root))


def _contents(value: Any) -> Iterable[tuple[object, Any]]:
    kind = type(value)
    if issubclass(kind, type):
        return _class_contents(value)
    if kind is FunctionType:
        return _function_contents(value)
    if kind is MethodType:
        return [("self", value.__self__), ("function", value.__func__)]
    if issubclass(kind, functools.partial):
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    found: list[tuple[object, Any]] = [*(attributes_of(value) or {}).items(), ("class", kind)]
    if issubclass(kind, dict):
        items = [item for item in islice(dict.items(value), _MAX_ITEMS) if type(item[0]) in (str, int)]
        found += [] if _are_records([child for _, child in items]) else items
    elif kind in (list, tuple) and not _are_records(value):
        found += enumerate(value[:_MAX_ITEMS])
    return found


def _is_data(value: object) -> bool:
    return issubclass(type(value), _DATA) or hasattr(type(value), "__torch_function__")


def _are_records(values: list[Any] | tuple[Any, ...]) -> bool:
    return len(values) > 64 and all(
        _is_data(values[at]) or issubclass(type(values[at]), tuple | list | dict)
        for at in (0, len(values) // 2, -1)
    )


def attributes_of(value: Any) -> dict[str, Any] | None:
    """An instance's own attributes, read without any of its code. None if it can have none."""
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        attributes = None
    for base in type(value).__mro__:
        if not vars(base).get("__slots__"):
            continue
        attributes = attributes or {}
        for name, slot in vars(base).items():
            if type(slot) is MemberDescriptorType:
                try:
                    attributes[name] = slot.__get__(value)
                except AttributeError:  # Not assigned yet.
                    continue
    return attributes


def _class_contents(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__:
        members = {
            name: member.__func__ if type(member) in (staticmethod, classmethod) else member
            for name, member in vars(base).items()
        }
        functions = [member for member in members.values() if type(member) is FunctionType]
        is_users = any(is_users_file(function.__code__.co_filename) for function in functions)
        for name, member in members.items():
            if name in _ENTRY_POINTS or (is_users and not name.startswith(("__", "_abc"))):
                yield name, member


def _function_contents(function: FunctionType) -> Iterator[tuple[object, Any]]:
    code = function.__code__
    yield from closure_of(function).items()
    yield from enumerate(function.__defaults__ or ())
    is_users = is_users_file(code.co_filename)
    for name in (name for inner in with_inner(code) for name in inner.co_names):
        value = function.__globals__.get(name)
        # Of a library's globals only a generator counts: through the rest, everything can be reached.
        if is_users or type(value).__name__ in ("Generator", "RandomState", "Random"):
            yield name, value
