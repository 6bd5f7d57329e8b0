"""Making a batch under seeds of its own, apart from the training loop's random numbers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from ray_torchsource._core.seeding import GENERATORS, Generator, held_generators
from ray_torchsource._loader.part_draws import PartDraws
from ray_torchsource._loader.source import attempt

T = TypeVar("T")
Seeder = Callable[[int], object]


class Draws:
    """The global generators, and those that `owners` hold.

    Seeding costs more than a cheap sample does, so only generators that have been drawn from are seeded.
    The first batch shows which. The others are watched, and a batch that draws from one is made again.
    """

    def __init__(self, *owners: object, by_part: bool = False) -> None:
        """With `by_part`, the generators in a long list of datasets are left to `PartDraws`."""
        self._has_loop = get_worker_info() is None
        self._parts = PartDraws(owners if by_part else (), puts_back=self._has_loop)
        self._all = [*GENERATORS.values(), *held_generators(owners, stop_at=self._parts.takes_over).values()]
        self._used: list[Generator] | None = None

    def run(self, make: Callable[[Seeder | None], T]) -> T:
        """`make` raises nothing, and calls its argument, if it gets one, before each sample."""
        if not self._parts:
            return self._run(make)

        def with_parts(seed_the_rest: Seeder | None) -> T:
            def seed(number: int) -> None:
                self._parts.seed(number)
                if seed_the_rest:
                    seed_the_rest(number)

            with self._parts:
                return make(seed)

        return self._run(with_parts)

    def _run(self, make: Callable[[Seeder | None], T]) -> T:
        if self._used is None:
            return self._learn(make)
        while True:
            before = [generator.mark() for generator in self._watched]
            aside = [(generator, generator.mark()) for generator in self._used] if self._has_loop else ()
            result = make(self._seeder)
            for generator, state in aside:
                generator.restore(state)
            if (after := [generator.mark() for generator in self._watched]) == before:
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
        states = [generator.mark() for generator in self._all]
        try:
            yield
        finally:
            for generator, state in zip(self._all, states, strict=True):
                generator.restore(state)

    def _learn(self, make: Callable[[Seeder | None], T]) -> T:
        drawn: list[Generator] = []
        marks: dict[Generator, Any] = {}

        def look() -> None:
            drawn.extend(generator for generator, mark in marks.items() if generator.mark() != mark)

        def seed(number: int) -> None:
            look()
            for generator in self._all:
                generator.seed(number)
            marks.clear()
            marks.update({each: each.mark() for each in self._all if each not in drawn})

        with self.aside():
            result = make(seed)
            look()
        self._use(drawn)
        return result

    def _use(self, generators: list[Generator]) -> None:
        self._used = [generator for generator in self._all if generator in generators]
        self._watched = [generator for generator in self._all if generator not in generators]
        seeders = [generator.seed for generator in self._used]

        def seed(number: int) -> None:
            for seeder in seeders:
                seeder(number)

        self._seeder = seed if len(seeders) > 1 else next(iter(seeders), None)
