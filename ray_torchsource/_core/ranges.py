"""A file that is read by asking for ranges of its bytes."""

import io
import os
from collections.abc import Callable
from typing import Any


class RangeReader(io.RawIOBase):
    """A file that can seek, made of a function of (start, length)."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read_at(self, length: int, start: int) -> bytes:
        """As the method of Arrow's files: it leaves the position alone, so threads may share the file."""
        length = min(length, self._size - start)
        if length <= 0:
            return b""
        return self._read_range(start, length)

    def read(self, length: int | None = -1) -> bytes:
        if length is None or length < 0:
            length = self._size
        content = self.read_at(length, self._position)
        self._position += len(content)
        return content

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
