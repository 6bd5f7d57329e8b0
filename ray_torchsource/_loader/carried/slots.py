"""The places in a sampler or a stream at which a pass may leave something: reading and writing them."""

import copy
import operator
import random
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_torchsource._core.held import is_users_file
from ray_torchsource._reading.sameness.sample_digests import digest

# What a slot holds. The names are stored.
GENERATOR = "generator"
STATE = "state"  # The object's own `state_dict`.
SCALAR = "scalar"
AS_BUILT = "as built"
REORDERED = "reordered"
CONTENTS = "contents"
OTHER = "other"  # Something that a state cannot hold.

_MOST_DEPTH = 4
# Beyond these, a list or an array is taken for data. If a pass does change it, resuming is refused.
_MOST_SLOTS = 100_000
_MOST_ENTRIES = 20_000_000
_SCALARS = frozenset({int, float, bool, str, type(None)})
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Value(NamedTuple):
    """One slot's value. `built` is a digest of what it was before the first pass."""

    built: int
    kind: str
    data: Any = None

    def is_like(self, other: "Value | None") -> bool:
        return other is not None and self.kind == other.kind and digest(self.data) == digest(other.data)


Values = dict[str, Value]  # By the path of each slot, such as ".buckets[2]".


def plain(values: Mapping[str, Value]) -> dict[str, tuple[Any, ...]]:
    """For a state, which holds no class of ours."""
    return {path: tuple(value) for path, value in values.items()}


class Slot:
    """One attribute, or one value of a dict. A list inside a list is known by itself, wherever it moves."""

    def __init__(self, owner: Any, key: Any, *, is_late: bool = False) -> None:
        """`is_late` is for an attribute that the object did not have when it was built."""
        self._owner = owner
        self._key = key
        self._is_late = is_late
        self._first: Any = None
        self.built = 0
        if not is_late:
            self.rebase()

    def rebase(self) -> None:
        """What it holds now counts as how it was built."""
        value = self.get()
        self._first = _copy_of(value)
        has_objects = type(value) is list and value and type(value[0]) not in _SCALARS
        self.built = len(value) if has_objects else digest(self._first) if _can_be_held(value) else 0

    def get(self) -> Any:
        return self._holder.get(self._key)

    @property
    def was_empty(self) -> bool:
        return self._first is None or (type(self._first) in (list, dict, tuple) and not self._first)

    def read(self) -> Value:
        value = self.get()
        if isinstance(value, _GENERATORS):
            return Value(self.built, GENERATOR, _copy_of(value))
        if type(value) in _SCALARS:
            return Value(self.built, SCALAR, value)
        if _is_array(value):
            is_same = type(value) is type(self._first) and value.shape == self._first.shape
            if is_same and bool((value == self._first).all()):
                return Value(self.built, AS_BUILT)
            return Value(self.built, CONTENTS, _copy_of(value))
        if type(value) is list:
            return self._read_list(value)
        return Value(self.built, OTHER, id(value))

    def write(self, value: Value) -> None:
        now = self.get()
        if value.kind == GENERATOR:
            self._holder[self._key] = _generator_at(value.data, now)
        elif value.kind == SCALAR:
            self._holder[self._key] = value.data
        elif value.kind != OTHER:
            new = copy.deepcopy(value.data) if value.kind == CONTENTS else _copy_of(self._first)
            if value.kind == REORDERED:
                new = [new[place] for place in value.data.tolist()]
            is_in_place = type(now) is type(new) and (type(now) is list or now.shape == new.shape)
            if is_in_place:
                now[:] = new  # Others may hold it too.
            else:
                self._holder[self._key] = new

    def reset(self) -> None:
        if self._is_late and self._first is None:
            self._holder.pop(self._key, None)
        elif type(self._first) in _SCALARS:
            self.write(Value(self.built, SCALAR, self._first))
        elif type(self._first) is list or (
            _is_array(self._first) and not isinstance(self.get(), _GENERATORS)
        ):
            self.write(Value(self.built, AS_BUILT))

    @property
    def _holder(self) -> dict[Any, Any]:
        return self._owner if isinstance(self._owner, dict) else vars(self._owner)

    def _read_list(self, entries: list[Any]) -> Value:
        if type(self._first) is list and len(entries) == len(self._first):
            if all(map(operator.is_, entries, self._first)):
                return Value(self.built, AS_BUILT)
            places = {id(entry): place for place, entry in enumerate(self._first)}
            order = [places.get(id(entry), -1) for entry in entries]
            if -1 not in order:
                return Value(self.built, REORDERED, np.array(order, np.int32))
        # A list that began empty has been loaded, and the object will load it again.
        if self.was_empty or not _is_plain(entries):
            return Value(self.built, OTHER, len(entries))
        is_flat = _SCALARS.issuperset(map(type, entries))
        return Value(self.built, CONTENTS, list(entries) if is_flat else copy.deepcopy(entries))


class StateSlot(Slot):
    """An object's own `state_dict`."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner, None)

    def get(self) -> Any:
        try:
            return self._owner.state_dict()
        except Exception:  # Some have a state only while they are iterated over.
            return None

    def rebase(self) -> None:
        self._first = None
        self.built = digest(self.get())

    def read(self) -> Value:
        state = self.get()
        return Value(self.built, OTHER) if state is None else Value(self.built, STATE, copy.deepcopy(state))

    def write(self, value: Value) -> None:
        if value.kind == STATE and not value.is_like(self.read()):
            self._owner.load_state_dict(copy.deepcopy(value.data))

    def reset(self) -> None:
        pass


def find_slots(root: object, apart: Iterable[object]) -> dict[str, Slot]:
    """In `root` and the objects of the user's that it holds, but for those in `apart`."""
    search = _Search(apart)
    search.add_inside("", root, _MOST_DEPTH, is_root=True)
    return search.slots


def new_generators(root: object, known: Mapping[str, Slot]) -> list[str]:
    """The names of generators that `root` has made for itself since its slots were found."""
    attributes = getattr(root, "__dict__", {}).items()
    return [name for name, value in attributes if isinstance(value, _GENERATORS) and f".{name}" not in known]


class _Search:
    def __init__(self, apart: Iterable[object]) -> None:
        self.slots: dict[str, Slot] = {}
        self._seen = {id(each) for each in apart}
        self._entries = 0

    def add_inside(self, path: str, value: Any, depth: int, *, is_root: bool = False) -> None:
        if not depth or type(value) in _SCALARS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, dict):
            self._add_items(path, value, depth, "[{!r}]")
        elif type(value) in (list, tuple):
            is_nested = value and type(value[0]) not in _SCALARS
            for place, entry in enumerate(value if is_nested and len(value) < _MOST_SLOTS else ()):
                if type(entry) is list or _is_array(entry):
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
                self.slots[inner] = Slot(owner, key)
            self.add_inside(inner, value, depth - 1)

    def _is_worth_following(self, value: Any) -> bool:
        if len(self.slots) >= _MOST_SLOTS or value is torch.default_generator:
            return False
        if type(value) is list or _is_array(value):
            entries = len(value) if type(value) is list else int(np.prod(value.shape))
            if self._entries + entries > _MOST_ENTRIES:
                return False
            self._entries += entries
        return _can_be_held(value) and not isinstance(value, random.SystemRandom)


def _can_be_held(value: object) -> bool:
    return (
        type(value) in _SCALARS or type(value) is list or _is_array(value) or isinstance(value, _GENERATORS)
    )


def _is_users_or_a_sampler(value: object) -> bool:
    """A library's other objects, such as a queue or a client, keep things that are not ours to restore."""
    if isinstance(value, torch.utils.data.Sampler | torch.utils.data.ChainDataset):
        return True
    code = getattr(getattr(type(value), "__init__", None), "__code__", None)
    return code is not None and is_users_file(code.co_filename)


def _is_array(value: object) -> bool:
    """Of indices or of names."""
    if type(value) is np.ndarray:
        return value.ndim > 0 and value.dtype.kind in "iuSU" and value.itemsize > 2 and value.flags.writeable
    is_tensor = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    return is_tensor and value.ndim > 0 and value.dtype in (torch.int32, torch.int64)  # type: ignore[attr-defined]


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return _SCALARS.issuperset(map(type, value)) or all(map(_is_plain, value))
    return type(value) in _SCALARS or isinstance(value, np.integer) or _is_array(value)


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


def _generator_at(state: Any, generator: Any) -> Any:
    """`generator` with that state, or a new one if the object has not made its own yet."""
    if isinstance(state, tuple):
        generator = generator if isinstance(generator, random.Random) else random.Random()
        generator.setstate(state)
    elif isinstance(state, torch.Tensor):
        generator = generator if isinstance(generator, torch.Generator) else torch.Generator()
        generator.set_state(state)
    elif "has_gauss" in state:
        generator = generator if isinstance(generator, np.random.RandomState) else np.random.RandomState()
        generator.set_state(state)
    else:
        if not isinstance(generator, np.random.Generator):
            kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
            generator = np.random.Generator(kinds[state["bit_generator"]]())
        generator.bit_generator.state = state
    return generator
