"""Telling a dataset in a store which samples come next, so that it can fetch their bytes early.

Our readers know the order, and `announce` it. A plain `DataLoader` announces nothing, so the dataset guesses
from the indices that it is asked for. Either is only a hint: no sample depends on it, and it raises nothing.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TypeVar

from torch.utils.data import ConcatDataset, Subset

T = TypeVar("T")

SAMPLES_AHEAD = 512
_LEAST_BATCHES_AHEAD = 2
# Readers fetch a few samples twice, to check them.
_SPARE_READS = 8


class Guesser:
    """Guesses the next batches, where each has been the one before plus a constant.

    That holds for a `DataLoader` without `shuffle`, with any number of workers and ranks, and for a loop.
    """

    __slots__ = ("_announced", "_ends", "_lead", "_shift", "_streak")

    def __init__(self) -> None:
        self._announced = 0  # So many samples are still to come that need no guess.
        self._ends: tuple[int, int, int] | None = None  # The last batch's first and last index, and its size.
        self._shift = 0
        self._streak = 0  # How often in a row it has moved by that.
        self._lead = 0  # How many of the batches after it have been guessed.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Guesser, ()

    def pause(self, samples: int) -> None:
        """Passes over that many more samples, which are announced already."""
        self._announced = min(self._announced, 2 * SAMPLES_AHEAD) + samples

    def after(self, batch: Sequence[int], length: int) -> list[int]:
        """The indices below `length` that are likely to follow, without those that it has given before."""
        if self._announced > 0 or not len(batch):
            self._announced = max(0, self._announced - len(batch))
            return []
        self._follow(int(batch[0]), int(batch[-1]), len(batch))
        # Any two single indices differ by a constant, so it takes a third to show a pattern.
        evidence = self._streak - (len(batch) == 1)
        wanted = min(2 * evidence, _batches_ahead(len(batch)))
        if 2 * self._lead >= wanted:  # Guesses come many at a time, so that neighbours can share a request.
            return []
        shifts = [self._shift * step for step in range(self._lead + 1, wanted + 1)]
        self._lead = wanted
        guesses = (int(index) + shift for shift in shifts for index in batch)
        return [index for index in guesses if 0 <= index < length]

    def _follow(self, first: int, last: int, size: int) -> None:
        shift = 0
        if self._ends is not None and self._ends[1:] == (last - (first - self._ends[0]), size):
            shift = first - self._ends[0]
        if shift != self._shift or not shift:
            self._streak = 0
            self._lead = 0
        self._streak += bool(shift)
        self._lead = max(0, self._lead - 1)
        self._shift = shift
        self._ends = (first, last, size)


class ReadsAhead:
    """A base of the datasets that may lie in a store, or hold one that does.

    Such a one sets `_guesser`, and has an `_announce` that starts the requests or passes the indices on.
    """

    _guesser: Guesser | None = None

    def _announce(self, indices: Sequence[int]) -> None:
        raise NotImplementedError

    def _guess_after(self, indices: Sequence[int]) -> None:
        """Call it with the indices that are about to be read."""
        if self._guesser is None:
            return
        with suppress(Exception):  # Reading the sample raises it again.
            if guesses := self._guesser.after(indices, len(self)):  # type: ignore[arg-type]
                self._announce([*indices, *guesses])

    def _announced_samples(self, indices: Sequence[int]) -> list[Any]:
        """A batch whose samples are requested together, and then made one by one."""
        if self._guesser is not None:
            with suppress(Exception):
                self._announce(indices)
            self._guess_after(indices)
            self._guesser.pause(len(indices))
        return [self[index] for index in indices]  # type: ignore[index]


def reads_ahead(dataset: Any) -> bool:
    """Whether this dataset has any use for `announce`."""
    if isinstance(dataset, ReadsAhead):
        return dataset._guesser is not None
    if isinstance(dataset, Subset):
        return reads_ahead(getattr(dataset, "dataset", None))
    return isinstance(dataset, ConcatDataset) and any(map(reads_ahead, getattr(dataset, "datasets", ())))


def announce(dataset: Any, indices: Sequence[int]) -> None:
    """Tells any map-style dataset that this process will read these samples, after those announced before."""
    with suppress(Exception):  # Reading the sample raises it again.
        if isinstance(dataset, ReadsAhead) and dataset._guesser is not None and len(indices):
            dataset._guesser.pause(len(indices) + _SPARE_READS)
            dataset._announce(indices)
        elif isinstance(dataset, Subset):
            announce(dataset.dataset, [dataset.indices[index] for index in indices])
        elif isinstance(dataset, ConcatDataset):
            starts = [0, *dataset.cumulative_sizes]
            parts = [bisect_right(starts, index) - 1 for index in indices]
            within = [index - starts[part] for index, part in zip(indices, parts, strict=True)]
            announce_by_part(dataset.datasets, parts, within)


def announce_by_part(datasets: Sequence[Any], parts: Sequence[int], indices: Sequence[int]) -> None:
    """Announces each index to the dataset whose number stands at the same place in `parts`."""
    by_part = defaultdict(list)
    for part, index in zip(parts, indices, strict=True):
        by_part[part].append(index)
    for part, its_indices in by_part.items():
        announce(datasets[part], its_indices)


def with_upcoming(
    batches: Iterable[T], indices_of: Callable[[T], Sequence[int]], workers: int = 1
) -> Iterator[tuple[T, list[int]]]:
    """Each batch, with what its worker should announce before reading it. The workers take them in turn.

    Every index is announced once. A worker's first batch announces only itself, so that it comes soon.
    """
    source = iter(batches)
    upcoming = deque(islice(source, 1))
    announced = [0] * workers  # How many of its upcoming batches each worker has announced.
    number = 0
    while upcoming:
        turn, worker = divmod(number, workers)
        wanted = 1 + min(2 * turn, _batches_ahead(len(indices_of(upcoming[0]))))
        upcoming.extend(islice(source, max(0, (wanted - 1) * workers + 1 - len(upcoming))))
        new = islice(upcoming, announced[worker] * workers, wanted * workers, workers)
        indices = list(chain.from_iterable(map(indices_of, new)))
        announced[worker] = max(announced[worker], wanted) - 1
        yield upcoming.popleft(), indices
        number += 1
        if not upcoming:
            upcoming.extend(islice(source, 1))


def announcing(dataset: Any, chunks: Iterable[list[int]]) -> Iterator[list[int]]:
    """The chunks of indices that this process reads in turn, each announced well before it is given."""
    for chunk, upcoming in with_upcoming(chunks, lambda chunk: chunk):
        announce(dataset, upcoming)
        yield chunk


def _batches_ahead(batch_size: int) -> int:
    return max(_LEAST_BATCHES_AHEAD, SAMPLES_AHEAD // max(1, batch_size))
