"""Finding the header of a CSV or TSV file, and its separator, below any title."""

import csv
import re
from typing import NamedTuple

from ray_torchsource._datasets.tables import text

SEPARATORS = ",;\t|"
HEADER_LINES = 20
_HEAD_CHARACTERS = 2**18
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


def allow_long_cells() -> None:
    """Raises the csv module's limit, which holds for the whole process, to ours."""
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_CHARACTERS + 1))


def cells_of(line: str, separator: str) -> list[str]:
    """The cells of one line."""
    allow_long_cells()
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def find_header(head: list[str], *, tabs: bool) -> tuple[Header | None, list[str]]:
    """The header among a file's first lines, and the titles above it. None if all of them are empty."""
    allow_long_cells()
    head = _shortened(head)
    separators = separators_for(tabs=tabs)
    filled = [at for at, line in enumerate(head) if line.strip(_BLANK)]
    if filled and (named := _NAMES_SEPARATOR.match(head[filled[0]])):  # Excel's own first line.
        separators = named[1]
        del filled[0]
    if not filled:
        return None, []
    candidates = [_Candidate(head, at, separators) for at in filled]
    for count, candidate in enumerate(candidates[1:], 1):
        above = candidates[:count]
        if candidate.can_follow_titles and all(title.is_title_above(candidate) for title in above):
            return candidate.checked(), [title.text for title in above]
    first, *below = candidates
    if len(below) > 1 and first.may_be_a_title(*below[:2]):
        raise ValueError(
            f"line {first.at + 1} ({first.text[:60]!r}) may be a title or the header. Remove it if it is a "
            "title. If not, name every column in it, put the first row right below it, and quote its text."
        )
    return first.checked(), []


def _shortened(head: list[str]) -> list[str]:
    """Each line is parsed many times here, so those after a very long one are left out."""
    kept = []
    characters = 0
    for line in head:
        kept.append(line)
        characters += len(line)
        if characters > _HEAD_CHARACTERS:
            break
    return kept


class _Candidate:
    """One line, read as if it were the header: with the separator that cuts most rows below it alike."""

    def __init__(self, head: list[str], at: int, separators: str) -> None:
        self.at = at
        self.text = head[at].strip()
        self._head = head
        headers = [_header_at(head, at, separator) for separator in separators]
        split = [header for header in headers if len(header.cells) > 1]
        if separators[0] == "\t":
            split = [header for header in split if header.separator == "\t" or not header.is_spaced]
        self.header = max(split or headers[:1], key=lambda h: (_share_that_fits(head, h), not h.is_spaced))
        self._names = _filled(self.header.cells)
        self._heads_a_table = len(self._names) > 1 and _share_that_fits(head, self.header) >= 0.5
        self._has_numbers = any(map(_NUMBER.fullmatch, self._names))

    @property
    def can_follow_titles(self) -> bool:
        return self._heads_a_table and not self.header.is_spaced

    def is_title_above(self, other: "_Candidate") -> bool:
        """Whether this line is a title or a comment if `other` is the header, and cannot be one itself."""
        separator = other.header.separator
        if self._heads_a_table and self.header.separator != separator:
            return False
        cells = cells_of(self._head[self.at], separator)
        if len(_filled(cells)) >= len(other._names):
            return False
        if _COMMENT.match(self.text) and len(self.header.cells) != len(other.header.cells):
            return True
        if not cells[0].strip():  # As pandas writes the name of its index.
            return False
        phrases = _filled(cells_of(_PROSE.sub(" ", self.text), separator))
        is_one_phrase = len(phrases) == 1 and " " in phrases[0]
        if len(cells) >= len(other.header.cells) and other._has_numbers:
            return is_one_phrase and len(cells) > 2
        is_set_apart = any(not line.strip(_BLANK) for line in self._head[self.at : other.at])
        return is_one_phrase or is_set_apart

    def may_be_a_title(self, second: "_Candidate", third: "_Candidate") -> bool:
        """For a first line that nothing shows to be a title: whether anything suggests it."""
        cells = self.header.cells
        if not cells[0].strip():
            return False
        is_set_apart = second.at > self.header.line and third.at == second.at + 1
        if len(cells) == 1:
            return second.can_follow_titles or (is_set_apart and " " in self.text)
        if len(self._names) < len(second._names) == len(cells):  # As merged cells above the names are saved.
            return len(self._names) == 1 or (third._has_numbers and not second._has_numbers)
        return is_set_apart and self.header.is_spaced and not second.header.is_spaced

    def checked(self) -> Header:
        """The header, unless it is a row of numbers."""
        is_counted = self._names == [str(n) for n in range(len(self._names))]  # As pandas names an array's.
        if all(map(_NUMBER.fullmatch, self._names)) and not is_counted:
            raise ValueError(
                f"line {self.header.line} holds only numbers, so it seems to be a row and no header. "
                "Put a line with the columns' names above it."
            )
        return self.header


def _header_at(head: list[str], at: int, separator: str) -> Header:
    rows = csv.reader(head[at:], delimiter=separator, skipinitialspace=True)
    cells = next(rows)
    end = at + rows.line_num
    # Spaces in a quoted name say nothing about those after the separators.
    written = re.sub('"[^"]*"', '""', "".join(head[at:end]))
    return Header(end, separator, cells, written)


def _share_that_fits(head: list[str], header: Header) -> float:
    """How many of the rows below have a cell for each name, from 0 to 1."""
    rows = csv.reader(head[header.line :], delimiter=header.separator, skipinitialspace=True)
    widths = [len(row) for row in rows if "".join(row).strip()]
    return widths.count(len(header.cells)) / max(1, len(widths))


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]
