"""The one seeder of a map-style dataset's samples. Each caller brings its own formula for the seeds."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ray_torchsource._core.seeding import GENERATORS, DrawTrap, Generator, Generators, held_generators
from ray_torchsource._reading.part_draws import PartDraws

T = TypeVar("T")
Seed = Callable[[int], object]  # Seeds the generators from one number.


class Seeder:
    """Makes each sample's random draws a function of its seed alone.

    That covers the global generators of `random`, NumPy and torch, and those that the dataset holds.
    Seeding one costs more than a cheap sample does, so only those that have been drawn from are seeded.
    The others are watched. If a chunk draws from one after all, it joins them and the chunk is made again.

    Args:
        owner: What holds further generators, such as the dataset.
        drawn: The names of the generators that are known to be drawn from. With None, the first chunk is
            made with all of them seeded, which shows it.
        puts_back: Leave the generators as they were after each chunk, as a training loop needs.
        by_part: In a long list of datasets, seed only the generators of the one that a sample comes from.
        before_again: Called before a chunk is made again. It returns the owner, which may be a new one.
    """

    def __init__(
        self,
        owner: object,
        drawn: Collection[str] | None = None,
        *,
        puts_back: bool = False,
        by_part: bool = False,
        before_again: Callable[[], object] | None = None,
    ) -> None:
        self._puts_back = puts_back
        self._before_again = before_again
        self._parts = PartDraws(owner if by_part else (), puts_back=puts_back)
        self._all = self._generators_of(owner)
        self._has_learnt = drawn is not None
        self._seed_only(drawn or ())

    def _generators_of(self, owner: object) -> Generators:
        return GENERATORS | held_generators(owner, stop_at=self._parts.takes_over)

    def _seed_only(self, names: Collection[str]) -> None:
        self._drawn = frozenset(names)
        self._seeded = [generator for name, generator in self._all.items() if name in names]
        watched = {name: generator for name, generator in self._all.items() if name not in names}
        self._trap = DrawTrap(watched, with_decoy=not self._puts_back)
        seeds = [generator.seed for generator in self._seeded]

        def seed_each(number: int) -> None:
            for seed in seeds:
                seed(number)

        self._seed = seed_each if len(seeds) > 1 else next(iter(seeds), None)

    def run(self, make: Callable[[Seed | None], T]) -> T:
        """Makes one chunk or batch. `make` must raise nothing.

        It gets a function to call with each sample's seed before that is fetched, or None if nothing draws.
        """
        if not self._parts:
            return self._run(make)

        def make_by_part(seed_the_rest: Seed | None) -> T:
            def seed(number: int) -> None:
                self._parts.seed(number)
                if seed_the_rest:
                    seed_the_rest(number)

            with self._parts:
                return make(seed)

        return self._run(make_by_part)

    def _run(self, make: Callable[[Seed | None], T]) -> T:
        if not self._has_learnt:
            return self._learn(make)
        while True:
            outside = [(generator, generator.mark()) for generator in self._seeded] if self._puts_back else ()
            with self._trap:
                result = make(self._seed)
            for generator, mark in outside:
                generator.restore(mark)
            if not self._trap.drawn:
                return result
            if self._before_again:
                self._all = self._generators_of(self._before_again())
            self._seed_only(self._drawn | self._trap.drawn)

    def _learn(self, make: Callable[[Seed | None], T]) -> T:
        drawn: set[str] = set()
        marks: dict[str, Any] = {}

        def look() -> None:
            drawn.update(name for name, mark in marks.items() if self._all[name].mark() != mark)
            marks.clear()

        def seed(number: int) -> None:
            look()
            for name, generator in self._all.items():
                generator.seed(number)
                if name not in drawn:
                    marks[name] = generator.mark()

        with self.aside():
            result = make(seed)
            look()
        self._seed_only(drawn)
        self._has_learnt = True
        return result

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Leaves every generator as if the block had never run."""
        marks: list[tuple[Generator, Any]] = [(each, each.mark()) for each in self._all.values()]
        try:
            yield
        finally:
            for generator, mark in marks:
                generator.restore(mark)
