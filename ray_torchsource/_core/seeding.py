"""The global generators and those that a dataset holds: seeding them, watching them, setting them aside.

Saved loader states replay what was drawn under these seeds, so a seed's numbers never change.
"""

import contextlib
import os
import pickle
import random
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.random import get_bit_generator, set_bit_generator  # type: ignore[attr-defined]

from ray_torchsource._core.held import held
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.generators import (
    numpy_state,
    python_state,
    set_numpy_state,
    set_python_state,
)


class Generator(NamedTuple):
    seed: Callable[[int], object]
    mark: Callable[[], object]  # Gives an equal value until something draws.
    restore: Callable[[Any], object]  # Goes back to a mark.


def _numpy_key(seed: int) -> tuple[int, int, int]:
    # Without the third word, NumPy would draw the very numbers that `random` draws.
    return seed & 0xFFFFFFFF, seed >> 32, 1


def _of_torch(generator: torch.Generator, seed: Callable[[int], object]) -> Generator:
    return Generator(
        seed,
        lambda: generator.get_state().numpy().tobytes(),
        lambda mark: generator.set_state(torch.frombuffer(bytearray(mark), dtype=torch.uint8)),
    )


GENERATORS = {
    "random": Generator(random.seed, python_state, set_python_state),
    "numpy": Generator(lambda seed: np.random.seed(_numpy_key(seed)), numpy_state, set_numpy_state),
    "torch": _of_torch(torch.default_generator, torch.default_generator.manual_seed),
}
_GLOBAL_METHODS: Any = random.random, np.random.rand
Generators = dict[str, Generator]
# These seed their own generators, so that their shuffles agree between shards.
_SEED_THEMSELVES = ("torch.utils.data.datapipes.", "torchdata.", "datasets.", "webdataset.", "tempfile")


def held_generators(dataset: object, *, stop_at: Callable[[Any], bool] | None = None) -> dict[str, Generator]:
    """The generators in a dataset or its transforms, by their paths. Each makes its own of one seed."""
    found = {}
    for path, value, holder in held(dataset, stop_at=stop_at):
        generator = as_generator(value, zlib.crc32(path.encode()))
        if generator and not type(holder).__module__.startswith(_SEED_THEMSELVES):
            found[path] = generator
    return found


def all_generators(dataset: object) -> dict[str, Generator]:
    return GENERATORS | held_generators(dataset)


def as_generator(value: Any, salt: int) -> Generator | None:
    """None for anything but a generator of the user's own. `salt` makes its seeds differ from another's."""
    kind = type(value)
    if value is torch.default_generator or any(value is f.__self__ for f in _GLOBAL_METHODS):
        return None
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Generator(lambda seed: value.seed(mix(seed, salt)), value.getstate, value.setstate)
    if issubclass(kind, torch.Generator):
        return _of_torch(value, lambda seed: value.manual_seed(mix(seed, salt)))
    if issubclass(kind, np.random.RandomState) and value.get_state(False)["bit_generator"] == "MT19937":
        return Generator(
            lambda seed: value.seed(_numpy_key(mix(seed, salt))),
            lambda: pickle.dumps(value.get_state()),
            lambda mark: value.set_state(pickle.loads(mark)),
        )
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return Generator(
            lambda seed: setattr(bits, "state", type(bits)(mix(seed, salt)).state),
            lambda: pickle.dumps(bits.state),
            lambda mark: setattr(bits, "state", pickle.loads(mark)),
        )
    return None


def seed_all(seed: int, generators: Generators = GENERATORS) -> None:
    """Seeds the three CPU generators, or those given, from a 64-bit number."""
    for generator in generators.values():
        generator.seed(seed)


def seeded_by_others(seed: int, names: Iterable[str]) -> set[str]:
    """Which of these global generators no longer follow `seed`, since some code has seeded them again."""
    others = {"torch"} if torch.initial_seed() != seed else set()
    states: dict[str, Any] = {
        "random": (random.Random(seed).getstate()[1][:-1], random.getstate()[1][:-1]),
        "numpy": (np.random.RandomState(_numpy_key(seed)).get_state()[1], np.random.get_state()[1]),  # type: ignore[index]
    }
    for name in states.keys() & names:
        # Both are Mersenne Twisters, so the next words of theirs are looked for among ours, nearby first.
        start, (first, second) = states[name][0], _twister_words(states[name][1], 2)
        stretches = (_twister_words(start, count) for count in (2**13, 2**23))
        if not any(np.any(ours[1:][ours[:-1] == first] == second) for ours in stretches):
            others.add(name)
    return others & set(names)


def _twister_words(key: Any, count: int) -> np.ndarray:
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": np.array(key, np.uint32), "pos": 624}}
    return twister.random_raw(count)


class DrawWatch:
    """Tells which of the generators were drawn from since it was made."""

    def __init__(self, generators: Generators = GENERATORS) -> None:
        self._marks = {name: (generator.mark, generator.mark()) for name, generator in generators.items()}

    def drawn(self) -> frozenset[str]:
        return frozenset(name for name, (mark, before) in self._marks.items() if mark() != before)


class RandomStream:
    """Inside `with`, the global generators follow `seed`, going on from where the last `with` left them.

    Outside, they are as if the block had never run. Two options save time where it is entered for every
    batch: `per_batch` drops NumPy's spare normal draw at each swap, and `share_python` leaves Python's
    generator in place once the first `with` has drawn nothing from it.
    """

    def __init__(self, seed: int, *, per_batch: bool = False, share_python: bool = False) -> None:
        self._numpy: Any = np.random.MT19937(seed)
        if not per_batch:
            np.random.RandomState(self._numpy).seed(_numpy_key(seed))
        self._per_batch = per_batch
        self._with_spare_normal: Any = None
        self._torch = torch.Generator().manual_seed(seed).get_state()
        self._python: Any = random.Random(seed).getstate()
        self._untouched = self._python if share_python else None

    def __enter__(self) -> Self:
        if self._per_batch:
            outside, inside = None, None
        else:
            state: Any = np.random.get_state(legacy=False)
            outside, inside = state if state["has_gauss"] else None, self._with_spare_normal
        # By reference, since setting NumPy's state takes many times as long as all the rest.
        numpy, tensor = get_bit_generator(), torch.default_generator.get_state()
        set_bit_generator(self._numpy)
        if inside is not None:
            np.random.set_state(inside)
        torch.default_generator.set_state(self._torch)
        self._numpy, self._with_spare_normal, self._torch = numpy, outside, tensor
        if self._python is not None:
            python = random.getstate()
            random.setstate(self._python)
            self._python = python
        return self

    def __exit__(self, *_: object) -> None:
        self.__enter__()
        if self._untouched is not None:
            if self._python == self._untouched:
                self._python = None
            self._untouched = None


_turn = [threading.RLock()]
# A thread that has the turn is not forked along, and would never give it back.
os.register_at_fork(after_in_child=lambda: _turn.__setitem__(0, threading.RLock()))


@contextlib.contextmanager
def in_turn() -> Iterator[None]:
    """For code that swaps the global generators, which all threads share. One thread runs it at a time."""
    with _turn[0]:
        yield


@contextlib.contextmanager
def generators_restored(dataset: object) -> Iterator[None]:
    """Puts the generators that a dataset holds back as they were."""
    marks = [(generator, generator.mark()) for generator in held_generators(dataset).values()]
    try:
        yield
    finally:
        for generator, mark in marks:
            generator.restore(mark)


class SwappedGenerators:
    """Inside `with`, the generators go on from where the last `with` left them. Outside, they never moved.

    Unlike a `RandomStream` it is cheap enough to enter for every sample. Seed them in the first `with`.
    """

    def __init__(self, *more: Generator) -> None:
        self._generators = [*GENERATORS.values(), *more]
        self._other = [generator.mark() for generator in self._generators]

    def __enter__(self) -> None:
        other, self._other = self._other, [generator.mark() for generator in self._generators]
        for generator, mark in zip(self._generators, other, strict=True):
            generator.restore(mark)

    def __exit__(self, *_: object) -> None:
        self.__enter__()


class PythonStream:
    """Inside `with`, Python's generator follows `seed`. It is cheap enough to enter for every batch."""

    def __init__(self, seed: int) -> None:
        self._other = python_state()
        random.seed(seed)
        self.__enter__()

    def __enter__(self) -> None:
        other, self._other = self._other, python_state()
        set_python_state(other)

    def __exit__(self, *_: object) -> None:
        self.__enter__()
