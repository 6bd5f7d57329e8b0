"""Takes row numbers around a stage, whose functions must not get the hidden column.

A function may drop, add or reorder rows, and then a row's place says nothing of where it came from. So
an output gets its input's numbers only where that is proved: there are as many rows, and the columns that
came through unchanged tell each row of the input from every other.
"""

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.types import is_number
from ray_torchsource._ray.blocks.exporting import to_numpy
from ray_torchsource._ray.row_numbers import Numbers, with_numbers
from ray_torchsource._store.digests import digests_of_samples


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
        if self._keeps_rows or stayed_in_place(self._block, output, start):
            return with_numbers(output, self._numbers[start : self._done])
        return with_numbers(output, None)


def stayed_in_place(block: pa.Table, output: pa.Table, start: int = 0) -> bool:
    """Whether it is proved that `output` has the block's rows from `start` on, in their order."""
    if block.num_rows == 1:
        return True
    before = block.slice(start, output.num_rows)
    shared = [name for name in block.column_names if name in output.column_names]
    unchanged = [block[name] for name in shared if _are_equal(before[name], output[name])]
    if len(unchanged) == block.num_columns:  # Rows that are equal in all of them can stand in for each other.
        return True
    keys = []  # Rows whose digests differ have different values.
    for column in sorted(unchanged, key=lambda column: column.nbytes):
        keys.append(digests_of_samples(list(to_numpy(column))).tolist())
        if len(set(zip(*keys, strict=True))) == block.num_rows:
            return True
    return False


def _are_equal(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    """Numbers count by their values, so that labels may change their dtype."""
    if all(is_number(column.type) and not column.null_count for column in (first, second)):
        return np.array_equal(first.to_numpy(), second.to_numpy())
    return first.type == second.type and first.equals(second)
