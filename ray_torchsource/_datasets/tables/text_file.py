"""One CSV, TSV or JSON Lines file, as chunks of rows whose columns have no types yet."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import PurePath
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from pyarrow import fs

from ray_torchsource._core.listing import path_bytes
from ray_torchsource._datasets.tables import json_text, text
from ray_torchsource._datasets.tables.delimited import Quoting, read_rows
from ray_torchsource._datasets.tables.formats import codec_of, decompressed, format_of
from ray_torchsource._datasets.tables.header import HEADER_LINES, Header, find_header

# Workers that take turns each parse the chunks that they touch, so those are small. Each column of a chunk
# has a fixed cost, though, so one with many columns is up to 32 times as large.
CHUNK_CHARACTERS = 2**18
_COLUMNS_PER_CHUNK = 16
_MOST_GROWTH = 32
# JSON objects whose names are data, such as ids, would each add columns to all the others.
MAX_SPARSE_COLUMNS = 1000
_BUFFER_BYTES = 2**22
_SAVE_AS_UTF8 = "Save it as UTF-8, or pass a frame, as from pandas.read_csv(path, encoding=...)."
_IF_TEXT = "If quotes are part of the text, pass the frame of pandas.read_csv(path, sep=..., quoting=3)."
_IF_UNCLEAR = f"If quotes wrap cells, end the file's name in .csv. {_IF_TEXT}"


class Span(NamedTuple):
    """Where a chunk lies in its file's content, after any decompression.

    Args:
        start, size: In bytes.
        above: How many lines come before it.
        digest: Of its bytes.
    """

    start: int
    size: int
    above: int
    digest: int


class Chunk(NamedTuple):
    """Consecutive rows.

    Args:
        rows: How many.
        columns: Arrow text for CSV, and lists of values for JSON.
        bad: The cause for each row that could not be parsed. Such a row is null in every column.
        span: None if the rows cannot be read by themselves, as those of one JSON array.
    """

    rows: int
    columns: dict[str, Any]
    bad: dict[int, str]
    span: Span | None


@dataclass
class TextFile:
    """A file and its layout, which `scan` finds. It holds nothing open, so it pickles.

    Args:
        path: On its file system.
        quoting: "csv", "none" or "auto". By default its name decides.
        header: None for JSON, and for a file without any line.
        titles: The lines above the header.
    """

    path: str
    quoting: str = ""
    header: Header | None = None
    titles: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        kind = format_of(PurePath(self.path))
        self.is_json = kind == "json"
        self.is_compressed = codec_of(PurePath(self.path)) is not None
        self._has_tabs = kind == "tsv"
        self.quoting = self.quoting or ("auto" if self._has_tabs else "csv")

    def open(self, filesystem: fs.FileSystem) -> Any:
        """Its content, as a binary stream. One that is not compressed can seek."""
        # Each read of a store is a request.
        raw = io.BufferedReader(filesystem.open_input_file(path_bytes(self.path)), _BUFFER_BYTES)
        return decompressed(raw, codec_of(PurePath(self.path)))

    def scan(self, filesystem: fs.FileSystem, max_errors: int = 0) -> Iterator[Chunk]:
        """Reads the whole file, a chunk at a time. It stops at the first bad row over `max_errors`."""
        # Line ends stay as they are, so that the lines' bytes can be counted.
        file = io.TextIOWrapper(self.open(filesystem), "utf-8", newline="")
        with file, text.explaining_bad_bytes(None, _SAVE_AS_UTF8):
            start = text.read_start(file, None, _SAVE_AS_UTF8)
            if self.is_json and json_text.spans_lines(start):
                values = json_text.read_values(start, file.read, text.MAX_CHARACTERS)
                yield self._chunk([_object_or_cause(line, value) for line, value, _ in values], None)
            elif self.is_json:
                yield from self._chunks(_Lines(text.read_lines(start, file)), max_errors)
            else:
                yield from self._below_header(text.read_lines(start, file), max_errors)

    def chunk_of(self, content: bytes, span: Span) -> Chunk:
        """Parses a chunk again, from the bytes at its span."""
        if xxhash.xxh3_64_intdigest(content) != span.digest:
            raise OSError(f"{self.path} has changed since the job began. Run the job again.")
        rows: list[Any] = []
        lines = map(_plain, io.StringIO(content.decode(), newline=""))
        # The first scan has settled what quotes mean.
        quoting = self.quoting.replace("auto", "csv")
        for row in self._rows(lines, span.above, quoting, rows.append):
            rows.append(row)  # One by one, since the causes of bad rows are appended in between.
        return self._chunk(rows, span)

    def _below_header(self, written: Iterator[str], max_errors: int) -> Iterator[Chunk]:
        head = list(islice(written, HEADER_LINES))
        plain_head = list(map(_plain, head))
        self.header, titles = find_header(plain_head, tabs=self._has_tabs)
        self.titles = tuple(titles)
        if self.header is None:
            if any(_plain(line).strip() for line in written):
                raise ValueError(f"its first {HEADER_LINES} lines hold no header. Remove the empty lines.")
            return
        above = head[: self.header.line]
        below = chain(head[self.header.line :], written)
        yield from self._chunks(
            _Lines(below, start=len("".join(above).encode()), above=len(above)), max_errors
        )

    def _chunks(self, lines: "_Lines", max_errors: int) -> Iterator[Chunk]:
        rows: list[Any] = []
        errors = count(1)

        def skip(cause: str) -> None:
            if next(errors) > max_errors:
                raise too_many_errors(cause, max_errors)
            rows.append(cause)

        for row in self._rows(iter(lines), lines.above, self.quoting, skip):
            rows.append(row)
            if lines.characters >= CHUNK_CHARACTERS and _is_full(lines.characters, len(row)):
                yield self._chunk(rows, lines.cut())
                rows.clear()
        yield self._chunk(rows, lines.cut())

    def _rows(self, lines: Iterator[str], above: int, quoting: str, skip: text.Skip) -> Iterator[Any]:
        """Yields lists of cells, or JSON objects. The cause of a bad row is yielded, or goes to `skip`."""
        if self.header is None:
            return (_object_or_cause(*found) for found in json_text.read_lines(lines, skip, above=above))
        rows = read_rows(lines, self.header, Quoting(quoting, _IF_TEXT, _IF_UNCLEAR), skip, above=above)
        return (cells for _, cells in rows)

    def _chunk(self, rows: list[Any], span: Span | None) -> Chunk:
        bad = {at: row for at, row in enumerate(rows) if type(row) is str}
        if self.header is None:
            columns = _json_columns([{} if type(row) is str else row for row in rows])
        else:
            empty = [""] * len(self.header.cells)
            columns = _cell_columns([empty if type(row) is str else row for row in rows], self.header)
        return Chunk(len(rows), columns, bad, span)


class _Lines:
    """Gives a parser its lines, and keeps those of the current chunk as they were written."""

    def __init__(self, written: Iterable[str], *, start: int = 0, above: int = 0) -> None:
        self.above = above
        self.characters = 0
        self._written = written
        self._start = start
        self._taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        for line in self._written:
            self._taken.append(line)
            self.characters += len(line)
            yield _plain(line)

    def cut(self) -> Span:
        """Ends the current chunk."""
        content = "".join(self._taken).encode()
        span = Span(self._start, len(content), self.above, xxhash.xxh3_64_intdigest(content))
        self._start += len(content)
        self.above += len(self._taken)
        self.characters = 0
        self._taken.clear()
        return span


def too_many_errors(cause: str, max_errors: int) -> ValueError:
    """The error for a bad row that may not be skipped."""
    if max_errors:
        return ValueError(f"{cause} max_errors={max_errors} is used up.")
    return ValueError(cause)


def _is_full(characters: int, columns: int) -> bool:
    return characters >= CHUNK_CHARACTERS * min(_MOST_GROWTH, columns // _COLUMNS_PER_CHUNK)


def _plain(line: str) -> str:
    """A line with Unix's end, so that a cell of several lines is the same wherever its file was saved."""
    if "\r" in line:
        line = line.rstrip("\r\n") + "\n"
    return line.removeprefix(text.BYTE_ORDER_MARK)


def _object_or_cause(line: int, value: Any) -> dict[str, Any] | str:
    if type(value) is dict:
        return value
    return f"line {line} holds a {type(value).__name__}. Write a JSON object for each row."


def _json_columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(chain.from_iterable(rows))
    check_not_sparse(len(names), max(map(len, rows), default=0))
    return {name: [row.get(name) for row in rows] for name in names}


def check_not_sparse(columns: int, widest: int) -> None:
    """Refuses a table that has far more columns than its `widest` part."""
    if columns > widest + MAX_SPARSE_COLUMNS:
        raise ValueError(
            f"its objects have {columns:,} different names, which is over the limit of "
            f"{MAX_SPARSE_COLUMNS:,} more than one has. Put the names that vary inside one field."
        )


def _cell_columns(rows: list[list[str]], header: Header) -> dict[str, pa.Array]:
    """A column without a name is called by its number, and is left out as long as it is empty."""
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(header.cells, 1)]
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise ValueError(f"{times} columns are named {name!r}. Rename all but one.")
    by_column = zip(*rows, strict=False) if rows else [()] * len(names)
    columns = {}
    for name, written, cells in zip(names, header.cells, by_column, strict=False):
        if written.strip() or any(map(str.strip, cells)):
            column = pa.array(cells, pa.large_string())
            columns[name] = pc.if_else(pc.equal(column, ""), None, column)
    return columns
