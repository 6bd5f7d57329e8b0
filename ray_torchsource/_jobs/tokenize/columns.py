"""Finding the column that holds the text."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ray_torchsource._datasets.tables.header import SEPARATORS, Header, cells_of

Values = Iterator[tuple[int, Any]]
"""A column's values, each with its place: a line, a row or an item."""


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
        raise no_column(holder, wanted, names)
    return names[number]


def no_column(holder: str, wanted: str, names: Sequence[str]) -> ValueError:
    listed = ", ".join(repr(name[:40]) for name in names[:20]) or "nothing"
    return ValueError(
        f"{holder} has no column {wanted!r}, only {listed}. Name the text's column with --column."
    )


def header_with_column(head: list[str], column: str, separators: str) -> tuple[Header, int]:
    """The first line with a cell that names the column, if only titles are above it, and which cell."""
    widest: list[str] = []
    for number, line in enumerate(head, 1):
        for separator in separators:
            cells = cells_of(line, separator)
            if (wanted := find_column(cells, column)) is not None:
                if earlier := _earlier_header(head[:number], cells, spaced=f"{separator} " in line):
                    raise ValueError(
                        f"{no_column('its header', column, earlier)} "
                        f"If the header is line {number}, remove the lines above it."
                    )
                return Header(number, separator, cells, line), wanted
            if len(widest) < 2 and len(cells) > len(widest) and (not widest or number <= 3):
                widest = cells
    raise no_column("its header", column, widest)


def _earlier_header(lines: list[str], header: list[str], *, spaced: bool) -> list[str] | None:
    """The first line above the last that is a table's row, and not a title, a comment or Excel's `sep=`."""
    for number, line in enumerate(lines[:-1]):
        if not line.strip(f"{SEPARATORS} \n") or re.match(r'"?sep=|#(?![,;\t|])', line):
            continue
        # In prose, a space follows a comma.
        bare = line.rstrip(f"{SEPARATORS} \n")
        bare = bare if spaced else re.sub("[,;|] ", " ", bare)
        cells = max((cells_of(bare, separator) for separator in SEPARATORS), key=len)
        set_apart = any(not other.strip(f"{SEPARATORS} \n") for other in lines[number:])
        is_title = set_apart and len(cells) == 1 and " " in bare
        if not is_title and len(cells) >= (len(header) if set_apart else min(2, len(header))):
            return max((cells_of(line, separator) for separator in SEPARATORS), key=len)
    return None
