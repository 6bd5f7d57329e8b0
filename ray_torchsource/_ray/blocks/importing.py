"""The batch that a user's function or model returns, as a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from ray.data.extensions import TensorDtype

from ray_torchsource._columns.column import encode_column
from ray_torchsource._columns.tensors import as_array, dense_to_arrow, is_numeric, value_dtype
from ray_torchsource._columns.types import PickledType, TensorType, among_nulls, is_list
from ray_torchsource._columns.unify import Mismatch, conform, unify
from ray_torchsource._core.errors import SampleError
from ray_torchsource._ray.blocks.categories import (
    can_be_categories,
    codes_of,
    from_codes,
    is_categorical,
    is_pandas_type,
    join_categoricals,
    locate,
)
from ray_torchsource._ray.blocks.packing import packed, unpacked
from ray_torchsource._ray.blocks.ray_types import has_extension, to_plain, to_ray

# Ray AIR's name for the one column of a batch that is a bare array.
ARRAY_COLUMN = "__value__"

_PANDAS_COLUMNS = pd.Series | pd.Index | pd.Categorical


def from_batch(batch: Any, like: pa.Table | None = None, *, restores_categories: bool = True) -> pa.Table:
    """Copies a mapping of columns or a DataFrame into a table.

    Python values say less than Arrow types do. So a column of objects gets back the type that it had in
    `like`, the function's input, if that holds the values exactly. Likewise an array, a tensor or a list
    gets back its column's categories, if `restores_categories`.
    """
    if isinstance(batch, pa.Table):
        return batch
    if not isinstance(batch, Mapping | pd.DataFrame):
        raise TypeError(
            f"A batch must be a dict of columns, a DataFrame or an Arrow table, but got "
            f"{type(batch).__name__}. Return, for example, {{'name': values}}."
        )
    inputs = {} if like is None else dict(zip(like.column_names, unpacked(like).columns, strict=True))
    columns = {
        str(name): _column_like(str(name), values, inputs.get(name), restores_categories)
        for name, values in batch.items()
    }
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"A batch's columns must be equally long, but have the lengths {lengths}.")
    return packed(pa.table(columns))


def _column_like(
    name: str, values: Any, before: pa.ChunkedArray | None, restores_categories: bool
) -> pa.Array | pa.ChunkedArray:
    """The values as a column, with what they lost of `before` by being handed to a function."""
    if before is None:
        return _column(name, values, pa.null())
    if not is_categorical(before):
        return _column(name, values, before.type)
    value_type = before.type.value_type
    column = _column(name, values, value_type)
    if is_categorical(column) and isinstance(values, _PANDAS_COLUMNS):
        return _with_index_type(column, before.type.index_type)
    # pandas and Arrow can say that a column is categorical, so where they do not, it is not.
    if not restores_categories or isinstance(values, _PANDAS_COLUMNS | pa.Array | pa.ChunkedArray):
        return column
    if column.type != value_type or not can_be_categories(value_type):
        return column
    return with_categories(column, before)


def with_categories(values: pa.Array, before: pa.ChunkedArray) -> pa.Array:
    """The values in the categories of `before`. New ones are added, so that every batch has one type."""
    original = join_categoricals(before.chunks or [pa.nulls(0, before.type)])
    # Most functions leave most columns alone, and then a large dictionary need not be read.
    if values.equals(original.dictionary_decode()):
        return original
    codes, dictionary = locate(values, original.dictionary)
    return from_codes(codes, dictionary, ordered=original.type.ordered, index_type=original.type.index_type)


def _with_index_type(column: pa.DictionaryArray, index_type: pa.DataType) -> pa.Array:
    """pandas narrows the codes to the number of categories, which may differ from batch to batch."""
    return from_codes(codes_of(column), column.dictionary, ordered=column.type.ordered, index_type=index_type)


def _categorical(name: str, values: pd.Categorical, before: pa.DataType) -> pa.Array:
    # Arrow's own conversion would turn categories that are tuples into lists.
    dictionary = _column(name, values.categories, before)
    if isinstance(dictionary, pa.ChunkedArray):
        dictionary = dictionary.combine_chunks()
    index_type = pa.from_numpy_dtype(values.codes.dtype)
    return from_codes(values.codes.copy(), dictionary, ordered=bool(values.ordered), index_type=index_type)


def _column(name: str, values: Any, before: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """`before` is the type that the column had in the input. For a new column, that is the null type."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, _PANDAS_COLUMNS):
        if isinstance(values.dtype, pd.CategoricalDtype):
            return _categorical(name, pd.Categorical(values), before)
        if not isinstance(values.dtype, np.dtype | TensorDtype):
            return _restore(pa.array(values), before)
        values = values.to_numpy()
    if not isinstance(values, torch.Tensor | np.ndarray | list | tuple | range) or not getattr(
        values, "ndim", 1
    ):
        raise ValueError(
            f"Column {name!r} must have one value for each row, but is a single {type(values).__name__}. "
            "Return an array, a tensor or a list."
        )
    if isinstance(values, torch.Tensor):
        values = as_array(values)
    if isinstance(values, np.ndarray):
        if isinstance(values, np.ma.MaskedArray):
            values = values.tolist()
        elif is_numeric(values.dtype):
            # The function may write its next batch into the same memory.
            return to_ray(np.array(as_array(values), order="C"))
        elif values.dtype.kind in "mM" and values.ndim == 1:
            return pa.array(values.copy())
        elif values.dtype.kind in "OUS":
            values = values.tolist()
    return _objects(name, list(values), before)


def _objects(name: str, values: list[Any], before: pa.DataType) -> pa.Array:
    if _were_lists(values, before):
        values = [value if value is None else value.tolist() for value in values]
    if is_pandas_type(before) and _are_scalars_of(values, before):
        return _pandas_scalars(values, before)
    if pa.types.is_map(before):
        try:
            if (maps := pa.array(values, before)).to_pylist() == values:
                return maps
        except (pa.ArrowException, ValueError, TypeError):
            pass
    try:
        column = encode_column(name, values)
    except SampleError as error:
        raise ValueError(f"A batch could not be stored: its {error}") from None
    if not has_extension(before):
        return _restore(to_ray(column), before)
    array = dense_to_arrow(column) if isinstance(column, np.ndarray) else column
    return to_ray(_widen(array, to_plain(pa.nulls(0, before)).type))


def _are_scalars_of(values: list[Any], type_: pa.DataType) -> bool:
    """Whether these are still the intervals or periods that a column of `type_` was handed over as."""
    dtype = type_.to_pandas_dtype()
    present = [value for value in values if value is not None]
    if not all(isinstance(value, dtype.type) for value in present):
        return False
    return not present or pd.Index(present).dtype == dtype


def _pandas_scalars(values: list[Any], type_: pa.DataType) -> pa.Array:
    # pandas has no null for an interval of integers, so Arrow puts the nulls in.
    is_present = np.array([value is not None for value in values], bool)
    present = pd.array([value for value in values if value is not None], dtype=type_.to_pandas_dtype())
    return among_nulls(pa.array(present), is_present)


def _were_lists(values: list[Any], before: pa.DataType) -> bool:
    """Whether these are still the arrays that a column of lists of numbers was handed over as."""
    if not (is_list(before) or pa.types.is_fixed_size_list(before)):
        return False
    dtype = value_dtype(before.value_type)
    return dtype is not None and all(
        value is None or (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == dtype)
        for value in values
    )


def _widen(array: pa.Array, before: pa.DataType) -> pa.Array:
    """Fills in what this batch happens not to show: the types of its nulls."""
    if isinstance(array.type, TensorType):
        return array
    try:
        type_ = unify(before, array.type)
        return array if isinstance(type_, PickledType) else conform(array, type_)
    except Mismatch:
        return array


def _restore(array: pa.Array, before: pa.DataType) -> pa.Array:
    if array.type == before or not _is_same_kind(array.type, before):
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), before)
    try:
        restored = array.cast(before)
    except pa.ArrowException:
        return array
    # Arrow's safe cast still rounds floats. NaN equals nothing, so the values are also compared as text.
    old, new = array.to_pylist(), restored.to_pylist()
    return restored if old == new or repr(old) == repr(new) else array


_KINDS = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_date,
    pa.types.is_time,
    pa.types.is_duration,
    lambda type_: pa.types.is_string(type_) or pa.types.is_large_string(type_),
    lambda t: pa.types.is_binary(t) or pa.types.is_large_binary(t) or pa.types.is_fixed_size_binary(t),
)


def _is_same_kind(now: pa.DataType, before: pa.DataType) -> bool:
    """Whether values of the type `before` turn into `now` merely by passing through Python."""
    if pa.types.is_null(now) or now == before:
        return True
    if pa.types.is_dictionary(before):
        return _is_same_kind(now, before.value_type)
    if is_list(now) and (is_list(before) or pa.types.is_fixed_size_list(before)):
        return _is_same_kind(now.value_type, before.value_type)
    if pa.types.is_struct(now) and pa.types.is_struct(before):
        pairs = zip(now, before, strict=False)
        return now.names == before.names and all(_is_same_kind(a.type, b.type) for a, b in pairs)
    if pa.types.is_timestamp(now) and pa.types.is_timestamp(before):
        return now.tz == before.tz
    return any(is_kind(now) and is_kind(before) for is_kind in _KINDS)
