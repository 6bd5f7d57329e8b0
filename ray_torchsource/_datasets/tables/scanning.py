"""One read of all files of a table, which checks every row and finds each column's type."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from ray_torchsource._core.collecting import collecting_rarely
from ray_torchsource._datasets.tables.cell_types import Cells, cells_in, odd_cell, typed_cells
from ray_torchsource._datasets.tables.delimited import QuotingError
from ray_torchsource._datasets.tables.formats import format_of
from ray_torchsource._datasets.tables.json_types import JsonValues, typed_values
from ray_torchsource._datasets.tables.text_file import (
    Chunk,
    Span,
    TextFile,
    check_not_sparse,
    too_many_errors,
)

logger = logging.getLogger(__name__)

TEXT_FORMATS = ("csv", "tsv", "json")


class Columns:
    """A table's columns, and what each has held in the chunks so far."""

    def __init__(self) -> None:
        self._held: dict[str, Cells | JsonValues] = {}
        self._widest = 0
        self._rows = 0
        self._filled: Counter[str] = Counter()

    def add(self, file: TextFile, chunk: Chunk) -> None:
        """Takes note of a chunk's values."""
        for name, column in chunk.columns.items():
            held = self._held.setdefault(name, JsonValues() if file.is_json else Cells.NOTHING)
            self._filled[name] += chunk.rows - (column.count(None) if file.is_json else column.null_count)
            if isinstance(held, JsonValues):
                held.add(column)
            elif Cells.TEXT not in held:
                self._held[name] = held | _cells_of_column(file, name, column)
        self._rows += chunk.rows
        self._widest = max(self._widest, len(chunk.columns))
        check_not_sparse(len(self._held), self._widest)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({name: held.arrow_type for name, held in self._held.items()})

    @property
    def unclear(self) -> list[str]:
        """The columns of numbers that stay text, since their marks have two meanings."""
        return [name for name, held in self._held.items() if isinstance(held, Cells) and held.is_unclear]

    def has_nulls(self, name: str) -> bool:
        """Whether any row lacks a value in this column."""
        return self._filled[name] < self._rows

    def typed(self, chunk: Chunk, name: str) -> pa.Array:
        """One column of a chunk, in the type that it has in the whole table."""
        held = self._held[name]
        if name not in chunk.columns:
            return pa.nulls(chunk.rows, held.arrow_type)
        if isinstance(held, JsonValues):
            return typed_values(chunk.columns[name], held.arrow_type)
        return typed_cells(chunk.columns[name], held)


def _cells_of_column(file: TextFile, name: str, column: pa.Array) -> Cells:
    """Says why a column that looks numeric is not, since the model's error would not."""
    assert file.header is not None
    cells = cells_in(column, semicolons=file.header.separator == ";")
    if Cells.TEXT in cells and (odd := odd_cell(column)):
        logger.warning("%s: column %r stays text, since %r is not a plain number.", file.path, name, odd[:60])
    return cells


class Piece(NamedTuple):
    """A chunk of a file: where it lies, and the chunk itself if it is held in memory."""

    file: TextFile
    rows: int
    span: Span | None
    chunk: Chunk | None


class Scan:
    """The pieces and columns of a table's files.

    Args:
        filesystem: Where the files lie.
        paths: CSV and TSV files, or else JSON files, in the order of their rows.
        held_bytes: The chunks of a table with no more text than this stay in memory.
        max_errors: How many rows may be malformed.
    """

    def __init__(
        self, filesystem: fs.FileSystem, paths: Sequence[str], *, held_bytes: float, max_errors: int = 0
    ) -> None:
        self.columns = Columns()
        self.pieces: list[Piece] = []
        self.rows = 0
        self.bad: dict[int, str] = {}  # The cause for each malformed row, by its number in the table.
        self._room = held_bytes
        self._max_errors = max_errors
        self._first: tuple[str, set[str]] | None = None
        for path in paths:
            with _naming(path), collecting_rarely():
                self._add_file(filesystem, _with_quoting(filesystem, TextFile(path), self._max_errors))
        if self._room < 0:
            self.pieces = [p if p.span is None else p._replace(chunk=None) for p in self.pieces]
        if self.rows and not self.columns.schema.names:
            raise ValueError(
                f"{paths[0]} has rows, but no columns. Write a JSON object with fields for each."
            )
        for name in self.columns.unclear:
            logger.warning(
                "Column %r of %s stays text: between semicolons, 1.234 and 1,234 may each be a fraction or "
                "over a thousand. For numbers, save the file with commas between its cells.",
                name,
                paths[0],
            )

    def table(self) -> pa.Table | None:
        """All rows, if they are held in memory."""
        chunks = [piece.chunk for piece in self.pieces if piece.chunk is not None]
        if len(chunks) < len(self.pieces):
            return None
        schema = self.columns.schema
        batches = [[self.columns.typed(chunk, name) for name in schema.names] for chunk in chunks]
        return pa.Table.from_batches([pa.record_batch(arrays, schema=schema) for arrays in batches], schema)

    def _add_file(self, filesystem: fs.FileSystem, file: TextFile) -> None:
        names: set[str] = set()
        for chunk in file.scan(filesystem, self._max_errors):
            for row, cause in chunk.bad.items():
                self._add_bad(self.rows + row, file, cause)
            self.columns.add(file, chunk)
            names.update(chunk.columns)
            if chunk.span is not None:
                self._room -= chunk.span.size
            if chunk.rows:
                is_held = self._room >= 0 or chunk.span is None
                self.pieces.append(Piece(file, chunk.rows, chunk.span, chunk if is_held else None))
                self.rows += chunk.rows
        if file.titles:
            logger.warning("%s: %r is taken for a title above the header.", file.path, file.titles[0][:60])
        if names:
            self._check_is_same_table(file, names)

    def _add_bad(self, row: int, file: TextFile, cause: str) -> None:
        if len(self.bad) == self._max_errors:
            raise too_many_errors(cause, self._max_errors)
        self.bad[row] = f"{file.path}: {cause}"

    def _check_is_same_table(self, file: TextFile, names: set[str]) -> None:
        self._first = self._first or (file.path, names)
        first_path, first_names = self._first
        if names.isdisjoint(first_names):
            raise ValueError(
                f"it has the columns {sorted(names)[:20]}, and {first_path} has {sorted(first_names)[:20]}. "
                "Give every file the header, or name one table's files with a pattern."
            )


def _with_quoting(filesystem: fs.FileSystem, file: TextFile, max_errors: int) -> TextFile:
    """A TSV file may quote cells as CSV does, or not at all. Where only one reading works, it is taken."""
    if file.quoting != "auto" or not _has_quotes(filesystem, file):
        return file
    try:
        for _ in file.scan(filesystem, max_errors):
            pass
    except QuotingError:
        readings = (TextFile(file.path, quoting) for quoting in ("csv", "none"))
        working = [reading for reading in readings if _is_well_formed(filesystem, reading)]
        if len(working) != 1:
            raise
        return working[0]
    return file


def _has_quotes(filesystem: fs.FileSystem, file: TextFile) -> bool:
    with file.open(filesystem) as content:
        try:
            return any(b'"' in block for block in iter(lambda: content.read(2**22), b""))
        except Exception:  # The scan meets the same fault, and explains it.
            return False


def _is_well_formed(filesystem: fs.FileSystem, file: TextFile) -> bool:
    try:
        for _ in file.scan(filesystem):
            pass
    except ValueError:
        return False
    return True


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_table(filesystem: fs.FileSystem, path: str) -> pa.Table:
    """All rows of one CSV, TSV or JSON Lines file that fits in memory. A ValueError names any fault in it.

    A JSON column whose values no Arrow type keeps as they are, such as objects with differing fields, is
    pickled. `_columns.decode` gives the values of any column.
    """
    if format_of(PurePath(path)) not in TEXT_FORMATS:
        raise ValueError(f"{path} has an unknown ending. A table's name ends in .csv, .tsv or .jsonl.")
    table = Scan(filesystem, [path], held_bytes=float("inf")).table()
    assert table is not None
    return table
