"""How far a training worker has come in one dataset.

A batch that was handed to the loop is not always one that it has trained on. So we also note whether
autograd recorded anything between one batch and the next, which tells three kinds of loop apart:

    take, train, take, train       In step. Each batch that it has trained on is seen.
    take, take, train, take        It holds batches ahead, so it is not known which rows are seen.
    resume, take, take, take, ...  It was in step, and now skips what it had trained on. Those rows are left
                                   out already, so it gets the first unseen batch until it trains on that.

A loop that never uses autograd shows none of this. All that it was handed counts as seen.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypedDict

import numpy as np
import torch
from ray.data import DataIterator

from ray_torchsource._core.tree import copied
from ray_torchsource._ray import compat
from ray_torchsource._ray.row_numbers import UNKNOWN, Numbers, Ranges, ranges_of, union

_BATCHES_KEPT_APART = 1024


class Position(TypedDict):
    """A place in a dataset, and what the loop has shown on its way there."""

    epoch: int
    seen: Ranges | None  # The epoch's row numbers that were seen. None if it is not known which.
    batches: int  # Those that a worker has taken in all epochs, and so the most that it may skip.
    trains: bool  # Whether autograd has ever recorded a step on one of them.
    holds_batches: bool  # Whether the loop is ahead of its training in this epoch.


class Snapshot(Position):
    """One worker's latest pass, at a report."""

    has_ended: bool


def start_of(epoch: int, *, batches: int = 0, trains: bool = False) -> Position:
    """The position before an epoch's first row."""
    return Position(epoch=epoch, seen=[], batches=batches, trains=trains, holds_batches=False)


class Progress:
    """Notes the rows that one worker's loop has seen, from `start` on. Each pass is an epoch."""

    def __init__(self, start: Position) -> None:
        self._start = start
        self._latest = _Pass(start)
        self._passes = 0
        self._has_reported = False
        self._batches = start["batches"]
        self._trains = start["trains"]
        self._skips_left = start["batches"] if start["seen"] and start["trains"] else 0

    def watch(self, shard: DataIterator) -> DataIterator:
        """The shard that the loop gets in the place of Ray's."""
        return compat.WatchedShard(shard, partial(self._one_pass, shard))

    def snapshot(self) -> Snapshot:
        self._has_reported |= self._passes > 0
        latest = self._latest
        is_fed_by_a_thread = False
        if last := latest.last:
            is_fed_by_a_thread = last.thread != threading.get_ident()
            self._trains |= last.was_trained_on()
            # The run's first batch is too early to say that the loop does without autograd.
            shows_no_training = not self._trains and self._batches > 1
            if last.was_trained_on() or shows_no_training:
                latest.add(last.numbers)
        holds_batches = is_fed_by_a_thread or (self._trains and latest.has_untrained_batch)
        return Snapshot(
            epoch=latest.epoch,
            seen=None if holds_batches else latest.seen(),
            batches=self._batches,
            trains=self._trains,
            holds_batches=holds_batches,
            has_ended=latest.has_ended,
        )

    def _one_pass(self, shard: DataIterator, batches: Iterable[tuple[Numbers | None, Any]]) -> Iterator[Any]:
        """Yields the batches without their numbers. A loop that leaves early ends its epoch too."""
        if self._only_looked():
            compat.repeat_last_pass(shard, self._start["epoch"])
            self._latest = _Pass(self._start)
        elif self._passes:
            self._latest = _Pass(start_of(self._latest.epoch + 1))
        self._passes += 1
        this_pass = self._latest
        try:
            for numbers, batch in batches:
                self._batches += 1
                this_pass.batches += 1
                this_pass.last = handed = _Handed(numbers)
                yield from self._until_trained_on(batch, handed)
                if handed.was_trained_on():
                    self._trains = True
                else:
                    this_pass.has_untrained_batch = True
                this_pass.add(numbers)
            this_pass.is_exhausted = True
        finally:
            this_pass.has_ended = True

    def _until_trained_on(self, batch: Any, handed: "_Handed") -> Iterator[Any]:
        """The batch once, and again each time that a loop which has just resumed skips it."""
        while self._skips_left and handed.numbers is not None:
            yield copied(batch)  # A loop may change a batch before it decides to skip it.
            if handed.was_trained_on():
                self._skips_left = 0
                return
            self._skips_left -= 1
        yield batch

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
    position = start_of(
        epoch,
        batches=max(snapshot["batches"] for snapshot in snapshots),
        trains=any(snapshot["trains"] for snapshot in snapshots),
    )
    # A worker that is still to begin this epoch has seen none of it.
    begun = [snapshot for snapshot in snapshots if snapshot["epoch"] == epoch]
    if all(snapshot["has_ended"] for snapshot in begun):
        position["epoch"] += 1
        return position
    position["holds_batches"] = any(snapshot["holds_batches"] for snapshot in begun)
    ranges: Ranges = []
    for snapshot in begun:
        if snapshot["seen"] is None:
            position["seen"] = None
            return position
        ranges += snapshot["seen"]
    position["seen"] = union(ranges)
    return position


class _Handed:
    """A batch's row numbers, from the moment at which the loop gets it."""

    def __init__(self, numbers: Numbers | None) -> None:
        self.numbers = numbers
        self.thread = threading.get_ident()
        # Each thread counts the operations that autograd has recorded in it, so this needs no hook.
        self._operations = torch.autograd._get_sequence_nr()

    def was_trained_on(self) -> bool:
        return self.thread == threading.get_ident() and torch.autograd._get_sequence_nr() > self._operations


class _Pass:
    def __init__(self, start: Position) -> None:
        self.epoch = start["epoch"]
        self.batches = 0
        self.last: _Handed | None = None
        self.has_untrained_batch = False  # The loop took the next one before it had trained on it.
        self.is_exhausted = False
        self.has_ended = False
        self._seen = start["seen"]
        self._recent: list[Numbers] = []

    def add(self, numbers: Numbers | None) -> None:
        """Counts these rows as seen. To do so twice changes nothing."""
        if numbers is None:
            self._seen = None
            return
        self._recent.append(numbers)
        if len(self._recent) >= _BATCHES_KEPT_APART:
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
