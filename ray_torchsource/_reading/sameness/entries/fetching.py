"""Which attributes a dataset's code reads and writes when it fetches a sample, as its bytecode shows."""

import dis
import functools
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ray_torchsource._core.code import closure_of, function_of, layers_of, start_of, with_inner
from ray_torchsource._core.held import is_users_file

ENTRY_POINTS = frozenset({"__getitem__", "__getitems__", "__len__", "__call__"})
_MUTATORS = {"append", "extend", "insert", "pop", "setdefault", "update", "put", "fill", "fill_", "copy_"}


class Fetching(NamedTuple):
    """What the methods of one class do, from `__getitem__` on. A list that they write to is a cache."""

    read: frozenset[str]
    written: frozenset[str]
    variables: dict[str, Any]  # The globals and closures that the user's own code names.


def fetching_of(owner: type | FunctionType, called: frozenset[str]) -> Fetching:
    """Follows a function, or the methods of a class that are named in `called`, and all that they name."""
    cls = owner if isinstance(owner, type) else object
    read = set(called)
    written = set[str]()
    variables: dict[str, Any] = {}
    waiting = [member for name in sorted(called) for member in _members(cls, name)]
    if isinstance(owner, FunctionType):
        waiting.append(owner)
    followed = set()
    while waiting:
        function = function_of(waiting.pop())
        if function is None or function in followed:
            continue
        followed.add(function)
        waiting += layers_of(function)
        names = set[str]()
        for code in with_inner(function.__code__):
            names.update(code.co_names, code.co_freevars)
            names.update(constant for constant in code.co_consts if type(constant) is str)  # For getattr.
            written |= _written(code)
        waiting += [member for name in sorted(names - read) for member in _members(cls, name)]
        read |= names
        if is_users_file(function.__code__.co_filename):
            named = _variables(function, names)
            variables.update(named)
            waiting += [value for value in named.values() if type(value) is FunctionType]
    return Fetching(frozenset(read), frozenset(written), variables)


def _members(cls: type, name: str) -> list[Any]:
    return [vars(base)[name] for base in cls.__mro__ if name in vars(base)]


def _variables(function: FunctionType, names: set[str]) -> dict[str, Any]:
    found = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
    return found | closure_of(function)


@functools.lru_cache(maxsize=1024)
def _written(code: CodeType) -> frozenset[str]:
    """The names in `self.cache[i] = x`, `self.cache.append(x)` and `self.cache = x`.

    The parts of such a target all begin at one place in the source, which is how they are found.
    """
    steps = list(dis.get_instructions(code))
    changed_at = {start_of(step) for step in steps if _changes_a_container(step)}
    written = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    for step in steps:
        if step.opname.startswith("LOAD_") and start_of(step) in changed_at:
            written.update(_names(step))
    for load, store in pairwise(steps):  # As in `cache = self.cache`.
        is_alias = load.opname == "LOAD_ATTR" and store.opname.startswith("STORE_FAST")
        if is_alias and _names(store)[0] in written:
            written.add(load.argval)
    return frozenset(written)


def _changes_a_container(step: dis.Instruction) -> bool:
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return step.argval in _MUTATORS
    return step.opname in ("STORE_SUBSCR", "STORE_SLICE")


def _names(step: dis.Instruction) -> tuple[Any, ...]:
    """From Python 3.13 on, one instruction can load or store two variables."""
    return step.argval if isinstance(step.argval, tuple) and step.argval else (step.argval,)
