"""Opening input files in turn. Those in a store are downloaded ahead, many blocks at a time."""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import PurePath
from typing import IO

from ray_torchsource._core.ranges import RangeReader
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.remote.ranges import Prefetcher, Range
from ray_torchsource._datasets.remote.versions import Versions
from ray_torchsource._datasets.tables.formats import format_of

_BLOCK = 2**22
_FILES_AHEAD = 256


class StoreError(Exception):
    """An input could not be fetched. It is no `OSError`, which the parsers take for a damaged file."""


def with_openers(files: Sequence[File]) -> Iterator[tuple[File, Callable[[], IO[bytes]]]]:
    """Each file, with a function that opens it."""
    prefetcher = Prefetcher(Versions(files, asks=False), None)
    announced = 0
    for number, file in enumerate(files):
        if file.is_local:
            yield file, file.open
            continue
        upcoming = range(max(announced, number), min(number + _FILES_AHEAD, len(files)))
        announced = upcoming.stop
        for later in upcoming:
            if _is_fetched_whole(files[later]):
                prefetcher.announce(_blocks(later, files[later], 0, files[later].size))
        yield file, partial(_open, prefetcher, number, file)


def _is_fetched_whole(file: File) -> bool:
    """Of a large Parquet file, only the footer and one column are read."""
    return not file.is_local and (file.size <= _BLOCK or format_of(PurePath(file.path)) != "parquet")


def _blocks(number: int, file: File, start: int, stop: int) -> list[Range]:
    starts = range(start - start % _BLOCK, stop, _BLOCK)
    return [(number, first, min(_BLOCK, file.size - first)) for first in starts]


def _open(prefetcher: Prefetcher, number: int, file: File) -> IO[bytes]:
    def read_range(start: int, length: int) -> bytes:
        try:
            blocks = prefetcher.read(_blocks(number, file, start, start + length))
        except OSError as error:
            raise StoreError(str(error)) from error
        offset = start % _BLOCK
        return b"".join(blocks)[offset : offset + length]

    return io.BufferedReader(RangeReader(read_range, file.size), 2**18)
