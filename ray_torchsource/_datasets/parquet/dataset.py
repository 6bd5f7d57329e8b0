"""The dataset: row groups, cut into runs, decoded and perhaps shuffled, all by arithmetic."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from ray_torchsource._core.checks import whole_number
from ray_torchsource._core.permutation import contiguous_share, mix, permute, scramble
from ray_torchsource._core.storage import StrPath
from ray_torchsource._datasets.parquet.epoch import Epoch
from ray_torchsource._datasets.parquet.files import reading
from ray_torchsource._datasets.parquet.filters import Filters
from ray_torchsource._datasets.parquet.rows import Row, RowDecoder
from ray_torchsource._datasets.parquet.store import Store
from ray_torchsource._datasets.shard import Shard

T = TypeVar("T")

WINDOW_ROWS = 32_768
WINDOW_BYTES = 128 * 2**20
_MAX_THREADS = 4
_RUNS_AHEAD_PER_THREAD = 4


class ParquetDataset(IterableDataset[dict[str, Any]]):
    """The rows of a Parquet file, a folder of them or a Petastorm store, as dicts.

    Args:
        path_or_uri: A file, a folder or a glob pattern: a local path, or a URI such as `s3://bucket/key`.
            Or a list of them, on one file system.
        columns: The columns to read, in this order. All by default.
        filters: The rows to keep: a `pyarrow.compute.Expression`, a list of `(column, op, value)`
            that must all hold, or a list of such lists of which one must.
        shuffle: Whether to shuffle the row groups, and then the rows within a window.
        seed: With the epoch, it fixes the shuffled order.
        transform: A function of each row's dict. What it returns is the sample.
    """

    def __init__(
        self,
        path_or_uri: StrPath | Sequence[StrPath],
        *,
        columns: Sequence[str] | None = None,
        filters: Filters = None,
        shuffle: bool = False,
        seed: int = 0,
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of a row's dict, but got {transform!r}.")
        self._shuffle, self.transform = shuffle, transform
        self._seed = whole_number("seed", seed, minimum=0)
        self._epoch = Epoch()
        self._seed_of_pass: tuple[int, ...] = ()
        self._store = Store(path_or_uri, columns, filters)
        self._decoder = RowDecoder(self._store)

    def __repr__(self) -> str:
        return f"ParquetDataset({self._store.path!r}, {len(self):,} rows, columns={self._store.columns})"

    def __len__(self) -> int:
        return int(self._store.rows.sum())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        return self._read_shard(Shard(0, 1) if worker is None else Shard(worker.id, worker.num_workers))

    def set_epoch(self, epoch: int) -> None:
        """Picks the order of later passes. `setup_dataloader` and `from_torch` need no call.

        Args:
            epoch: A whole number, from 0.
        """
        self._epoch.set(whole_number("epoch", epoch, minimum=0))
        self._epoch_given = epoch  # A loader follows it.

    def _follow(self, seed: int | None, epoch: int) -> None:
        self._seed_of_pass = () if seed is None else (seed,)
        self._epoch.set(epoch)

    def _digest(self) -> int:
        """A positive number that stands for the rows, in the form of a loader's digests."""
        return (1 + (mix(self._store.checksum, self._seed, *self._store.rows.tolist()) >> 40)) * 2**28

    def _read_shard(self, shard: Shard) -> Iterator[Any]:
        rows = self._rows(shard)
        return rows if self.transform is None else map(self.transform, rows)

    def _rows(self, shard: Shard) -> Iterator[Row]:
        if not self._shuffle:
            return (row for rows, _ in self._decoded(shard, None) for row in rows)
        epoch = self._epoch.of_next_pass(self) if shard.epoch is None else shard.epoch
        key = mix(self._seed, epoch, *self._seed_of_pass)
        return shuffle_in_window(self._decoded(shard, key), mix(key, shard.index))

    def _decoded(self, shard: Shard, key: int | None) -> Iterator[tuple[list[Row], int]]:
        """Yields lists of rows, each with its size in bytes."""
        # Only OpenCV lets go of the interpreter for long enough to gain from threads.
        # DataLoader workers and one-CPU Ray tasks set torch's thread count to 1.
        threads = min(_MAX_THREADS, torch.get_num_threads()) if self._decoder.has_images else 1
        runs = self._runs(shard, key)
        return map(self._decode, runs) if threads == 1 else _map_ahead(self._decode, runs, threads)

    def _runs(self, shard: Shard, key: int | None) -> Iterator[tuple[str, pa.Table]]:
        read = self._store.reader()
        for group, start, stop in pieces_of_shard(self._store.rows, shard, key):
            path, table = read(group)
            table = table.slice(start, stop - start)
            length = self._decoder.run_length(table)
            # A row group can be far larger than the window, so its runs are shuffled too.
            for run in order(-(-len(table) // length), None if key is None else mix(key, group)):
                yield path, table.slice(run * length, length)

    def _decode(self, run: tuple[str, pa.Table]) -> tuple[list[Row], int]:
        path, table = run
        with reading(path):
            return self._decoder.decode(table)


def _map_ahead(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
    """As `Executor.map`, which would take all of `items` at once."""
    pending: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads * _RUNS_AHEAD_PER_THREAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def order(length: int, key: int | None) -> list[int]:
    """range(length), shuffled if there is a key."""
    return list(range(length)) if key is None else permute(np.arange(length), length, key).tolist()


def pieces_of_shard(rows: NDArray[np.int64], shard: Shard, key: int | None) -> Iterator[tuple[int, int, int]]:
    """Lays the row groups end to end, and yields the shard's equal share as (group, start, stop)."""
    share = contiguous_share(int(rows.sum()), shard.index, shard.count)
    first = 0
    for group in order(len(rows), key):
        length = int(rows[group])
        start, stop = max(share.start - first, 0), min(share.stop - first, length)
        if start < stop:
            yield group, start, stop
        first += length


def shuffle_in_window(runs: Iterable[tuple[list[T], int]], key: int) -> Iterator[T]:
    """Fills a window from (rows, bytes) pairs; after that, each new row pushes a random one out."""
    window: list[T] = []
    held = 0
    for number, (rows, size) in enumerate(runs):
        if len(window) < WINDOW_ROWS and held < WINDOW_BYTES:
            window += rows
            held += size
            continue
        draws = scramble(np.arange(len(rows), dtype=np.uint64) + np.uint64(mix(key, number)))
        for slot, row in zip((draws % np.uint64(len(window))).tolist(), rows, strict=True):
            yield window[slot]
            window[slot] = row
    for slot in order(len(window), key):
        yield window[slot]
