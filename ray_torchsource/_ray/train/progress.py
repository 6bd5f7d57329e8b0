"""How far a training worker has come in one dataset."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypedDict

import numpy as np
from ray.data import DataIterator

from ray_torchsource._ray import compat
from ray_torchsource._ray.row_numbers import UNKNOWN, Numbers, Ranges, ranges_of, union

_BATCHES_KEPT_APART = 1024


class Position(TypedDict):
    """A place in a dataset: the epoch, and the row numbers of it that were seen.

    `seen` is None if rows were seen, but it is not known which.
    """

    epoch: int
    seen: Ranges | None


class Snapshot(Position):
    """One worker's latest pass, at a report."""

    has_ended: bool


class Progress:
    """Notes the rows that one worker's loop is handed, from `start` on. Each pass is an epoch."""

    def __init__(self, start: Position) -> None:
        self._start = start
        self._latest = _Pass(start)
        self._passes = 0
        self._has_reported = False

    def watch(self, shard: DataIterator) -> DataIterator:
        """The shard that the loop gets in the place of Ray's."""
        return compat.WatchedShard(shard, partial(self._one_pass, shard))

    def snapshot(self) -> Snapshot:
        self._has_reported |= self._passes > 0
        latest = self._latest
        return Snapshot(epoch=latest.epoch, seen=latest.seen(), has_ended=latest.has_ended)

    def _one_pass(self, shard: DataIterator, batches: Iterable[tuple[Numbers | None, Any]]) -> Iterator[Any]:
        """Yields the batches without their numbers. A loop that leaves early ends its epoch too."""
        if self._only_looked():
            compat.repeat_last_pass(shard, self._start["epoch"])
            self._latest = _Pass(self._start)
        elif self._passes:
            self._latest = _Pass(Position(epoch=self._latest.epoch + 1, seen=[]))
        self._passes += 1
        this_pass = self._latest
        try:
            for numbers, batch in batches:
                this_pass.add(numbers)
                yield batch
            this_pass.is_exhausted = True
        finally:
            this_pass.has_ended = True

    def _only_looked(self) -> bool:
        """Whether the loop has resumed in mid-epoch, and then only taken one batch, as for its shapes.

        The rest of that epoch is meant for the pass that trains.
        """
        is_resumed_pass = self._passes == 1 and bool(self._start["seen"])
        took_one_batch = self._latest.batches == 1 and not self._latest.is_exhausted
        return is_resumed_pass and took_one_batch and not self._has_reported


def position_of(snapshots: Sequence[Snapshot]) -> Position:
    """Where the workers that share each pass stand together."""
    epoch = max(snapshot["epoch"] for snapshot in snapshots)
    # A worker that is still to begin this epoch has seen none of it.
    begun = [snapshot for snapshot in snapshots if snapshot["epoch"] == epoch]
    if all(snapshot["has_ended"] for snapshot in begun):
        return Position(epoch=epoch + 1, seen=[])
    ranges: Ranges = []
    for snapshot in begun:
        if snapshot["seen"] is None:
            return Position(epoch=epoch, seen=None)
        ranges += snapshot["seen"]
    return Position(epoch=epoch, seen=union(ranges))


class _Pass:
    def __init__(self, start: Position) -> None:
        self.epoch = start["epoch"]
        self.batches = 0
        self.is_exhausted = False
        self.has_ended = False
        self._seen = start["seen"]
        self._recent: list[Numbers] = []

    def add(self, numbers: Numbers | None) -> None:
        self.batches += 1
        if numbers is None:
            self._seen = None
            return
        self._recent.append(numbers)
        if len(self._recent) == _BATCHES_KEPT_APART:
            self._join_recent()

    def seen(self) -> Ranges | None:
        self._join_recent()
        return self._seen

    def _join_recent(self) -> None:
        recent, self._recent = self._recent, []
        if self._seen is None or not recent:
            return
        numbers = np.concatenate(recent)
        if UNKNOWN in numbers:
            self._seen = None
        else:
            self._seen = union([*self._seen, *ranges_of(numbers)])
