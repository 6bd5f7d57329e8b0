"""The documents of one file. Each reader yields (place, value), where place is a line or a row."""

import csv
import io
import json
import lzma
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

# The tokenizer needs over 100 bytes of memory for each character of a document.
MAX_CHARACTERS = 2**24
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
_SEPARATORS = ",;\t|"
_HEADER_LINES = 20

Values = Iterator[tuple[int, Any]]


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return _FORMATS.get(Path(name.stem).suffix if name.suffix in _CODECS else name.suffix)


def find_column(names: Sequence[str], wanted: str) -> int | None:
    """Finds the one column of that name, or else the one that differs only in case or outer spaces."""
    found = [i for i, name in enumerate(names) if name == wanted] or [
        i for i, name in enumerate(names) if name.strip().casefold() == wanted.strip().casefold()
    ]
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are named {wanted!r}. Rename all but one.")
    return found[0] if found else None


def need_column(names: Sequence[str], wanted: str, holder: str = "it") -> str:
    if (number := find_column(names, wanted)) is None:
        raise _no_column(holder, wanted, names)
    return names[number]


def _no_column(holder: str, wanted: str, names: Sequence[str]) -> ValueError:
    listed = ", ".join(repr(name[:40]) for name in names[:20]) or "nothing"
    return ValueError(
        f"{holder} has no column {wanted!r}, only {listed}. Name the text's column with --column."
    )


def read_file(
    path: Path, column: str, whole_text: bool, watch: Callable[[Callable[[], float]], None]
) -> Values:
    """`watch` is given a function that tells what fraction of the file has been read."""
    kind = format_of(path)
    if kind == "parquet":
        yield from _parquet(path, column, watch)
        return
    with path.open("rb") as raw:
        size = max(1, path.stat().st_size)
        watch(lambda: 1 if raw.closed else raw.tell() / size)
        lines = _lines(raw, _CODECS.get(path.suffix.lower()))
        if kind == "text":
            yield from _whole(lines) if whole_text else enumerate((x.removesuffix("\n") for x in lines), 1)
        else:
            yield from _jsonl(lines, column) if kind == "jsonl" else _csv(lines, column)


def _decompressed(raw: IO[bytes], codec: str | None) -> Any:
    if codec == "xz":
        return lzma.LZMAFile(raw)
    return raw if codec is None else pa.CompressedInputStream(raw, codec)


def _lines(raw: IO[bytes], codec: str | None) -> Iterator[str]:
    # Universal newlines hold inside quoted cells too, so a file saved with CRLF gives the same tokens.
    text = io.TextIOWrapper(_decompressed(raw, codec), encoding="utf-8-sig")
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS:
                raise ValueError(
                    f"line {number} is over the limit of {MAX_CHARACTERS:,} characters. Split it."
                )
            if number == 1 and "\0" in line[:2]:  # UTF-16 with no mark would pass for UTF-8.
                raise ValueError("it is not UTF-8 text, since it holds NUL bytes. Save it as UTF-8.")
            # Files that were joined end to end keep their byte-order marks.
            yield line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise ValueError(f"it is not UTF-8 text, near {near!r}. Save it as UTF-8.") from error
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise ValueError(f"it is truncated, or not what its name says ({error}). Copy it again.") from error


def _whole(lines: Iterable[str]) -> Values:
    text = io.StringIO()
    for line in lines:
        if text.write(line) and text.tell() > MAX_CHARACTERS:
            break  # The caller refuses a document this long, so the rest need not be read.
    yield 1, text.getvalue()


def _jsonl(lines: Iterable[str], column: str) -> Values:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(
                f"line {number} is not valid JSON ({cause}). "
                "Write JSON Lines: one whole object on each line, with no array around them."
            ) from None
        if not isinstance(row, dict):
            raise ValueError(
                f"line {number} holds a {type(row).__name__}. Write one JSON object on each line."
            )
        yield number, row[column if column in row else need_column(list(row), column, f"line {number}")]


def _csv(lines: Iterator[str], column: str) -> Values:
    head = list(islice(lines, _HEADER_LINES))
    if not "".join(head).strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 1))
    above, separator, header, wanted = _find_header(head, column)
    # A space that opens a cell is part of the text, unless the header has one after its separators too.
    spaced = f"{separator} " in head[above - 1]
    rows = csv.reader(chain(head[above:], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    number = above + 1
    try:
        for row in rows:
            if "".join(row).strip() and (row != header or len(header) == 1):
                if len(row) < len(header) or "".join(row[len(header) :]).strip():
                    raise ValueError(
                        f"line {number} has {len(row)} cells, but the header has {len(header)}. "
                        f"Give every row all its cells, and quote each cell that holds {separator!r}."
                    )
                yield number, row[wanted]
            number = above + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the row at line {number} is not valid CSV ({error}). Close its quotes; double those in a cell."
        ) from error


def _find_header(head: list[str], column: str) -> tuple[int, str, list[str], int]:
    """The header is the first line that some separator splits into cells of which one names the column."""
    widest: list[str] = []
    for number, line in enumerate(head, 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if (wanted := find_column(cells, column)) is not None:
                return number, separator, cells, wanted
            if len(widest) < 2 and len(cells) > len(widest) and (not widest or number <= 3):
                widest = cells
    raise _no_column("its header", column, widest)


def _parquet(path: Path, column: str, watch: Callable[[Callable[[], float]], None]) -> Values:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            name, rows, done = need_column(file.schema_arrow.names, column), file.metadata.num_rows, 0
            watch(lambda: done / max(1, rows))
            for batch in file.iter_batches(batch_size=1024, columns=[name], use_threads=False):
                yield from enumerate(batch[name].to_pylist(), done + 1)
                done += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is truncated, or is not Parquet ({error}). Copy it again.") from error
