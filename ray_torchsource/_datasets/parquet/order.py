"""Which rows a shard reads, and in what order. A stream resumes by replay, so all of it is arithmetic."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ray_torchsource._core.permutation import contiguous_share, mix, permute, scramble
from ray_torchsource._datasets.streams import Shard

T = TypeVar("T")

WINDOW_ROWS = 32_768
WINDOW_BYTES = 128 * 2**20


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
