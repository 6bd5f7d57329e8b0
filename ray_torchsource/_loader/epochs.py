"""The epoch of a user's sampler or dataset: telling it ours, and noticing when the user has set another.

    sampler.set_epoch(7)   # By the user, on their own object.
    epochs.set_by_user()   # 7. It is the loader's epoch from now on.

We learn of such a call by reading the attribute in which `set_epoch` keeps its argument.
"""

import dis
import functools
import marshal
import operator
import struct
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from types import CodeType
from typing import Any

from ray_torchsource._reading.sameness.sample_digests import digest

_MOST_DEPTH = 3
_SMALL = 2**15


# By the id of a sampler or dataset, the user's latest epoch for it. Each call has a list of its own.
_USERS_CALLS: dict[int, list[int | None]] = {}


class Calls:
    """Counts our calls of `set_epoch`, by which a pass sees that another has told its dataset an epoch."""

    count = 0


def has_epochs(value: object) -> bool:
    return callable(getattr(type(value), "set_epoch", None))


def tell(target: Any, epoch: int) -> None:
    """Calls `target.set_epoch`, in a way that `is_ours` recognises."""
    Calls.count += 1
    target.set_epoch(_ours(epoch))


def is_at_another(target: object, epoch: int) -> bool:
    """Whether another pass, or another loader, has since told `target` an epoch of its own."""
    found = _where_kept(target)
    return found is not None and _is_ours(value := getattr(*found)) and value != epoch


class UsersEpochs:
    """Watches the epochs of one loader's samplers and datasets."""

    def __init__(self, targets: Sequence[Any]) -> None:
        self._targets = targets
        # What each target showed when we last looked, by its id.
        self._seen: dict[int, int] = {}
        # Targets that keep another epoch than the loader's, or None if they do not show which.
        self._apart: dict[int, int | None] = {}
        self._followed: dict[int, list[int | None]] = {}  # The entries of `_USERS_CALLS` that we have seen.
        self._writes: dict[int, int | None] = {}
        for target in targets:
            if _where_kept(target) is None:
                self._seen[id(target)] = _written_by_set_epoch(target)

    def set_by_user(self, last_epoch: int | None, *, keeps_apart: bool) -> int | None:
        """The epoch that the user has set since `take_note`. `last_epoch` is that of the latest pass.

        With `keeps_apart`, the loader has no epochs, and each target stays at the one that the user gave it.
        """
        chosen = None
        for target in self._targets:
            found = _where_kept(target)
            if found is None:
                self._watch_opaque(target)
                continue
            epoch = _number(getattr(*found))
            if is_users := self._is_users(target, found, last_epoch):
                self._note_users(target, epoch)
            if is_users or self._was_set_for_another(target, found):
                if chosen is None and not keeps_apart:
                    chosen = epoch
                self._apart.pop(id(target), None)
                if epoch != chosen:
                    self._apart[id(target)] = epoch
        return chosen

    def epoch_for(self, target: object, epoch: int) -> int | None:
        """What to tell `target` in the loader's epoch `epoch`. None leaves it alone."""
        return self._apart.get(id(target), epoch)

    def take_note(self, *, overrules: bool = False) -> None:
        """From now on, only a change counts. With `overrules`, the loader's own epoch has been set."""
        if overrules:
            self._apart = {key: None for key, epoch in self._apart.items() if epoch is None}
        for target in self._targets:
            found = _where_kept(target)
            if found is None:
                if overrules:
                    self._watch_opaque(target)
                self._seen[id(target)] = _written_by_set_epoch(target)
                continue
            value = getattr(*found)
            self._seen[id(target)] = _number(value) or 0
            self._writes[id(target)] = _writes_to_epoch(target)
            self._followed[id(target)] = _USERS_CALLS.get(id(target), [None])
            if _can_be_marked(*found):
                vars(found[0])[found[1]] = _ours(value)

    def _note_users(self, target: object, epoch: int | None) -> None:
        """Other loaders over `target` must follow it too, though we are about to mark the number as ours."""
        with suppress(TypeError):  # It cannot be watched for its end.
            if id(target) not in _USERS_CALLS:
                weakref.finalize(target, _USERS_CALLS.pop, id(target), None)
            _USERS_CALLS[id(target)] = self._followed[id(target)] = [epoch]

    def _was_set_for_another(self, target: object, found: tuple[Any, str]) -> bool:
        call = _USERS_CALLS.get(id(target))
        return (
            call is not None
            and call is not self._followed.get(id(target))
            and call[0] == _number(getattr(*found))
        )

    def _is_users(self, target: object, found: tuple[Any, str], last_epoch: int | None) -> bool:
        value = getattr(*found)
        number = _number(value)
        if number is None or number < 0 or _is_ours(value):
            return False
        if id(target) not in self._seen:  # It was like this when the loader was set up.
            return number > 0
        if _can_be_marked(*found) or _writes_to_epoch(target) != self._writes.get(id(target)):
            return True
        # It may be shared memory, which our workers write to as well.
        return number not in (self._seen[id(target)], last_epoch)

    def _watch_opaque(self, target: object) -> None:
        """One that keeps only what follows from its epoch is the user's once they have called it."""
        if id(target) in self._seen and self._seen[id(target)] != _written_by_set_epoch(target):
            self._apart[id(target)] = None


@functools.cache
def _ours(epoch: int) -> int:
    """An ordinary int that is not the interpreter's shared object for its value.

    A user's `set_epoch(3)` after our own then shows, although the number is the same.
    """
    if not 0 <= epoch < _SMALL:
        return epoch + 1 - 1
    digits = struct.pack("<ih", 1, epoch) if epoch else struct.pack("<i", 0)
    return marshal.loads(b"l" + digits)


# Where every 1 is one object, only a change of the number shows.
_CAN_MARK = _ours(1) is not int("1")


def _writes_to_epoch(target: object) -> int | None:
    """Hugging Face keeps the epoch in a tensor, and a tensor counts how often it is written to."""
    return getattr(getattr(target, "_epoch", None), "_version", None)


def _can_be_marked(holder: object, name: str) -> bool:
    return _CAN_MARK and type(getattr(holder, "__dict__", {}).get(name)) is int


def _is_ours(value: Any) -> bool:
    return type(value) is int and _CAN_MARK and value is _ours(value)


def _number(value: Any) -> int | None:
    with suppress(TypeError):
        return operator.index(getattr(value, "value", value))
    return None


def _where_kept(target: object, depth: int = _MOST_DEPTH) -> tuple[Any, str] | None:
    """The object and the attribute that hold `target`'s epoch. A wrapper may pass it on."""
    as_it_is, _, computed = _stores(target)
    for name in (*as_it_is, "epoch", "_epoch"):
        if name not in computed and _number(getattr(target, name, None)) is not None:
            return target, name
    for name in _code_of(target).co_names if depth else ():
        value = getattr(target, "__dict__", {}).get(name)
        inner = value[0] if isinstance(value, list | tuple) and value else value
        if has_epochs(inner) and (found := _where_kept(inner, depth - 1)):
            return found
        if hasattr(inner, "value") and "value" in _code_of(target).co_names and _number(inner) is not None:
            return inner, "value"
    return None


def _written_by_set_epoch(target: object) -> int:
    values = [getattr(target, name, None) for name in _stores(target)[1]]
    return digest([value if type(value) in (int, float, str) else id(value) for value in values])


def _code_of(target: object) -> CodeType:
    return getattr(type(target).set_epoch, "__code__", _code_of.__code__)  # type: ignore[attr-defined]


def _stores(target: object) -> tuple[tuple[str, ...], ...]:
    """The attributes to which `set_epoch` assigns: its argument as it is, anything, and a computed value."""
    return _stores_in(_code_of(target))


@functools.lru_cache(maxsize=256)
def _stores_in(code: CodeType) -> tuple[tuple[str, ...], ...]:
    loaded: list[Any] = []  # The variables that have just been loaded.
    as_it_is, assigned, computed = [], [], []
    is_computed = False
    for before, step in pairwise(dis.get_instructions(code)):
        if not before.opname.startswith("LOAD_FAST"):
            loaded = []
            is_computed = before.opname == "BINARY_OP"
        else:
            loaded += before.argval if isinstance(before.argval, tuple) else [before.argval]
        if step.opname == "STORE_ATTR":
            assigned.append(step.argval)
            if is_computed and len(loaded) == 1:
                computed.append(step.argval)
            if code.co_argcount > 1 and loaded[-2:] == [code.co_varnames[1], code.co_varnames[0]]:
                as_it_is.append(step.argval)
    return tuple(as_it_is), tuple(assigned), tuple(computed)
