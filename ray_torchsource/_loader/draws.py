"""Making a batch under seeds of its own, apart from the training loop's random numbers."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ray_torchsource._core.held import held
from ray_torchsource._core.seeding import GENERATORS, held_generators
from ray_torchsource._loader.compat import numpy_state, python_state, set_numpy_state, set_python_state
from ray_torchsource._loader.source import attempt

T = TypeVar("T")
Seeder = Callable[[int], object]


class _Generator(NamedTuple):
    seed: Seeder
    save: Callable[[], Any]  # Gives an equal value until something draws.
    restore: Callable[[Any], object]


def _of(value: Any, seed: Seeder) -> _Generator:
    if isinstance(value, random.Random):
        return _Generator(seed, value.getstate, value.setstate)
    if isinstance(value, torch.Generator):
        return _Generator(
            seed,
            lambda: value.get_state().numpy().tobytes(),
            lambda state: value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        )
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Generator(
            seed, lambda: pickle.dumps(bits.state), lambda state: setattr(bits, "state", pickle.loads(state))
        )
    return _Generator(
        seed,
        lambda: pickle.dumps(value.get_state(legacy=False)),
        lambda state: value.set_state(pickle.loads(state)),
    )


_PYTHON = _Generator(GENERATORS["random"].seed, python_state, set_python_state)
_TORCH = _of(torch.default_generator, GENERATORS["torch"].seed)
_NUMPY = _Generator(GENERATORS["numpy"].seed, numpy_state, set_numpy_state)


class Draws:
    """The global generators, and those that `owners` hold.

    Seeding costs more than a cheap sample does, so only generators that have been drawn from are seeded.
    The first batch shows which. The others are watched, and a batch that draws from one is made again.
    """

    def __init__(self, *owners: object) -> None:
        self._all = [_PYTHON, _NUMPY, _TORCH]
        if seeders := held_generators(owners):
            self._all += [
                _of(value, seeders[path].seed) for path, value, _ in held(owners) if path in seeders
            ]
        self._has_loop = get_worker_info() is None
        self._used: list[_Generator] | None = None

    def run(self, make: Callable[[Seeder | None], T]) -> T:
        """`make` raises nothing, and calls its argument, if it gets one, before each sample."""
        if self._used is None:
            return self._learn(make)
        while True:
            before = [generator.save() for generator in self._watched]
            aside = [(generator, generator.save()) for generator in self._used] if self._has_loop else ()
            result = make(self._seeder)
            for generator, state in aside:
                generator.restore(state)
            if (after := [generator.save() for generator in self._watched]) == before:
                return result
            drawn = []
            for generator, old, new in zip(self._watched, before, after, strict=True):
                if old != new:
                    generator.restore(old)
                    drawn.append(generator)
            self._use([*self._used, *drawn])

    def call(self, function: Callable[[Any], T], argument: Any, seed: int) -> T:
        def seeded(seeder: Seeder | None) -> T:
            if seeder:
                seeder(seed)
            return function(argument)

        result, error = self.run(partial(attempt, seeded))
        if error is not None:
            raise error
        return result

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Leaves every generator as if the block had never run."""
        states = [generator.save() for generator in self._all]
        try:
            yield
        finally:
            for generator, state in zip(self._all, states, strict=True):
                generator.restore(state)

    def _learn(self, make: Callable[[Seeder | None], T]) -> T:
        drawn: list[_Generator] = []
        marks: dict[_Generator, Any] = {}

        def look() -> None:
            drawn.extend(generator for generator, mark in marks.items() if generator.save() != mark)

        def seed(number: int) -> None:
            look()
            for generator in self._all:
                generator.seed(number)
            marks.clear()
            marks.update({each: each.save() for each in self._all if each not in drawn})

        with self.aside():
            result = make(seed)
            look()
        self._use(drawn)
        return result

    def _use(self, generators: list[_Generator]) -> None:
        self._used = [generator for generator in self._all if generator in generators]
        self._watched = [generator for generator in self._all if generator not in generators]
        seeders = [generator.seed for generator in self._used]

        def seed(number: int) -> None:
            for seeder in seeders:
                seeder(number)

        self._seeder = seed if len(seeders) > 1 else next(iter(seeders), None)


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
