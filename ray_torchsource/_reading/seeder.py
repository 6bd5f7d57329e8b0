"""The one seeder of a map-style dataset's samples. Each caller brings its own formula for the seeds."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import TypeVar

from ray_torchsource._core.seeding import (
    GENERATORS,
    DrawWatch,
    Generators,
    NumpyDecoy,
    all_generators,
    held_generators,
)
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
        own: The generators that `owner` holds, if the caller has looked for them already.
        puts_back: Leave the generators as they were after each chunk, as a training loop needs.
        by_part: In a long list of datasets, seed only the generators of the one that a sample comes from.
        before_again: Called before a chunk is made again. It returns the owner, which may be a new one.
    """

    def __init__(
        self,
        owner: object,
        drawn: Collection[str] | None = None,
        *,
        own: Generators | None = None,
        puts_back: bool = False,
        by_part: bool = False,
        before_again: Callable[[], object] | None = None,
    ) -> None:
        self._puts_back = puts_back
        self._before_again = before_again
        self._parts = PartDraws(owner if by_part else (), puts_back=puts_back)
        self._all = GENERATORS | (
            held_generators(owner, stop_at=self._parts.takes_over) if own is None else own
        )
        self._has_learnt = drawn is not None
        self._seed_only(drawn or ())

    def _seed_only(self, names: Collection[str]) -> None:
        self._seeded = {name: generator for name, generator in self._all.items() if name in names}
        self._watched = {name: generator for name, generator in self._all.items() if name not in names}
        self._decoy = None
        if not self._puts_back and "numpy" in self._watched:
            del self._watched["numpy"]
            self._decoy = NumpyDecoy()

    def run(self, make: Callable[[Seed | None], T]) -> T:
        """Makes one chunk or batch. `make` must raise nothing.

        It gets a function to call with each sample's seed before that is fetched, or None if nothing draws.
        """
        if not self._has_learnt:
            return self._learn(make)
        while True:
            outside = DrawWatch(self._seeded if self._puts_back else {})
            unexpected = DrawWatch(self._watched)
            with self._decoy or nullcontext(), self._parts:
                result = make(self._seed if self._seeded or self._parts else None)
            outside.undo()
            drawn = set(unexpected.drawn())
            if self._decoy and self._decoy.was_used:
                drawn.add("numpy")
            if not drawn:
                return result
            unexpected.undo()
            if self._before_again:
                self._all = all_generators(self._before_again())
            self._seed_only(self._seeded.keys() | drawn)

    def _seed(self, number: int) -> None:
        self._parts.seed(number)
        for generator in self._seeded.values():
            generator.seed(number)

    def _learn(self, make: Callable[[Seed | None], T]) -> T:
        drawn: set[str] = set()
        watch = DrawWatch({})

        def seed(number: int) -> None:
            nonlocal watch
            drawn.update(watch.drawn())
            self._seed(number)
            watch = DrawWatch({name: each for name, each in self._all.items() if name not in drawn})

        self._seed_only(self._all)
        outside = DrawWatch(self._all)
        with self._parts:
            result = make(seed)
        drawn.update(watch.drawn())
        outside.undo()
        self._seed_only(drawn)
        self._has_learnt = True
        return result
