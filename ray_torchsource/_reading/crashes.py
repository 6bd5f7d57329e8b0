"""Finding the samples that end their process, by a crash or by running out of memory.

A worker notes what it is about to fetch, in a place that outlives it. When it dies, that note names the
suspect. A sample that has ended two processes is a bad sample, and is not fetched again.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from multiprocessing import RawArray
from numbers import Integral
from typing import Any

from xxhash import xxh3_64_intdigest

from ray_torchsource._core.errors import ProcessDied

# A lost node or a killed worker rarely strikes one sample twice, and what kills its process always does.
DEATHS_IN_A_SAMPLE = 2
_DEATHS_ELSEWHERE = 4
_NOTHING, _A_SAMPLE, _A_BATCH = range(3)


class FetchSingly(Exception):
    """A batch holds a sample that may end its process, so `__getitems__` must not be asked for it."""


class CrashLog:
    """Refuses the `fatal` samples. On Ray that is all, since `_ray/read/crashes.py` keeps the notes."""

    def __init__(self, fatal: Iterable[int] = ()) -> None:
        self.fatal = set(fatal)

    def enter(self, index: Any) -> None:
        """Call it before fetching one sample."""
        if index in self.fatal:
            raise ProcessDied

    def enter_batch(self, indices: Sequence[Any]) -> None:
        """Call it before fetching several samples at once."""
        if not self.fatal.isdisjoint(indices):
            raise FetchSingly

    def leave(self) -> None:
        """Call it when the fetching is over."""


class WorkersCrashLog(CrashLog):
    """The notes of a `DataLoader`'s workers. The process that starts them reads the notes of those that die.

    Args:
        workers: How many there are.
    """

    def __init__(self, workers: int) -> None:
        super().__init__()
        self._cells = RawArray("q", 2 * workers)  # For each worker, what it fetches and its index.
        self._own: Any = [0, 0]  # This process's two cells. One that is no worker has nobody to tell.
        self._deaths: Counter[int] = Counter()
        self._deadly_batches: set[int] = set()  # By their first indices.
        self._deaths_elsewhere = 0
        self.has_deaths = False

    def become_worker(self, worker: int) -> None:
        """Call it as a worker starts."""
        self._own = memoryview(self._cells).cast("B").cast("q")[2 * worker : 2 * worker + 2]

    def enter(self, index: Any) -> None:
        number = index if type(index) is int else _number_of(index)
        if number in self.fatal:
            raise ProcessDied
        self._own[0] = _A_SAMPLE
        self._own[1] = number

    def enter_batch(self, indices: Sequence[Any]) -> None:
        first = _number_of(indices[0])
        if first in self._deadly_batches or (
            self.fatal and not self.fatal.isdisjoint(map(_number_of, indices))
        ):
            raise FetchSingly
        self._own[0] = _A_BATCH
        self._own[1] = first

    def leave(self) -> None:
        self._own[0] = _NOTHING

    def blame(self, dead_workers: list[int], error: Exception) -> None:
        """Reads the dead workers' notes, once all have stopped. Raises if it is no use going on."""
        self.has_deaths = True
        notes = {(self._cells[2 * worker], self._cells[2 * worker + 1]) for worker in dead_workers}
        self._cells[:] = [_NOTHING] * len(self._cells)
        for what, number in notes:
            if what == _A_BATCH:
                self._deadly_batches.add(number)
            elif what == _A_SAMPLE:
                self._deaths[number] += 1
                if self._deaths[number] >= DEATHS_IN_A_SAMPLE:
                    self.fatal.add(number)
        self._deaths_elsewhere += any(what == _NOTHING for what, _ in notes)
        if self._deaths_elsewhere >= _DEATHS_ELSEWHERE:
            raise RuntimeError(
                f"Workers have died {_DEATHS_ELSEWHERE} times in a row, and not inside any one sample. "
                "They may be running out of memory: lower num_workers or batch_size. If not, run collate_fn "
                "alone."
            ) from error

    def note_progress(self) -> None:
        """A worker has delivered something, so the deaths before were not in a row with the next."""
        self._deaths_elsewhere = 0


def _number_of(index: Any) -> int:
    """An index as a number that fits a cell. A user's sampler may give any value, such as a file's name."""
    if isinstance(index, Integral):
        return int(index)
    return xxh3_64_intdigest(ascii(index).encode()) >> 1
