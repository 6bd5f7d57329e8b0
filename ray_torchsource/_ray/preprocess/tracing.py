"""Takes row numbers around a stage, whose functions must not get the hidden column.

A function may drop, add or reorder rows, and then a row's place says nothing of where it came from. So
an output gets its input's numbers only if it shows that the rows stayed in place: there are as many, and
a column that differs from row to row came through unchanged, or only scaled and shifted.
"""

import numpy as np
import pyarrow as pa

from ray_torchsource._ray.blocks.ray_types import dense_view
from ray_torchsource._ray.row_numbers import Numbers, with_numbers

_ELEMENTS_TRIED = 16  # Of a tensor. Some never vary, such as a digit's corners.
_POINTS_OF_A_LINE = 4  # Fewer could lie on one by chance.


class RowTracer:
    """Numbers the tables that a stage makes of one block, in their order.

    Args:
        block: The stage's input, without its numbers.
        numbers: Those numbers.
        keeps_rows: Whether the stage's code is known to leave each row in its place.
    """

    def __init__(self, block: pa.Table, numbers: Numbers, *, keeps_rows: bool) -> None:
        self._block = block
        self._numbers = numbers
        self._keeps_rows = keeps_rows
        self._done = 0

    def numbered(self, output: pa.Table, *, is_last: bool) -> pa.Table:
        start = self._done
        self._done += output.num_rows
        left = self._block.num_rows - self._done
        if left < 0 or (is_last and left > 0):
            return with_numbers(output, None)
        if self._keeps_rows or stayed_in_place(self._block.slice(start, output.num_rows), output):
            return with_numbers(output, self._numbers[start : self._done])
        return with_numbers(output, None)


def stayed_in_place(before: pa.Table, after: pa.Table) -> bool:
    """Whether two tables of one length show that each row of `after` was made of that row of `before`."""
    if before.num_rows == 1:
        return True
    shared = set(before.column_names) & set(after.column_names)
    # Rows with equal labels can swap unnoticed by the labels, but not by another column.
    if any(_is_reordered(before[name], after[name]) for name in shared):
        return False
    for column in sorted(before.columns, key=lambda column: column.nbytes):
        if _varies(column) and any(_are_equal(column, other) for other in after.columns):
            return True
    return any(_is_rescaled(before[name], after[name]) for name in shared)


def _varies(column: pa.ChunkedArray) -> bool:
    return not column.slice(1).equals(column.slice(0, len(column) - 1))


def _are_equal(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    """Numbers count by their values, so that labels may change their dtype."""
    if _is_numeric(first) and _is_numeric(second):
        return np.array_equal(first.to_numpy(), second.to_numpy())
    return first.type == second.type and first.equals(second)


def _is_reordered(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    if not (_is_numeric(first) and _is_numeric(second)) or _are_equal(first, second):
        return False
    return np.array_equal(np.sort(first.to_numpy()), np.sort(second.to_numpy()))


def _is_rescaled(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    """Whether a number, or an element of a tensor, went from `x` to `a * x + b` in each row, with a > 0."""
    before = _some_elements(first)
    after = _some_elements(second)
    if before is None or after is None or before.shape != after.shape:
        return False
    return any(_lie_on_a_rising_line(x, y) for x, y in zip(before.T, after.T, strict=True))


def _some_elements(column: pa.ChunkedArray) -> np.ndarray | None:
    """The same few elements of each row. None unless the rows are numbers, or tensors of one shape."""
    pieces = []
    for chunk in filter(len, column.chunks):
        rows = dense_view(chunk)
        if rows is None or not rows.size:
            return None
        rows = rows.reshape(len(rows), -1)
        picked = np.linspace(0, rows.shape[1] - 1, _ELEMENTS_TRIED, dtype=int)
        pieces.append(rows[:, np.unique(picked)].astype(np.float64))
    return np.concatenate(pieces)


def _lie_on_a_rising_line(x: np.ndarray, y: np.ndarray) -> bool:
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        return False
    if min(len(np.unique(x)), len(np.unique(y))) < _POINTS_OF_A_LINE:
        return False
    never_falls = np.all(np.diff(y[np.argsort(x, kind="stable")]) >= 0)
    return bool(never_falls and np.corrcoef(x, y)[0, 1] > 1 - 1e-6)


def _is_numeric(column: pa.ChunkedArray) -> bool:
    if column.null_count:
        return False
    kind = column.type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
