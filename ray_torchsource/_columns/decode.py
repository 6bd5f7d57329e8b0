"""Arrow back to Python values, exactly."""

import pickle
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.types import (
    COMPLEX_FIELD,
    EMPTY_DICT_FIELD,
    PickledType,
    TensorType,
    is_number,
    is_tuple,
    offsets_from,
    offsets_of,
)

# Python's own numbers stand for these. With `typed`, others become NumPy scalars, which keep their width.
_NATIVE = (pa.bool_(), pa.int64(), pa.float64())
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def decode(array: pa.Array, *, typed: bool = False) -> list[Any]:
    """One value for each row. Tensors come as NumPy arrays that are safe to write to.

    With `typed`, numbers keep their width, and a list of them is an array unless it holds a null.
    """
    type_ = array.type
    if array.null_count == len(array):
        return [None] * len(array)
    if type_ in (pa.large_string(), pa.large_binary()):
        return array.to_numpy(zero_copy_only=False).tolist()
    if type_ == pa.time64("ns") and typed:  # datetime.time stops at microseconds.
        return array.view(pa.duration("ns")).to_pylist()
    is_listed = isinstance(type_, LISTS) and not pa.types.is_map(type_)
    is_ours = isinstance(type_, TensorType | PickledType | pa.FixedShapeTensorType)
    if not (is_listed or is_ours or pa.types.is_struct(type_) or is_number(type_)):
        return array.to_pylist()
    if array.null_count:  # Arrow would turn integers beside a null into floats.
        values = iter(decode(array.drop_null(), typed=typed))
        return [next(values) if valid else None for valid in array.is_valid().to_pylist()]
    if is_number(type_):
        numbers = array.to_numpy(zero_copy_only=False)
        return list(numbers) if typed and type_ not in _NATIVE else numbers.tolist()
    if isinstance(type_, TensorType):
        return _tensors(array)
    if isinstance(type_, PickledType):
        return [pickle.loads(cell.as_buffer()) for cell in array.storage]
    if isinstance(type_, pa.FixedShapeTensorType):
        axes = type_.permutation or range(len(type_.shape))
        return [np.asarray(flat).reshape(type_.shape).transpose(axes) for flat in _lists(array.storage, True)]
    return _lists(array, typed) if is_listed else _structs(array, typed)


def _lists(array: pa.Array, typed: bool) -> list[Any]:
    items, bounds = array.flatten(), pairwise(offsets_of(array).tolist())
    if not (typed and is_number(items.type)):
        values = decode(items, typed=typed)
        return [values[start:stop] for start, stop in bounds]
    if not items.null_count:
        numbers = items.to_numpy(zero_copy_only=False)
        return [numbers[start:stop].copy() for start, stop in bounds]
    numbers = items.fill_null(pa.scalar(0).cast(items.type)).to_numpy(zero_copy_only=False)
    values, null = decode(items, typed=True), np.asarray(items.is_null())
    return [values[a:b] if null[a:b].any() else numbers[a:b].copy() for a, b in bounds]


def _structs(array: pa.Array, typed: bool) -> list[Any]:
    names = array.type.names
    if names in ([], [EMPTY_DICT_FIELD]):
        return [{} for _ in range(len(array))]
    if typed and names == [COMPLEX_FIELD] and isinstance(array.type[0].type, pa.ExtensionType):
        return [pairs.view(np.result_type(pairs, np.complex64))[..., 0] for pairs in decode(array.field(0))]
    rows = zip(*(decode(field, typed=typed) for field in array.flatten()), strict=True)
    return list(rows) if is_tuple(array.type) else [dict(zip(names, row, strict=True)) for row in rows]


def _tensors(array: pa.Array) -> list[np.ndarray]:
    """Writable copies of the tensors in an array that has no nulls."""
    data, extents = array.storage.flatten()
    flat = data.flatten().to_numpy(zero_copy_only=False, writable=True).view(array.type.dtype)
    stored_rank = array.type.rank + (array.type.dtype.kind == "c")
    shapes = extents.flatten().to_numpy().reshape(len(array), stored_rank)[:, : array.type.rank]
    offsets = offsets_from(shapes.prod(axis=1)).tolist()
    return [
        flat[start:stop].reshape(shape)
        for start, stop, shape in zip(offsets, offsets[1:], shapes.tolist(), strict=False)
    ]
