"""Reading ranges of a shard's bytes, in few requests."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ray_torchsource._datasets.remote.ranges import LARGEST_REQUEST
from ray_torchsource._datasets.remote.versions import changed
from ray_torchsource._datasets.tar.listing import ShardFile
from ray_torchsource._datasets.tar.members import Read

# Up to so many bytes are quicker to read than to skip with another read.
_GAP_ON_DISK = 2**14
_GAP_IN_STORE = 2**20


def gap_of(shard: ShardFile) -> int:
    return _GAP_ON_DISK if shard.file.is_local else _GAP_IN_STORE


class ShardReader:
    """Reads ranges of one shard, for any threads of one process. Only `kept_open` holds a file descriptor."""

    def __init__(self, shard: ShardFile) -> None:
        self._shard = shard
        self._descriptor: int | None = None

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """For many small reads in a row. On a network file system, opening a file takes a request too."""
        if not self._shard.file.is_local:
            yield
            return
        with self._shard.file.open() as file:
            self._descriptor = file.fileno()
            try:
                yield
            finally:
                self._descriptor = None

    def read(self, start: int, length: int) -> bytes:
        if self._descriptor is not None:
            content = os.pread(self._descriptor, length, start)
        else:
            content = self._shard.file.read_range(start, length)
        if len(content) != length:
            raise changed(self._shard.file)
        return content


class ReadAhead:
    """Reads ever more than it is asked for while reads follow each other closely.

    Args:
        shard: What is read.
        read: How it is read.
        least: How much it reads after a jump.
    """

    def __init__(self, shard: ShardFile, read: Read, least: int) -> None:
        self._read = read
        self._size = shard.size
        self._gap = gap_of(shard)
        self._least = least
        self._held = (0, b"")

    def read(self, start: int, length: int) -> bytes:
        held_start, held = self._held
        offset = start - held_start
        if offset >= 0 and offset + length <= len(held):
            return held[offset : offset + length]
        wanted = max(length, self._least)
        known = b""
        if 0 <= offset <= len(held) + self._gap:
            wanted = max(wanted, min(2 * len(held), LARGEST_REQUEST))
            known = held[offset:]
        stop = min(start + wanted, self._size)
        missing_start = start + len(known)
        held = known + self._read(missing_start, stop - missing_start)
        self._held = (start, held)
        return held[:length]
