"""Seeding the generators of a dataset with many parts, such as a `ConcatDataset` of one for each file.

A sample touches one part, so only that part's generators are seeded. We learn which it is from the list of
parts: while a batch is made, a list of ours stands in for it.
"""

import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from xxhash import xxh3_128_intdigest

from ray_torchsource._core.held import held
from ray_torchsource._core.seeding import Generator, as_generator, held_generators

_MANY = 8
_DATA = (str, bytes, int, float, type(None), range, np.ndarray, torch.Tensor)


def is_list_of_parts(value: Any) -> bool:
    if type(value) is not list or len(value) < _MANY:
        return False
    kind = type(value[0])
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and hasattr(value[0], "__dict__")
    return (isinstance(value[0], Dataset) or is_indexed) and not isinstance(value[0], (*_DATA, dict))


class PartDraws:
    """Inside `with`, a part's generators are seeded when it is taken from its list, and put back after."""

    def __init__(self, owners: object, *, puts_back: bool) -> None:
        self._puts_back = puts_back
        self._seed: int | None = None
        self._seeded: set[int] = set()
        self._marks: dict[Generator, Any] = {}
        self._found: dict[int, tuple[Any, list[Generator]]] = {}
        self._lists = [
            (vars(holder), name, _Parts(parts, self))
            for path, parts, holder in held(owners, stop_at=is_list_of_parts)
            if is_list_of_parts(parts)
            and getattr(holder, "__dict__", {}).get(name := path.rpartition(".")[2])
        ]
        # Lists that hang elsewhere than in an attribute cannot be stood in for.
        self._taken_over = {id(watched.parts) for _, _, watched in self._lists}

    def __bool__(self) -> bool:
        return bool(self._lists)

    def takes_over(self, value: Any) -> bool:
        return id(value) in self._taken_over

    def __enter__(self) -> None:
        self._seed = None
        for attributes, name, watched in self._lists:
            if attributes.get(name) is watched.parts:
                watched.refresh()
                attributes[name] = watched

    def __exit__(self, *_: object) -> None:
        for attributes, name, watched in self._lists:
            if attributes.get(name) is watched:
                attributes[name] = watched.parts
        for generator, mark in reversed(self._marks.items()):
            generator.restore(mark)
        self._marks.clear()

    def seed(self, number: int) -> None:
        """Call it before each sample."""
        self._seed = number
        self._seeded.clear()

    def touch(self, part: Any) -> None:
        if self._seed is None or id(part) in self._seeded:
            return
        self._seeded.add(id(part))
        for generator in self._generators_of(part):
            if self._puts_back and generator not in self._marks:
                self._marks[generator] = generator.mark()
            generator.seed(self._seed)

    def _generators_of(self, part: Any) -> list[Generator]:
        if id(part) not in self._found:
            generators = list(self._generators_in(type(part), "class"))
            for name, value in getattr(part, "__dict__", {}).items():
                if not isinstance(value, _DATA):
                    generators += self._generators_in(value, name)
            self._found[id(part)] = part, generators
        return self._found[id(part)][1]

    def _generators_in(self, value: Any, name: str) -> list[Generator]:
        """The parts may share a transform, which is then searched once."""
        salt = zlib.crc32(name.encode())
        if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
            return [_quick_pcg(value.bit_generator, salt)]
        if isinstance(value, random.Random | np.random.Generator | np.random.RandomState | torch.Generator):
            return list(filter(None, [as_generator(value, salt)]))
        if (key := hash((id(value), name))) not in self._found:
            self._found[key] = value, list(held_generators({name: value}).values())
        return self._found[key][1]


class _Parts(list[Any]):
    """A copy of a list of parts that says which of them are taken from it."""

    def __init__(self, parts: list[Any], draws: PartDraws) -> None:
        super().__init__(parts)
        self.parts = parts
        self._draws = draws

    def refresh(self) -> None:
        super().__setitem__(slice(None), self.parts)

    def __getitem__(self, index: Any) -> Any:
        found = self.parts[index]
        for part in found if type(index) is slice else (found,):
            self._draws.touch(part)
        return found

    def __setitem__(self, index: Any, value: Any) -> None:
        self.parts[index] = value

    def __iter__(self) -> Iterator[Any]:
        for part in self.parts:
            self._draws.touch(part)
            yield part


def _quick_pcg(bits: Any, salt: int) -> Generator:
    """NumPy's default generator. Its own way of seeding takes longer than a cheap sample."""

    def seed(number: int) -> None:
        start = xxh3_128_intdigest(number.to_bytes(8), salt)
        bits.state = {
            "bit_generator": "PCG64",
            "state": {"state": start, "inc": 1},
            "has_uint32": 0,
            "uinteger": 0,
        }

    return Generator(bits, seed, lambda: bits.state, lambda mark: setattr(bits, "state", mark))
