"""Row numbers, by which a training run knows which rows its loop has seen.

Under `TorchTrainer`, a map-style read adds a hidden column to its blocks. The row at `position` of an
epoch's order gets the number `epoch * length + position`. The column goes around the preprocessor, and is
taken off in the training worker, so no code of the user's ever gets it.

Rows are mostly seen in order, so a set of numbers is kept as a few ranges, such as `[[0, 60], [100, 160]]`.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

COLUMN = "__torchsource_row__"
FIELD = pa.field(COLUMN, pa.int64())
UNKNOWN = -1  # The number of a row that cannot be traced back to one sample.
# The entry of a dataset's context that asks its read for numbers. It holds the ranges to leave out.
SEEN_SETTING = "ray_torchsource_seen_rows"

Numbers = NDArray[np.int64]
Ranges = list[list[int]]


def with_numbers(table: pa.Table, numbers: Numbers | None) -> pa.Table:
    """The table with the hidden column. None says that its rows' numbers are unknown."""
    if numbers is None:
        numbers = np.full(table.num_rows, UNKNOWN)
    return table.append_column(FIELD, pa.array(numbers, FIELD.type))


def split_numbers(table: pa.Table) -> tuple[Numbers | None, pa.Table]:
    """The table's numbers, if it has the hidden column, and the table without it."""
    if COLUMN not in table.column_names:
        return None, table
    # A view would keep the whole block in the object store.
    numbers = table[COLUMN].to_numpy().copy()
    return numbers, table.drop_columns([COLUMN])


def ranges_of(numbers: Numbers) -> Ranges:
    """The fewest ranges that hold exactly these numbers."""
    if not len(numbers):
        return []
    ordered = np.unique(numbers)
    gaps = np.flatnonzero(np.diff(ordered) > 1)
    starts = ordered[np.append(0, gaps + 1)]
    stops = ordered[np.append(gaps, -1)] + 1
    return np.column_stack([starts, stops]).tolist()


def union(ranges: Iterable[list[int]]) -> Ranges:
    """The same numbers, as ranges that are sorted and do not touch."""
    joined: Ranges = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    return joined
