"""Inside a DataLoader worker of a job that expands a map-style dataset.

Nobody knows beforehand how long a sample's expansion takes. So each worker takes the next samples that no
other has, whenever it is done with its own, and sends a message for each segment of chunks.
"""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._jobs.expanding.expander import Expander
from ray_torchsource._jobs.local.fetching import Indexed, Shared
from ray_torchsource._jobs.local.messages import WorkerMessage
from ray_torchsource._store.keys import Indices

_CLAIM_SECONDS = 0.02  # A claim has a fixed cost of about a millisecond.
_MOST_CLAIMED = 256


class Claims:
    """The positions that are left, which the workers take from the front.

    Args:
        positions: In order.
        taken: A `multiprocessing.Value` that counts those that have been taken.
        workers: How many share them.
    """

    def __init__(self, positions: Indices, taken: Any, workers: int) -> None:
        self._positions = positions
        self._taken = taken
        self._workers = workers

    @property
    def reached(self) -> int:
        """The position after the last that was taken. It needs no lock, which a dead worker may hold."""
        taken = self._taken.get_obj().value
        return int(self._positions[taken - 1]) + 1 if taken else 0

    def take(self, most: int) -> range:
        """Some consecutive positions, or none at the end. Near the end it leaves enough for the others."""
        with self._taken.get_lock():
            left = self._positions[self._taken.value :]
            if self._workers > 1:
                most = min(most, max(1, len(left) // (2 * self._workers)))
            left = left[:most]
            count = int(np.sum(left - left[:1] == np.arange(len(left))))
            self._taken.value += count
        return range(int(left[0]), int(left[0]) + count) if count else range(0)


class ExpandingIndexed(IterableDataset[WorkerMessage]):
    """A DataLoader's dataset, whose every message holds one segment of chunks."""

    def __init__(self, source: Indexed, shared: Shared, claims: Claims) -> None:
        self.users = source.users
        self._source = source
        self._shared = shared
        self._claims = claims

    def __iter__(self) -> Iterator[WorkerMessage]:
        shared = self._shared
        watch = Stopwatch()
        expander = Expander(shared.preparer, watch, shared.crashes, shared.attempt)
        try:
            for filled in expander.filled(0, self._fetched(expander, watch)):
                with self._source.own_draws():
                    message = self._source.message(map(expander.collate, [filled]), watch)
                del filled  # Its chunks would be held while the next are made.
                yield message
        except Exception as error:
            if shared.slot is None:
                raise
            yield WorkerMessage.of_error(error)

    def _fetched(self, expander: Expander, watch: Stopwatch) -> Iterator[tuple[int, list[Any]]]:
        """Quick samples come many at a time, and slow ones alone."""
        preparer = self._shared.preparer
        least = preparer.options.io_threads
        most = least if preparer.work.source.own_expand else max(least, _MOST_CLAIMED)
        wanted = least
        while positions := self._claims.take(wanted):
            seconds = -expander.seconds
            while positions:
                began = time.perf_counter()
                with watch.phase("getitem"):
                    samples = self._source.fetch(positions)
                seconds += time.perf_counter() - began
                start = positions.start
                positions = positions[len(samples) :]
                yield start, samples
                del samples
            seconds += expander.seconds
            fitting = int(wanted * _CLAIM_SECONDS / max(seconds, 1e-6))
            wanted = max(least, min(fitting, 2 * wanted, most))
