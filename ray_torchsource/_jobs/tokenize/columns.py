"""Finding the column that holds the text."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

Values = Iterator[tuple[int, Any]]
"""A column's values, each with its place: a line, a row or an item."""


Skip = Callable[[str], None]
"""Is told why a line is bad, and raises a ValueError unless that line may be left out."""


def refuse(cause: str) -> None:
    raise ValueError(cause)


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
