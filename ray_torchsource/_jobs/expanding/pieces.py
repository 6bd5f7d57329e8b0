"""The rows that wait for the rest of their sample, or for an earlier sample. Few of them stay in memory."""

import os
import tempfile
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ray_torchsource._jobs.staging import Outline
from ray_torchsource._store.place import Place

_MOST_HELD_BYTES = 8 * 2**20
_FILE_BYTES = 2**30  # A file is freed only with the last of its pieces.


class Marks(NamedTuple):
    """What is known of each row of a piece, beside its values.

    Args:
        positions: Its sample's, in the pass.
        chunks: Its number among that sample's rows.
        batches: Rows that were scored together share a number, or have `NO_BATCH`.
        batch_rows: How many rows that batch had.
    """

    positions: np.ndarray
    chunks: np.ndarray
    batches: np.ndarray
    batch_rows: np.ndarray


class _SpillFile:
    """A temporary file, which has no name and so goes even if the process is killed."""

    def __init__(self, folder: str | None) -> None:
        with tempfile.TemporaryFile(prefix=".", dir=folder) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.size = 0

    def append(self, table: pa.Table) -> "_Spilled":
        start = self.size
        with open(self._descriptor, "wb", closefd=False) as file:
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
            self.size = file.tell()
        return _Spilled(self, start, self.size - start)

    def read(self, start: int, length: int) -> pa.Table:
        return pa.ipc.open_stream(os.pread(self._descriptor, length, start)).read_all()


class _Spilled(NamedTuple):
    file: _SpillFile
    start: int
    length: int


@dataclass
class Piece:
    """Some consecutive rows of one run. Their marks are the first columns of `table`."""

    table: pa.Table | _Spilled
    outline: Outline
    nbytes: int

    @classmethod
    def of(cls, marks: Marks, values: pa.Table, outline: Outline) -> "Piece":
        table = pa.table([*marks, *values.columns], names=[*Marks._fields, *values.column_names])
        return cls(table, outline, table.nbytes)

    def load(self) -> tuple[Marks, pa.Table]:
        table = self.table
        if isinstance(table, _Spilled):
            table = table.file.read(table.start, table.length)
        count = len(Marks._fields)
        marks = Marks(*(column.to_numpy() for column in table.columns[:count]))
        return marks, table.select(range(count, table.num_columns))


class WaitingRoom:
    """Keeps pieces in memory up to a limit, and moves the others to the folder's disk or a temporary one.

    Without a folder, all rows end up in memory anyway.
    """

    def __init__(self, place: Place | None) -> None:
        self._place = place
        self._held_bytes = 0
        self._file: _SpillFile | None = None

    def enter(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if self._place is None or self._held_bytes + piece.nbytes <= _MOST_HELD_BYTES:
                self._held_bytes += piece.nbytes
                continue
            if self._file is None or self._file.size >= _FILE_BYTES:
                self._file = _SpillFile(self._place.path if self._place.is_local else None)
            piece.table = self._file.append(piece.table)

    def leave(self, pieces: list[Piece]) -> None:
        self._held_bytes -= sum(piece.nbytes for piece in pieces if isinstance(piece.table, pa.Table))
