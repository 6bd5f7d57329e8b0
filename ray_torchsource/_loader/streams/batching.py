"""Turning a reader's runs of samples into batches."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import default_collate, default_convert

from ray_torchsource._core.permutation import mix
from ray_torchsource._loader.lockstep import hold_back
from ray_torchsource._loader.seeded import call_seeded, seeder_of
from ray_torchsource._loader.source import unchanged
from ray_torchsource._loader.streams.reader import Run


class Batching:
    """A DataLoader's rules for turning samples into batches."""

    def __init__(self, batch_size: int | None, drop_last: bool, collate_fn: Callable[[Any], Any]) -> None:
        self.size = batch_size or 1
        self.drop_last = drop_last
        self._grouped = batch_size is not None
        self._collate_fn = collate_fn

    def keeps(self, samples: list[Any]) -> bool:
        return not self.drop_last or len(samples) == self.size

    def collate(self, samples: list[Any]) -> Any:
        return self._collate_fn(list(samples) if self._grouped else samples[0])

    def seeded(self, key: int) -> Callable[[list[Any], int], Any]:
        """Collates in the loop's process, under a seed for each step, so that a replay need not collate."""
        if self._collate_fn in (default_collate, default_convert, unchanged):
            return lambda samples, _: self.collate(samples)
        seeder = seeder_of(self._collate_fn)
        return lambda samples, step: call_seeded(seeder, self.collate, samples, mix(key, step))


def with_held(runs: Iterator[Run], holds_for: int) -> Iterator[tuple[Run, bool]]:
    """Each run, and whether it is among the last, whose samples may be needed to even out the ranks."""
    if not holds_for:
        return ((run, False) for run in runs)
    return hold_back(runs, holds_for, lambda run: len(run.samples))
