"""A table as the batch that a user's function or model gets: exact, and safe to write to."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.tensors import as_tensor
from ray_torchsource._columns.types import PickledType, TensorType, is_list, offsets_of
from ray_torchsource._core.checks import one_of
from ray_torchsource._core.tree import map_leaves
from ray_torchsource._ray.blocks.categories import (
    can_be_categories,
    is_categorical,
    is_pandas_type,
    python_values,
    to_categorical,
    without_categories,
)
from ray_torchsource._ray.blocks.packing import unpacked
from ray_torchsource._ray.blocks.ray_types import dense_view, object_array, plain_column

FORMATS = ("numpy", "torch", "pandas", "pyarrow")


def to_batch(table: pa.Table, batch_format: str) -> Any:
    if one_of("batch_format", batch_format, FORMATS) == "pyarrow":
        return table
    if batch_format == "pandas":
        table = unpacked(table)
    convert = {"numpy": to_numpy, "torch": to_torch, "pandas": _to_series}[batch_format]
    batch = {name: convert(column) for name, column in zip(table.column_names, table.columns, strict=True)}
    return pd.DataFrame(batch, copy=False) if batch_format == "pandas" else batch


def to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """A typed array where that is exact, and else an array of objects."""
    if is_categorical(column):
        column = without_categories(column)
    if (dense := _dense(column)) is not None:
        return dense
    array = plain_column(column)
    if _is_naive_time(array.type) and not array.null_count:
        return array.to_numpy(zero_copy_only=False, writable=True)
    rows = _rows(array)
    return rows if isinstance(rows, np.ndarray) else object_array(rows)


def to_torch(column: pa.ChunkedArray) -> torch.Tensor | list[Any]:
    """A tensor where the rows make one, and else a list, in which arrays are tensors too."""
    if is_categorical(column):
        column = without_categories(column)
    if (dense := _dense(column)) is not None:
        return torch.from_numpy(dense)
    array = plain_column(column)
    rectangle = _rectangle(array)
    rows = _rows(array) if rectangle is None else rectangle
    if isinstance(rows, np.ndarray):
        return torch.from_numpy(rows)
    may_hold_arrays = array.type.num_fields or isinstance(array.type, pa.BaseExtensionType)
    return map_leaves(as_tensor, rows) if may_hold_arrays else rows


def _to_series(column: pa.ChunkedArray) -> pd.Series:
    if is_categorical(column) and can_be_categories(column.type.value_type):
        return pd.Series(to_categorical(column), copy=False)
    if pa.types.is_timestamp(column.type):
        return column.to_pandas().copy()
    values = to_numpy(column)
    if values.ndim > 1:
        values = object_array(list(values))
    return pd.Series(values, dtype=values.dtype, copy=False)


def _dense(column: pa.ChunkedArray) -> np.ndarray | None:
    views: list[Any] = [dense_view(chunk) for chunk in column.chunks or [pa.nulls(0, column.type)]]
    return None if any(view is None for view in views) else np.concatenate(views)


def _is_naive_time(type_: pa.DataType) -> bool:
    return pa.types.is_duration(type_) or (pa.types.is_timestamp(type_) and type_.tz is None)


def _has_lists(type_: pa.DataType) -> bool:
    return is_list(type_) or pa.types.is_fixed_size_list(type_)


def _rows(array: pa.Array) -> np.ndarray | list[Any]:
    if is_pandas_type(array.type):
        return python_values(array)
    if _has_lists(array.type) and (items := dense_view(array.flatten())) is not None:
        items = items.copy()
        bounds = zip(pairwise(offsets_of(array).tolist()), array.is_valid().to_pylist(), strict=True)
        return [items[start:stop] if valid else None for (start, stop), valid in bounds]
    rows = decode(array)
    # A complex column's type has no shape, be it ours or one that Ray pickled.
    if isinstance(array.type, TensorType | PickledType) and _are_alike_and_complex(rows):
        return np.stack(rows)
    return rows


def _are_alike_and_complex(rows: list[Any]) -> bool:
    if not all(isinstance(row, np.ndarray | np.generic) and row.dtype.kind == "c" for row in rows):
        return False
    return len({(row.dtype, row.shape) for row in rows}) == 1


def _rectangle(array: pa.Array) -> np.ndarray | None:
    """Lists of numbers as one array, if they have equal lengths, as padded token ids do."""
    shape = [len(array)]
    while _has_lists(array.type) and not array.null_count:
        lengths = np.unique(np.diff(offsets_of(array)))
        if len(lengths) != 1:
            return None
        shape.append(lengths[0])
        array = array.flatten()
    values = dense_view(array)
    return None if values is None else values.reshape(*shape, *values.shape[1:]).copy()
