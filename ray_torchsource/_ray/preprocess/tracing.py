"""Takes row numbers around a stage, whose functions must not get the hidden column.

A function may drop, add or reorder rows, and then a row's place says nothing of where it came from. So
an output gets its input's numbers only if it shows that the rows stayed in place: there are as many, and
a column that differs from row to row came through unchanged.
"""

import numpy as np
import pyarrow as pa

from ray_torchsource._ray.row_numbers import Numbers, with_numbers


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
        if self._keeps_rows or _stayed_in_place(self._block.slice(start, output.num_rows), output):
            return with_numbers(output, self._numbers[start : self._done])
        return with_numbers(output, None)


def _stayed_in_place(before: pa.Table, after: pa.Table) -> bool:
    if before.num_rows == 1:
        return True
    shared = set(before.column_names) & set(after.column_names)
    # Rows with equal labels can swap unnoticed by the labels, but not by another column.
    if any(_is_reordered(before[name], after[name]) for name in shared):
        return False
    for column in sorted(before.columns, key=lambda column: column.nbytes):
        if _varies(column) and any(_are_equal(column, other) for other in after.columns):
            return True
    return False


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


def _is_numeric(column: pa.ChunkedArray) -> bool:
    kind = column.type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
