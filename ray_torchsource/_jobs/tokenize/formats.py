"""The documents of one file, by the ending of its name."""

import codecs
import io
import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import PurePath
from typing import IO, Any

import pyarrow as pa

from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.parquet.footer import extension_of, open_arrow, open_parquet
from ray_torchsource._datasets.tables import json_text, text
from ray_torchsource._datasets.tables.delimited import Quoting, read_rows
from ray_torchsource._datasets.tables.formats import codec_of, decompressed
from ray_torchsource._datasets.tables.header import HEADER_LINES, separators_for
from ray_torchsource._jobs.tokenize.columns import Values, header_with_column, need_column
from ray_torchsource._jobs.tokenize.opening import StoreError

# An error handler that leaves a mark, which no text holds, in the place of undecodable bytes.
_MARK, UNDECODABLE = "ray_torchsource.mark", "\udc00\uffff"
codecs.register_error(_MARK, lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]
_NAME_IT = "Name its encoding with --encoding, such as cp1252, utf-16, utf-16-le or utf-8."
_IF_TEXT = "If quotes are part of the text, pass --quoting none."
_IF_UNCLEAR = "Pass --quoting none if quotes are part of the text, or --quoting csv if they wrap cells."

Watch = Callable[[Callable[[], float]], None]
"""Is given a function that tells what fraction of the input has been read."""


@dataclass(frozen=True)
class Reading:
    """How the command was told to read its files."""

    column: str = "text"
    whole_text: bool = False
    encoding: str | None = None
    quoting: str = "auto"
    skip: text.Skip = text.refuse
    skips_undecodable: bool = False

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is unknown. Try utf-16 or cp1252.") from None


def read_file(
    listed: File, opened: Callable[[], IO[bytes]], kind: str | None, how: Reading, watch: Watch
) -> Values:
    if kind in ("parquet", "arrow"):
        yield from _columnar(listed, opened, kind, how.column, watch)
        return
    with opened() as raw:
        size = max(1, listed.size)
        watch(lambda: 1 if raw.closed else raw.tell() / size)
        # Universal newlines hold inside quoted cells too, so a file saved with CRLF gives the same tokens.
        file = io.TextIOWrapper(
            decompressed(raw, codec_of(PurePath(listed.path))),
            how.encoding or "utf-8",
            _MARK if how.skips_undecodable else "strict",
        )
        with text.explaining_bad_bytes(how.encoding, _NAME_IT):
            yield from _parse(file, kind, how)


def _parse(file: IO[str], kind: str | None, how: Reading) -> Values:
    start = text.read_start(file, how.encoding, _NAME_IT)
    if kind == "json" and json_text.spans_lines(start):
        return _json_values(start, file, how.column)
    lines = map(str.removeprefix, text.read_lines(start, file), repeat(text.BYTE_ORDER_MARK))
    if kind == "json":
        return _json_lines(lines, how.column, how.skip)
    if kind == "text":
        return _whole(lines) if how.whole_text else enumerate((x.removesuffix("\n") for x in lines), 1)
    return _delimited(lines, how, tabs=kind == "tsv")


def _json_values(start: str, file: IO[str], column: str) -> Values:
    for line, value, is_item in json_text.read_values(start, file.read, text.MAX_CHARACTERS):
        if is_item and (value is None or isinstance(value, str)):
            yield line, value
        else:
            yield line, _field(value, column, line)


def _json_lines(lines: Iterable[str], column: str, skip: text.Skip) -> Values:
    for line, row in json_text.read_lines(lines, skip):
        try:
            value = row[column] if type(row) is dict and column in row else _field(row, column, line)
        except ValueError as error:
            skip(str(error))
        else:
            yield line, value


def _field(row: Any, column: str, line: int) -> Any:
    if not isinstance(row, dict):
        raise ValueError(f"line {line} holds a {type(row).__name__}. Write a JSON object for each document.")
    return row[column if column in row else need_column(list(row), column, f"line {line}")]


def _delimited(lines: Iterator[str], how: Reading, *, tabs: bool) -> Values:
    head = list(islice(lines, HEADER_LINES))
    if not "".join(head).strip():
        return
    header, wanted = header_with_column(head, how.column, separators_for(tabs=tabs))
    below = chain(head[header.line :], lines)
    quoting = Quoting(how.quoting, _IF_TEXT, _IF_UNCLEAR)
    for line, row in read_rows(below, header, quoting, how.skip, above=header.line, wanted=wanted):
        yield line, row[wanted]


def _whole(lines: Iterable[str]) -> Values:
    document = io.StringIO()
    for line in lines:
        if document.write(line) and document.tell() > text.MAX_CHARACTERS:
            break  # The caller refuses a document this long, so the rest need not be read.
    yield 1, document.getvalue()


def _columnar(listed: File, opened: Callable[[], IO[bytes]], kind: str, column: str, watch: Watch) -> Values:
    done = 0
    try:
        with opened() as raw:
            if kind == "parquet":
                parquet = open_parquet(pa.PythonFile(raw, mode="r"), buffer_size=2**20, pre_buffer=False)
                name = _text_column(parquet.schema_arrow, column)
                rows = parquet.metadata.num_rows
                batches = parquet.iter_batches(batch_size=1024, columns=[name], use_threads=False)
                watch(lambda: done / max(1, rows))
            else:
                batches = open_arrow(_private_copy(listed, raw))
                name = _text_column(batches.schema, column)
            for batch in batches:
                yield from enumerate(batch[name].to_pylist(), done + 1)
                done += len(batch)
    except StoreError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is truncated, or is not {kind.title()} ({error}). Copy it again.") from error


def _private_copy(listed: File, raw: IO[bytes]) -> mmap.mmap | bytearray:
    if listed.is_local:
        return mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_COPY)
    return bytearray(raw.read())


def _text_column(schema: pa.Schema, column: str) -> str:
    name = need_column(schema.names, column)
    try:
        extension_of(schema.field(name))
    except ValueError as error:
        raise ValueError(f"column {name!r} {error}. Name a column of strings with --column.") from None
    return name
