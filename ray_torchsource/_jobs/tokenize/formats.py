"""The documents of one file, by the ending of its name."""

import codecs
import csv
import io
import lzma
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from ray_torchsource._datasets.parquet.footer import extension_of, open_arrow, open_parquet
from ray_torchsource._jobs.tokenize import json_text
from ray_torchsource._jobs.tokenize.columns import Skip, Values, need_column, refuse
from ray_torchsource._jobs.tokenize.delimited import read_delimited

# The tokenizer needs over 100 bytes of memory for each character of a document.
MAX_CHARACTERS = 2**24
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
_START = 4096
# An error handler that leaves a mark, which no text holds, in the place of undecodable bytes.
_MARK, UNDECODABLE = "ray_torchsource.mark", "\udc00\uffff"
codecs.register_error(_MARK, lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]
_NAME_IT = "Name its encoding with --encoding, such as cp1252, utf-16, utf-16-le or utf-8."

Watch = Callable[[Callable[[], float]], None]
"""Is given a function that tells what fraction of the input has been read."""


@dataclass(frozen=True)
class Reading:
    """How the command was told to read its files."""

    column: str = "text"
    whole_text: bool = False
    encoding: str | None = None
    quoting: str = "auto"
    skip: Skip = refuse
    skips_undecodable: bool = False

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is unknown. Try utf-16 or cp1252.") from None


def ending_of(path: Path) -> str:
    """As written, with that of the compression."""
    return Path(path.stem).suffix + path.suffix if path.suffix.lower() in _CODECS else path.suffix


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return _FORMATS.get(Path(name.stem).suffix if name.suffix in _CODECS else name.suffix)


def read_file(path: Path, kind: str | None, how: Reading, watch: Watch) -> Values:
    if kind in ("parquet", "arrow"):
        yield from _columnar(path, kind, how.column, watch)
        return
    with path.open("rb") as raw:
        size = max(1, path.stat().st_size)
        watch(lambda: 1 if raw.closed else raw.tell() / size)
        # Universal newlines hold inside quoted cells too, so a file saved with CRLF gives the same tokens.
        text = io.TextIOWrapper(
            _decompressed(raw, _CODECS.get(path.suffix.lower())),
            how.encoding or "utf-8",
            _MARK if how.skips_undecodable else "strict",
        )
        try:
            yield from _parse(text, kind, how)
        except UnicodeError as error:
            bad = (
                isinstance(error, UnicodeDecodeError)
                and error.object[max(0, error.start - 20) : error.end + 20]
            )
            cause = f"near {bad!r}" if bad else error
            raise ValueError(f"it is not {how.encoding or 'UTF-8'} text ({cause}). {_NAME_IT}") from error
        except (OSError, EOFError, lzma.LZMAError) as error:
            raise ValueError(
                f"it is truncated, or not what its name says ({error}). Copy it again."
            ) from error


def _decompressed(raw: IO[bytes], codec: str | None) -> Any:
    if codec == "xz":
        return lzma.LZMAFile(raw)
    return raw if codec is None else pa.CompressedInputStream(raw, codec)


def _parse(text: IO[str], kind: str | None, how: Reading) -> Values:
    start = text.read(_START)
    # UTF-16 with no mark would pass for UTF-8.
    if how.encoding is None and "\0" in start[: start.find("\n") + 2 if "\n" in start else None]:
        raise ValueError(f"it is not UTF-8 text, since it holds NUL bytes. {_NAME_IT}")
    if kind == "json" and json_text.spans_lines(start):
        return json_text.read_values(start, text.read, how.column, MAX_CHARACTERS)
    lines = _lines(start, text)
    if kind == "json":
        return json_text.read_lines(lines, how.column, how.skip)
    if kind == "text":
        return _whole(lines) if how.whole_text else enumerate((x.removesuffix("\n") for x in lines), 1)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 1))
    return read_delimited(lines, how.column, tabs=kind == "tsv", quoting=how.quoting, skip=how.skip)


def _lines(start: str, text: IO[str]) -> Iterator[str]:
    readline = partial(text.readline, MAX_CHARACTERS + 1)
    for number, line in enumerate(chain(io.StringIO(start + readline()), iter(readline, "")), 1):
        if len(line) > MAX_CHARACTERS:
            raise ValueError(f"line {number} is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
        # Files that were joined end to end keep their byte-order marks.
        yield line.removeprefix("\ufeff")


def _whole(lines: Iterable[str]) -> Values:
    text = io.StringIO()
    for line in lines:
        if text.write(line) and text.tell() > MAX_CHARACTERS:
            break  # The caller refuses a document this long, so the rest need not be read.
    yield 1, text.getvalue()


def _columnar(path: Path, kind: str, column: str, watch: Watch) -> Values:
    done = 0
    try:
        with pa.OSFile(str(path)) as file:
            if kind == "parquet":
                opened = open_parquet(file, buffer_size=2**20, pre_buffer=False)
                name, rows = _text_column(opened.schema_arrow, column), opened.metadata.num_rows
                batches = opened.iter_batches(batch_size=1024, columns=[name], use_threads=False)
                watch(lambda: done / max(1, rows))
            else:
                batches = open_arrow(path)
                name = _text_column(batches.schema, column)
            for batch in batches:
                yield from enumerate(batch[name].to_pylist(), done + 1)
                done += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is truncated, or is not {kind.title()} ({error}). Copy it again.") from error


def _text_column(schema: pa.Schema, column: str) -> str:
    name = need_column(schema.names, column)
    try:
        extension_of(schema.field(name))
    except ValueError as error:
        raise ValueError(f"column {name!r} {error}. Name a column of strings with --column.") from None
    return name
