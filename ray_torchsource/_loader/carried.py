"""What a sampler or a stream carries from one pass to the next, so that a resumed run can begin with it.

    class Buckets:
        def __iter__(self):
            self.rng.shuffle(self.batches)   # The generator and the list are now others than at the start.

A new process builds such an object as it was before epoch 0. `Carried` notes which of its numbers, lists
and generators a pass changes, and gives their values in a form that a state can hold.
"""

import operator
import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_torchsource._core.held import is_users_file
from ray_torchsource._loader.digests import digest

_MOST_DEPTH = 4
# Beyond these, a list is taken for data. If a pass does change it, resuming is refused.
_MOST_SLOTS = 100_000
_MOST_ENTRIES = 20_000_000
_SCALARS = (int, float, bool, str, type(None))
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Value(NamedTuple):
    """One attribute's value. `built` is a digest of what it was before the first pass, or 0."""

    built: int
    kind: str
    data: Any


Values = dict[str, Value]  # By the path of each attribute, such as ".buckets[2]".


class Carried:
    """Follows `root` and the objects of the user's that it holds, but for those in `apart`."""

    def __init__(self, root: object, apart: Iterable[object] = ()) -> None:
        self._root = root
        self._apart = list(apart)
        self._slots: dict[str, _Slot] | None = None
        self._changing: set[str] = set()
        self._before: Values | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_before": None}

    def begin(self, *, all_numbers: bool = False) -> Values:
        """Call it before a pass. It returns what `restore` needs to make the same pass again."""
        self.end()
        self._before = self._read()
        return self._chosen(self._before, all_numbers)

    def end(self) -> None:
        """Call it after a pass, so that what the user assigns later is not taken for the pass's work."""
        if self._before is not None:
            now = self._read()
            self._changing |= {path for path in now if not _are_equal(now[path], self._before.get(path))}
            self._before = None

    def values(self, *, all_numbers: bool = False) -> Values:
        """As they are between passes: every generator, and whatever else a pass has ever changed."""
        return self._chosen(self._read(), all_numbers)

    def restore(self, values: Values, *, only_alike: bool = False) -> None:
        """With `only_alike`, the values are another rank's, and count only where it was built alike."""
        self.end()
        for path, slot in self.find().items():
            if path in values:
                value = Value(*values[path])
                if not only_alike or value.built == slot.built:
                    slot.write(value.kind, value.data)
                    self._changing.add(path)
            elif path in self._changing:
                slot.reset()

    def adopt_generators(self, values: Values) -> None:
        """Sets the generators to another rank's."""
        for path, slot in self.find().items():
            if path in values and Value(*values[path]).kind == "generator":
                slot.write(*values[path][1:])

    def find(self) -> dict[str, "_Slot"]:
        """Lists the attributes once. What they hold at that time counts as how the object was built."""
        if self._slots is None:
            search = _Search(self._apart)
            search.add_inside("", self._root, _MOST_DEPTH, is_root=True)
            self._slots = search.slots
        return self._slots

    def _read(self) -> Values:
        found = {path: slot.read() for path, slot in self.find().items()}
        return {path: value for path, value in found.items() if value is not None}

    def _chosen(self, values: Values, all_numbers: bool) -> Values:
        kinds = ("generator", "scalar") if all_numbers else ("generator",)
        return {path: v for path, v in values.items() if v.kind in kinds or path in self._changing}


class StreamMemory:
    """Brings a stream back to how it stood before an epoch, whenever that epoch is read again."""

    def __init__(self, stream: object) -> None:
        self.carried = Carried(stream)
        self._beginning: tuple[int, Values] | None = None

    def go_to(self, epoch: int) -> None:
        if self._beginning is not None and self._beginning[0] == epoch:
            self.carried.restore(self._beginning[1])

    def set_to(self, values: Values, *, only_alike: bool) -> None:
        self.carried.restore(values, only_alike=only_alike)
        self._beginning = None

    def adopt_generators(self, epoch: int, values: Values) -> None:
        self.go_to(epoch)
        self.carried.adopt_generators(values)
        self._beginning = None

    def begin(self, epoch: int) -> Values:
        self.go_to(epoch)
        self._beginning = epoch, self.carried.begin()
        return self._beginning[1]


def plain(values: Values) -> dict[str, tuple[Any, ...]]:
    """For a state, which holds no class of ours."""
    return {path: tuple(value) for path, value in values.items()}


class _Slot:
    """One attribute, or one value of a dict. A list inside a list is known by itself, wherever it moves."""

    def __init__(self, owner: Any, key: Any) -> None:
        self._owner = owner
        self._key = key
        value = self._holder[key]
        self._first = _copy_of(value)
        self.built = 0
        if isinstance(value, _GENERATORS):
            self.built = digest(self._first)
        elif isinstance(value, list) and value and type(value[0]) not in _SCALARS:
            self.built = len(value)
        else:
            self.built = digest(value)
        self._is_generator = isinstance(value, _GENERATORS)

    @property
    def _holder(self) -> dict[Any, Any]:
        return self._owner if isinstance(self._owner, dict) else vars(self._owner)

    def read(self) -> Value | None:
        """None for a value that a state cannot hold."""
        value = self._holder.get(self._key)
        if isinstance(value, _GENERATORS):
            return Value(self.built, "generator", _copy_of(value))
        if type(value) in _SCALARS:
            return Value(self.built, "scalar", value)
        if _is_index_array(value):
            return Value(self.built, "array", _copy_of(value))
        if type(value) is not list:
            return None
        if type(self._first) is list and len(value) == len(self._first):
            if all(map(operator.is_, value, self._first)):
                return Value(self.built, "as built", None)
            places = {id(entry): place for place, entry in enumerate(self._first)}
            order = [places.get(id(entry), -1) for entry in value]
            if -1 not in order:
                return Value(self.built, "reordered", np.array(order, np.int32))
        return Value(self.built, "list", list(value)) if all(type(v) in _SCALARS for v in value) else None

    def write(self, kind: str, data: Any) -> None:
        now = self._holder.get(self._key)
        if kind == "generator":
            if isinstance(now, _GENERATORS):
                _set_generator(now, data)
        elif kind in ("scalar", "array"):
            self._holder[self._key] = _copy_of(data)
        else:
            entries = data if kind == "list" else self._first
            if kind == "reordered":
                if type(entries) is not list or len(entries) != len(data):
                    return  # Another list, which the check of the epoch's first samples reports.
                entries = [entries[place] for place in data.tolist()]
            if type(now) is list:
                now[:] = entries  # Others may hold it too.
            else:
                self._holder[self._key] = list(entries)

    def reset(self) -> None:
        if self._is_generator:
            self.write("generator", self._first)
        else:
            self.write("as built" if type(self._first) is list else "scalar", self._first)


class _Search:
    def __init__(self, apart: list[object]) -> None:
        self.slots: dict[str, _Slot] = {}
        self._seen = {id(each) for each in apart}
        self._entries = 0

    def add_inside(self, path: str, value: Any, depth: int, *, is_root: bool = False) -> None:
        if not depth or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, dict):
            self._add_items(path, value, depth, "[{!r}]")
        elif type(value) in (list, tuple):
            is_nested = value and type(value[0]) not in _SCALARS
            for place, entry in enumerate(value if is_nested and len(value) < _MOST_SLOTS else ()):
                if type(entry) is list:
                    self._add_items(path, {place: entry}, depth, "[{!r}]")
                elif not isinstance(entry, dict | tuple):
                    self.add_inside(f"{path}[{place}]", entry, depth - 1)
        elif (is_root or _is_users_or_a_sampler(value)) and hasattr(value, "__dict__"):
            self._add_items(path, value, depth, ".{}")

    def _add_items(self, path: str, owner: Any, depth: int, spelling: str) -> None:
        items = owner if isinstance(owner, dict) else vars(owner)
        for key, value in list(items.items()) if len(items) < _MOST_SLOTS else ():
            if id(value) in self._seen or not isinstance(key, str | int | tuple):
                continue
            inner = path + spelling.format(key)
            if self._is_worth_following(value):
                self.slots[inner] = _Slot(owner, key)
            self.add_inside(inner, value, depth - 1)

    def _is_worth_following(self, value: Any) -> bool:
        if len(self.slots) >= _MOST_SLOTS or value is torch.default_generator:
            return False
        if type(value) is list or _is_index_array(value):
            self._entries += len(value)
            return self._entries <= _MOST_ENTRIES
        is_generator = isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
        return is_generator or type(value) in _SCALARS


def _is_users_or_a_sampler(value: object) -> bool:
    """A library's other objects, such as a queue or a client, keep things that are not ours to restore."""
    if isinstance(value, torch.utils.data.Sampler | torch.utils.data.ChainDataset):
        return True
    code = getattr(getattr(type(value), "__init__", None), "__code__", None)
    return code is not None and is_users_file(code.co_filename)


def _is_index_array(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind == "i"
    return type(value) is torch.Tensor and value.ndim == 1 and value.dtype == torch.int64 and value.is_cpu


def _copy_of(value: Any) -> Any:
    """A generator's state, or a copy of a list or an array."""
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, list | np.ndarray) else value


def _set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _are_equal(one: Value, other: Value | None) -> bool:
    return other is not None and one.kind == other.kind and digest(one.data) == digest(other.data)
