"""One column of a table, read without the others: for a job's keys and stamps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from ray_torchsource._datasets.keyed import Indices
from ray_torchsource._datasets.parquet.dataset import ParquetDataset
from ray_torchsource._datasets.parquet.numbered import NumberedRows
from ray_torchsource._datasets.tables.dataset import Table, gathered, starts_of, taken


class ListedColumn(NamedTuple):
    """A column's values by index, which are those that the samples hold.

    Args:
        values: From indices to their values.
        has_nulls: Tells whether any row lacks a value. That may take a read of the column.
    """

    values: Callable[[Indices], list[Any] | pa.ChunkedArray]
    has_nulls: Callable[[], bool]


def listed_column(dataset: Any, name: str) -> ListedColumn | None:
    """None unless the dataset is one of our tables, has the column, and has no transform to change it."""
    if isinstance(dataset, Table) and name in dataset.blocks.names:
        return ListedColumn(partial(dataset.values, name), partial(dataset.blocks.has_nulls, name))
    if isinstance(dataset, NumberedRows):
        parquet = dataset.users
        if parquet.transform is None and name in parquet._store.columns:
            column = _ParquetColumn(parquet, name)
            return ListedColumn(column.values, column.has_nulls)
    return None


class _ParquetColumn:
    def __init__(self, dataset: ParquetDataset, name: str) -> None:
        self._name = name
        self._decoder = dataset._decoder
        self._starts = starts_of(dataset._store.rows)
        self._read = dataset._store.reader([name])
        self._last: tuple[int, pa.Array] | None = None

    def values(self, indices: Indices) -> list[Any]:
        return gathered(self._starts, indices, self._values_of)

    def has_nulls(self) -> bool:
        return any(self._group(number).null_count for number in range(len(self._starts) - 1))

    def _values_of(self, group: int, rows: Indices) -> list[Any]:
        return self._decoder.decode_column(self._name, pa.chunked_array([taken(self._group(group), rows)]))

    def _group(self, number: int) -> pa.Array:
        if self._last is None or self._last[0] != number:
            _, table = self._read(number)
            self._last = number, table[self._name].combine_chunks()
        return self._last[1]
