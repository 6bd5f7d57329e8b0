"""A table as a map-style dataset, whose samples are its rows' dicts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.decode import decode
from ray_torchsource._datasets.keyed import Indices
from ray_torchsource._datasets.parquet.rows import Row


class Blocks(Protocol):
    """A table's rows, in runs that are each read whole."""

    @property
    def names(self) -> Sequence[str]:
        """The table's columns."""

    @property
    def lengths(self) -> Sequence[int]:
        """How many rows each block has."""

    def read(self, number: int, names: Sequence[str]) -> Sequence[pa.Array]:
        """Some columns of one block."""

    def has_nulls(self, name: str) -> bool:
        """Whether any row lacks a value in this column."""


class Table:
    """Index n is row n. Values have the types that a `ParquetDataset` gives.

    Args:
        blocks: The rows.
        bad: The cause for each row that its file holds in a malformed line. Fetching one raises.
    """

    def __init__(self, blocks: Blocks, bad: Mapping[int, str] | None = None) -> None:
        self.blocks = blocks
        self._bad = bad or {}
        self._starts = starts_of(blocks.lengths)

    def __repr__(self) -> str:
        return f"Table({len(self):,} rows, columns={list(self.blocks.names)})"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        if self._bad and (bad := self._bad.keys() & indices):
            raise ValueError(self._bad[min(bad)])
        names = self.blocks.names

        def rows_of(block: int, rows: Indices) -> Iterator[Row]:
            columns = [_values(column, rows) for column in self.blocks.read(block, names)]
            return map(Row, map(zip, repeat(names), zip(*columns, strict=True)))

        return gathered(self._starts, np.asarray(indices, np.int64), rows_of)

    def values(self, name: str, indices: Indices) -> list[Any]:
        """One field of some samples, for which no other is decoded."""

        def values_of(block: int, rows: Indices) -> list[Any]:
            return _values(self.blocks.read(block, [name])[0], rows)

        return gathered(self._starts, indices, values_of)


def starts_of(lengths: Sequence[int] | Indices) -> Indices:
    """The first row of each block, and then the number of all rows."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def gathered(starts: Indices, indices: Indices, read: Callable[[int, Indices], Any]) -> list[Any]:
    """An item for each index. `read(block, rows)` gives those of one block, and is called once for each."""
    if not len(indices):
        return []
    if indices.min() < 0 or indices.max() >= starts[-1]:
        raise IndexError(f"The table has {starts[-1]:,} rows, and not all of {indices} are among them.")
    order = np.argsort(indices, kind="stable")
    ascending = indices[order]
    blocks = np.searchsorted(starts, ascending, side="right") - 1
    items: list[Any] = []
    while len(items) < len(indices):
        block = int(blocks[len(items)])
        stop = np.searchsorted(blocks, block, side="right")
        items += read(block, ascending[len(items) : stop] - starts[block])
    if np.array_equal(ascending, indices):
        return items
    return [items[at] for at in np.argsort(order).tolist()]


def taken(column: pa.Array, rows: Indices) -> pa.Array:
    """Some rows of a column, in ascending order. Consecutive ones are not copied."""
    if rows[-1] - rows[0] + 1 == len(rows) and np.diff(rows).all():
        return column.slice(int(rows[0]), len(rows))
    return column.take(rows)


def _values(column: pa.Array, rows: Indices) -> list[Any]:
    return decode(taken(column, rows), typed=True)
