"""The keys and stamps that a map-style dataset can give without fetching a sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._core.checks import is_instance
from ray_torchsource._datasets.keyed import chosen_indices, is_plain_subset, keyed_of
from ray_torchsource._datasets.parquet.numbered import NumberedRows
from ray_torchsource._datasets.tables.listed import ListedColumn, listed_column
from ray_torchsource._jobs.settings import FieldOrFunction
from ray_torchsource._store.digests import given_stamps
from ray_torchsource._store.keys import Indices, key_array
from ray_torchsource._store.stamps import StampKind, Stamps, as_stamps

BY_INDEX = "the index"
BY_POSITION = "the position"
ListKeys = Callable[[Indices], pa.Array]
ListStamps = Callable[[Indices], Stamps]


@dataclass(frozen=True)
class Listing:
    """Keys by index. A folder keeps the `kind` that it began with. Each sample's `field` has its key too."""

    kind: str
    keys: ListKeys
    field: str | None = None


def by_column(name: object) -> str:
    """The kind of keys that are a field of the samples."""
    return f"the column {name!r}"


def listed_keys(dataset: Any, key: FieldOrFunction) -> Listing | None:
    """None if only the samples hold their keys."""
    if callable(key):
        return Listing("a function", lambda at: key_array([key(dataset, index) for index in at.tolist()]))
    keyed = keyed_of(dataset)
    if keyed is not None and key in (None, keyed.field):
        return Listing(keyed.kind, lambda at: key_array(keyed.keys(at)), keyed.field)
    if key is None:
        return Listing(BY_INDEX, pa.array)
    column = _column_of(dataset, key)
    if column is None or column.has_nulls():  # A row without a key is then a bad sample, when it goes by.
        return None
    return Listing(by_column(key), lambda at: key_array(column.values(at)))


def listed_stamps(dataset: Any, stamp: FieldOrFunction) -> ListStamps | None:
    """None if only the samples show their stamps."""
    if callable(stamp):
        return lambda at: given_stamps([stamp(dataset, index) for index in at.tolist()])
    if stamp is None:
        keyed = keyed_of(dataset)
        if keyed is None or keyed.stamps(np.empty(0, np.int64)) is None:
            return None
        return lambda at: as_stamps(keyed.stamps(at), StampKind.FILE)  # type: ignore[arg-type]
    if (column := _column_of(dataset, stamp)) is None:
        return None
    return lambda at: given_stamps(_as_list(column.values(at)))


def _as_list(values: list[Any] | pa.ChunkedArray) -> list[Any]:
    return values if isinstance(values, list) else values.to_pylist()


def key_of_bad_sample(dataset: Any, column: str, index: int) -> Any:
    """Where a table's transform has failed on a row, the table still has the key. None for other data."""
    if is_plain_subset(dataset):
        return key_of_bad_sample(dataset.dataset, column, dataset.indices[index])
    if isinstance(dataset, NumberedRows):
        return dataset.stored_row(index).get(column)
    if is_instance(dataset, "datasets", "Dataset") and column in dataset.column_names:
        return dataset.select_columns([column]).with_format(None)[int(index)][column]
    return None


def _column_of(dataset: Any, name: str) -> ListedColumn | None:
    """The column of one of our tables or of Hugging Face's, unless a transform could change it."""
    if is_plain_subset(dataset):
        if (inner := _column_of(dataset.dataset, name)) is None:
            return None
        chosen = chosen_indices(dataset)
        return ListedColumn(lambda at: inner.values(chosen[at]), inner.has_nulls)
    if (column := listed_column(dataset, name)) is not None:
        return column
    is_table = is_instance(dataset, "datasets", "Dataset") and name in dataset.column_names
    if not is_table or dataset.format["type"] == "custom":
        return None
    table = dataset.select_columns([name]).with_format("arrow")
    return ListedColumn(lambda at: table[at][name], lambda: table.data[name].null_count > 0)
