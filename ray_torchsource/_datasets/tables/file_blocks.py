"""A table in text files that is too large to hold: each block is parsed again when its rows are wanted."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyarrow import fs

from ray_torchsource._core.storage import Store
from ray_torchsource._datasets.tables.scanning import Scan
from ray_torchsource._datasets.tables.text_file import Chunk, Span, TextFile

_SKIPPED_AT_ONCE = 2**22


class FileBlocks:
    """The pieces that a scan has found. It pickles, so any process that reaches the files can read them."""

    def __init__(self, filesystem: fs.FileSystem, scan: Scan) -> None:
        self.names = scan.columns.schema.names
        self.lengths = [piece.rows for piece in scan.pieces]
        self._store = Store(filesystem)
        self._pieces = scan.pieces
        self._columns = scan.columns
        self._readers: dict[int, _Reader] = {}  # By process, since a fork cannot share an open file.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    def has_nulls(self, name: str) -> bool:
        return self._columns.has_nulls(name)

    def read(self, number: int, names: Sequence[str]) -> list[pa.Array]:
        process = os.getpid()
        if process not in self._readers:
            self._readers.setdefault(process, _Reader(self._store.filesystem))
        reader = self._readers[process]
        with reader.lock:
            if reader.block != number or not reader.arrays.keys() >= set(names):
                piece = self._pieces[number]
                chunk = piece.chunk or reader.chunk(piece.file, piece.span)
                reader.arrays = {name: self._columns.typed(chunk, name) for name in names}
                reader.block = number
            return [reader.arrays[name] for name in names]


class _Reader:
    """One process's open file, and the block that it read last."""

    def __init__(self, filesystem: fs.FileSystem) -> None:
        self.lock = threading.Lock()
        self.block: int | None = None
        self.arrays: dict[str, pa.Array] = {}
        self._filesystem = filesystem
        self._file: TextFile | None = None
        self._content: Any = None
        self._position = 0

    def chunk(self, file: TextFile, span: Span | None) -> Chunk:
        assert span is not None
        try:
            content = self._bytes(file, span)
        except BaseException:
            self._file = None  # Nothing says how far its stream has come.
            raise
        return file.chunk_of(content, span)

    def _bytes(self, file: TextFile, span: Span) -> bytes:
        if file is not self._file or (file.is_compressed and span.start < self._position):
            self._content = file.open(self._filesystem)
            self._file = file
            self._position = 0
        if not file.is_compressed:
            self._content.seek(span.start)
            return self._content.read(span.size)
        # Compressed text has no offsets. A job asks for rows in their order, so the stream only moves on.
        for position in range(self._position, span.start, _SKIPPED_AT_ONCE):
            self._content.read(min(_SKIPPED_AT_ONCE, span.start - position))
        self._position = span.start + span.size
        return self._content.read(span.size)
