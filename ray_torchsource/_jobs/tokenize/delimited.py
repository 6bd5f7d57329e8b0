"""CSV and TSV: finding the header, and telling quotes that wrap a cell from quotes that are text."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from ray_torchsource._jobs.tokenize.columns import Skip, Values, find_column, no_column

_SEPARATORS = ",;\t|"
_HEADER_LINES = 20
_CHOOSE = "Pass --quoting none if quotes are part of the text, or --quoting csv if they wrap cells."


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]
    wanted: int


def read_delimited(lines: Iterator[str], column: str, *, tabs: bool, quoting: str, skip: Skip) -> Values:
    """`tabs` is whether the file's name says so. `quoting` is "csv", "none" or "auto"."""
    head = list(islice(lines, _HEADER_LINES))
    if not "".join(head).strip():
        return
    above, separator, header, wanted = _find_header(head, column, "\t,;|" if tabs else _SEPARATORS)
    lines = chain(head[above:], lines)
    # Commas and semicolons always come with quoting. Tabs and bars come with it or without.
    undecided = quoting == "auto" and separator in "\t|" and '"' not in head[above - 1]
    seen: list[str] = []
    rows = csv.reader(
        _noting(lines, seen) if undecided else lines,
        delimiter=separator,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        # A space that opens a cell is part of the text, unless the header has one after its separators too.
        skipinitialspace=f"{separator} " in head[above - 1],
        strict=True,
    )
    number = above + 1
    try:
        for row in rows:
            if undecided and '"' in "".join(seen):
                undecided = not _shows_quoting(seen, row, _Header(number, separator, header, wanted))
            seen.clear()
            if "".join(row).strip() and (row != header or len(header) == 1):
                if len(row) < len(header) or "".join(row[len(header) :]).strip():
                    skip(
                        f"line {number} has {len(row)} cells, but the header has {len(header)}. "
                        f"Give every row all its cells, and quote each cell that holds {separator!r}. "
                        "If the file quotes nothing, pass --quoting none."
                    )
                else:
                    yield number, row[wanted]
            number = above + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the row at line {number} is not valid CSV ({error}). Close its quotes, and double those in a "
            "cell. If quotes are part of the text, pass --quoting none."
        ) from error


def _noting(lines: Iterable[str], seen: list[str]) -> Iterator[str]:
    for line in lines:
        seen.append(line)
        yield line


def _shows_quoting(lines: list[str], row: list[str], header: _Header) -> bool:
    """Whether only a writer that quotes cells gives these lines. Refuses them if they have two readings."""
    bare = [line.removesuffix("\n").split(header.separator) for line in lines if line.strip()]
    if bare == [row]:
        return False
    if any(len(cells) != len(header.cells) for cells in bare):
        return True
    if len(bare) > 1:
        last = header.line + len(lines) - 1
        raise ValueError(f"lines {header.line} to {last} are one quoted row, or {len(bare)} rows. {_CHOOSE}")
    if any('"' in cell and cell != raw for cell, raw in zip(row, bare[0], strict=False)):
        return True
    if len(lines) == 1 and bare[0][header.wanted].lstrip(" ").startswith('"') and row[header.wanted]:
        raise ValueError(f"the text at line {header.line} is in quotes that it does not need. {_CHOOSE}")
    return False


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(head: list[str], column: str, separators: str) -> _Header:
    """The header is the first line with a cell that names the column, if only titles are above it."""
    widest: list[str] = []
    for number, line in enumerate(head, 1):
        for separator in separators:
            cells = _cells(line, separator)
            if (wanted := find_column(cells, column)) is not None:
                if earlier := _earlier_header(head[:number], cells, spaced=f"{separator} " in line):
                    raise ValueError(
                        f"{no_column('its header', column, earlier)} "
                        f"If the header is line {number}, remove the lines above it."
                    )
                return _Header(number, separator, cells, wanted)
            if len(widest) < 2 and len(cells) > len(widest) and (not widest or number <= 3):
                widest = cells
    raise no_column("its header", column, widest)


def _earlier_header(lines: list[str], header: list[str], *, spaced: bool) -> list[str] | None:
    """The first line above the last that is a table's row, and not a title, a comment or Excel's `sep=`."""
    for number, line in enumerate(lines[:-1]):
        if not line.strip(f"{_SEPARATORS} \n") or re.match(r'"?sep=|#(?![,;\t|])', line):
            continue
        # In prose, a space follows a comma.
        bare = line.rstrip(f"{_SEPARATORS} \n")
        bare = bare if spaced else re.sub("[,;|] ", " ", bare)
        cells = max((_cells(bare, separator) for separator in _SEPARATORS), key=len)
        set_apart = any(not other.strip(f"{_SEPARATORS} \n") for other in lines[number:])
        is_title = set_apart and len(cells) == 1 and " " in bare
        if not is_title and len(cells) >= (len(header) if set_apart else min(2, len(header))):
            return max((_cells(line, separator) for separator in _SEPARATORS), key=len)
    return None
