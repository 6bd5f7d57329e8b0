"""The rows of CSV and TSV, and telling quotes that wrap a cell from quotes that are text."""

import csv
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ray_torchsource._datasets.tables import text
from ray_torchsource._datasets.tables.header import Header, allow_long_cells


class QuotingError(ValueError):
    """The quotes may be text: nothing before them shows that the file's writer quotes cells."""


class Quoting(NamedTuple):
    """How to take quotes, and what the errors about them advise.

    Args:
        rule: "csv" if they wrap cells, "none" if they are text, or "auto". That is as "csv", but refuses a
            file with tabs or bars that has both readings.
        if_text: The advice for a file that quotes nothing.
        if_unclear: The advice for a file with two readings.
    """

    rule: str
    if_text: str
    if_unclear: str


def read_rows(
    lines: Iterator[str],
    header: Header,
    quoting: Quoting,
    skip: text.Skip,
    *,
    above: int,
    wanted: int | None = None,
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's line number and cells. Empty rows, and repeats of the header, are left out.

    Args:
        lines: Lines below the header. None is taken before its row is asked for.
        header: The file's.
        quoting: How to take quotes.
        skip: Is told of each row with too few cells or too many.
        above: How many lines of the file come before these.
        wanted: The only column that is used, if there is one.
    """
    allow_long_cells()
    undecided = quoting.rule == "auto" and header.may_be_unquoted
    seen: list[str] = []
    rows = csv.reader(
        _noting(lines, seen) if undecided else lines,
        delimiter=header.separator,
        quoting=csv.QUOTE_NONE if quoting.rule == "none" else csv.QUOTE_MINIMAL,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    names = header.cells
    width = len(names)
    number = above + 1
    try:
        for row in rows:
            if undecided and '"' in "".join(seen):
                undecided = not _shows_quoting(seen, row, header, number, wanted, quoting.if_unclear)
            seen.clear()
            if "".join(row).strip() and (row != names or width == 1):
                if len(row) == width or (len(row) > width and not "".join(row[width:]).strip()):
                    yield number, row
                else:
                    skip(
                        f"line {number} has {len(row)} cells, but the header has {width}. Give every row all "
                        f"its cells, and quote each cell that holds {header.separator!r}. {quoting.if_text}"
                    )
            number = above + rows.line_num + 1
    except csv.Error as error:
        error_type = QuotingError if undecided else ValueError
        raise error_type(
            f"the row at line {number} is not valid CSV ({error}). Close its quotes, and double those in a "
            f"cell. {quoting.if_text}"
        ) from error


def _noting(lines: Iterable[str], seen: list[str]) -> Iterator[str]:
    for line in lines:
        seen.append(line)
        yield line


def _shows_quoting(
    lines: list[str], row: list[str], header: Header, number: int, wanted: int | None, fix: str
) -> bool:
    """Whether only a writer that quotes cells gives these lines. Refuses them if they have two readings."""
    bare = [line.removesuffix("\n").split(header.separator) for line in lines if line.strip()]
    if bare == [row]:
        return False
    if any(len(cells) != len(header.cells) for cells in bare):
        return True
    if len(bare) > 1:
        last = number + len(lines) - 1
        raise QuotingError(f"lines {number} to {last} are one quoted row, or {len(bare)} rows. {fix}")
    pairs = list(zip(row, bare[0], strict=False))
    if any('"' in cell and cell != raw for cell, raw in pairs):
        return True
    if wanted is not None:
        pairs = pairs[wanted : wanted + 1]
    if len(lines) == 1 and any(cell and raw.lstrip(" ").startswith('"') for cell, raw in pairs):
        raise QuotingError(f"the text at line {number} is in quotes that it does not need. {fix}")
    return False
