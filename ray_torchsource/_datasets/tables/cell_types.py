"""The type of a column of CSV cells: a number only if every cell is one that loses nothing."""

import enum
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

_INTEGER = r"^(0|-?[1-9][0-9]*)$"
# An exponent follows one digit, as programs write it. "2310009E13" is somebody's id.
_FRACTION = r"^-?(0|(0|[1-9][0-9]*)?\.[0-9]+|[0-9](\.[0-9]+)?[eE][-+]?[0-9]{1,3})$"
_THOUSANDS = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"
# As a spreadsheet shows them: "$1,234.50", "(7)", "12 %".
_FORMATTED = r"^[ (\p{Sc}\p{Pd}\p{Sm}]*\pN+([.,'\pZ]\pN{3})*([.,]\pN+)?[\pZ)%\p{Sc}-]*$"
_EXACT_DIGITS = 15  # A float64 holds any number of so many.
_EXACT_INTEGERS = 2**53


class Cells(enum.Flag):
    """What a column's cells hold. Those of several chunks or files are joined with `|`."""

    NOTHING = 0
    INTEGER = enum.auto()
    WIDE_INTEGER = enum.auto()  # It fits an int64, and no float64.
    POINT = enum.auto()  # 1.5
    # Spreadsheets put semicolons between cells where the comma is the decimal mark. These are of such files.
    COMMA = enum.auto()  # 1,5
    UNCLEAR_POINT = enum.auto()  # 1.234, whose mark may group thousands.
    UNCLEAR_COMMA = enum.auto()  # 1,234
    TEXT = enum.auto()

    @property
    def arrow_type(self) -> pa.DataType:
        """The type that holds them all."""
        if not self:
            return pa.null()
        if self in Cells.INTEGER | Cells.WIDE_INTEGER:
            return pa.int64()
        for mark, unclear in (Cells.POINT, Cells.UNCLEAR_POINT), (Cells.COMMA, Cells.UNCLEAR_COMMA):
            if mark in self and self in Cells.INTEGER | mark | unclear:
                return pa.float64()
        return pa.large_string()

    @property
    def is_unclear(self) -> bool:
        """Whether they are numbers that stay text only since nothing shows what their marks mean."""
        unclear = Cells.UNCLEAR_POINT | Cells.UNCLEAR_COMMA
        return bool(self & unclear) and self in unclear | Cells.INTEGER


def cells_in(column: pa.Array, *, semicolons: bool) -> Cells:
    """What a column of text holds. `semicolons` is whether those are its file's separator."""
    cells = column.drop_null()
    # Most columns of text show it at once.
    if len(cells) > 1 and Cells.TEXT in cells_in(cells[:1], semicolons=semicolons):
        return Cells.TEXT
    cells = pc.ascii_trim(cells, " ")
    is_integer = pc.match_substring_regex(cells, _INTEGER)
    found = _integers(cells.filter(is_integer))
    others = cells.filter(pc.invert(is_integer))
    if not semicolons:
        return found | _fractions(others, Cells.POINT, Cells.POINT)
    has_comma = pc.match_substring(others, ",")
    found |= _fractions(others.filter(pc.invert(has_comma)), Cells.POINT, Cells.UNCLEAR_POINT)
    return found | _fractions(_with_points(others.filter(has_comma)), Cells.COMMA, Cells.UNCLEAR_COMMA)


def odd_cell(column: pa.Array) -> str | None:
    """If most cells look like numbers, one that is not a plain one. Digits alone, as in 007, are an id."""
    cells = pc.ascii_trim(column.drop_null(), " ")
    if 2 * len(cells.filter(pc.match_substring_regex(cells, _FORMATTED))) <= len(cells):
        return None
    odd = cells.filter(pc.invert(pc.match_substring_regex(cells, f"^-?[0-9]*$|{_FRACTION}")))
    return odd[0].as_py() if len(odd) else None


def typed_cells(column: pa.Array, cells: Cells) -> pa.Array:
    """A column of text in the type that its table's `cells` have."""
    kind = cells.arrow_type
    if kind == pa.null():
        return pa.nulls(len(column))
    if kind == pa.large_string():
        return column
    if Cells.COMMA in cells:
        column = _with_points(column)
    return pc.ascii_trim(column, " ").cast(kind)


def _with_points(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(cells, ",", ".")


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern)).as_py()


def _integers(cells: pa.Array) -> Cells:
    if not len(cells):
        return Cells.NOTHING
    try:
        extremes = pc.min_max(cells.cast(pa.int64())).as_py()
    except pa.ArrowInvalid:
        return Cells.TEXT
    if max(-extremes["min"], extremes["max"]) > _EXACT_INTEGERS:
        return Cells.WIDE_INTEGER
    return Cells.INTEGER


def _fractions(cells: pa.Array, clear: Cells, unclear: Cells) -> Cells:
    if not len(cells):
        return Cells.NOTHING
    if not _all_match(cells, _FRACTION):
        return Cells.TEXT
    is_long = pc.greater(pc.binary_length(cells), _EXACT_DIGITS)
    doubtful = cells.filter(pc.or_(is_long, pc.match_substring_regex(cells, "[eE]")))
    # Most were written as the shortest text of a float, which Arrow writes too.
    rewritten = doubtful.cast(pa.float64()).cast(doubtful.type)
    if not all(map(_fits_a_float, doubtful.filter(pc.not_equal(doubtful, rewritten)).to_pylist())):
        return Cells.TEXT
    if unclear != clear and _all_match(cells, _THOUSANDS):
        return unclear
    return clear


def _fits_a_float(cell: str) -> bool:
    """Whether the nearest float gives the same number back, at its shortest or with as many digits."""
    written = Decimal(cell)
    number = float(cell)
    if Decimal(repr(number)) == written:
        return True
    digits = len(written.as_tuple().digits)
    return Decimal(f"{number:.{digits - 1}e}") == written
