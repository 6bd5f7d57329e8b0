"""Finding the header of a CSV or TSV file, and its separator, below any title."""

import csv
import re
from typing import NamedTuple

from ray_torchsource._datasets.tables import text

SEPARATORS = ",;\t|"
HEADER_LINES = 20
_BLANK = f'{SEPARATORS} "\n'
_NAMES_SEPARATOR = re.compile(r'"?sep=(.)', re.IGNORECASE)
_COMMENT = re.compile(r"#(?![,;\t|])")
_PROSE = re.compile("[,;|] ")  # In prose, a space follows a comma.
_NUMBER = re.compile(r"\s*[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?\s*")


class Header(NamedTuple):
    """The row that names the columns.

    Args:
        line: The number of its last line, from 1.
        separator: What stands between cells.
        cells: The names, as they are written.
        written: Its text.
    """

    line: int
    separator: str
    cells: list[str]
    written: str

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator. If not, a space that opens a cell is part of its text."""
        return f"{self.separator} " in self.written

    @property
    def may_be_unquoted(self) -> bool:
        """Commas and semicolons always come with quoting. Tabs and bars come with it or without."""
        return self.separator in "\t|" and '"' not in self.written


def separators_for(*, tabs: bool) -> str:
    """The likeliest first. `tabs` is whether the file's name says so."""
    return "\t,;|" if tabs else SEPARATORS


def cells_of(line: str, separator: str) -> list[str]:
    """The cells of one line."""
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_CHARACTERS + 1))
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def find_header(head: list[str], *, tabs: bool) -> tuple[Header | None, list[str]]:
    """The header among a file's first lines, and the titles above it. None if all of them are empty."""
    separators = separators_for(tabs=tabs)
    filled = [at for at, line in enumerate(head) if line.strip(_BLANK)]
    if filled and (named := _NAMES_SEPARATOR.match(head[filled[0]])):  # Excel's own first line.
        separators = named[1]
        del filled[0]
    if not filled:
        return None, []
    for count, at in enumerate(filled[1:], 1):
        header = _header_at(head, at, separators)
        if _can_follow_titles(head, header) and all(_is_title(head, t, at, header) for t in filled[:count]):
            return _checked(header), [head[title].strip() for title in filled[:count]]
    header = _header_at(head, filled[0], separators)
    _check_is_no_title(head, header, filled)
    return _checked(header), []


def _header_at(head: list[str], at: int, separators: str) -> Header:
    """The header that starts at a line, with the separator that cuts most rows below it alike."""
    headers = []
    for separator in separators:
        rows = csv.reader(head[at:], delimiter=separator, skipinitialspace=True)
        cells = next(rows)
        end = at + rows.line_num
        # Spaces in a quoted name say nothing about those after the separators.
        written = re.sub('"[^"]*"', '""', "".join(head[at:end]))
        headers.append(Header(end, separator, cells, written))
    split = [header for header in headers if len(header.cells) > 1]
    if separators[0] == "\t":
        split = [header for header in split if header.separator == "\t" or not header.is_spaced]
    if not split:
        return headers[0]
    return max(split, key=lambda header: (_share_that_fits(head, header), not header.is_spaced))


def _share_that_fits(head: list[str], header: Header) -> float:
    """How many of the rows below have a cell for each name, from 0 to 1."""
    rows = csv.reader(head[header.line :], delimiter=header.separator, skipinitialspace=True)
    widths = [len(row) for row in rows if "".join(row).strip()]
    if not widths:
        return 1
    return widths.count(len(header.cells)) / len(widths)


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _can_follow_titles(head: list[str], header: Header) -> bool:
    return _filled(header.cells) > 1 and not header.is_spaced and _share_that_fits(head, header) >= 0.5


def _is_title(head: list[str], at: int, header_at: int, header: Header) -> bool:
    """Whether a line above `header` is a title or a comment, and cannot be the header itself."""
    line = head[at]
    cells = cells_of(_PROSE.sub(" ", line), header.separator)
    names = cells_of(line, header.separator)
    if _filled(names) >= _filled(header.cells):
        return False
    if len(names) >= len(header.cells) and any(map(_NUMBER.fullmatch, header.cells)):
        return _filled(cells) == 1 and len(cells) > 2 and " " in cells[0].strip()
    if _COMMENT.match(line):
        return True
    if not cells[0].strip():  # As pandas writes the name of its index.
        return False
    if any(not other.strip(_BLANK) for other in head[at:header_at]):
        return True
    return _filled(cells) == 1 and " " in cells[0].strip()


def _check_is_no_title(head: list[str], header: Header, filled: list[int]) -> None:
    """Refuses a first line that may as well be a title."""
    if len(filled) < 3 or not header.cells[0].strip():
        return
    first, second, third = filled[:3]
    is_set_apart = second > header.line and third == second + 1
    if _filled(header.cells) > 1:
        is_unclear = is_set_apart and header.is_spaced and f"{header.separator} " not in head[second]
    elif len(header.cells) > 1:
        is_unclear = _filled(cells_of(head[second], header.separator)) > 1
    else:
        is_unclear = is_set_apart and " " in header.cells[0].strip()
    if is_unclear:
        raise ValueError(
            f"line {first + 1} ({head[first].strip()[:60]!r}) may be a title or the header. Remove it if it "
            "is a title. If not, name every column in it, and put the first row right below it."
        )


def _checked(header: Header) -> Header:
    names = [cell.strip() for cell in header.cells if cell.strip()]
    is_counted = names == [str(number) for number in range(len(names))]  # As pandas names an array's columns.
    if all(map(_NUMBER.fullmatch, names)) and not is_counted:
        raise ValueError(
            f"line {header.line} holds only numbers, so it seems to be a row and no header. "
            "Put a line with the columns' names above it."
        )
    return header
