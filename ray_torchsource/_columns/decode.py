"""Arrow back to Python values, exactly."""

import pickle
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.nesting import is_list, offsets_of
from ray_torchsource._columns.tensors import unpack, value_dtype
from ray_torchsource._columns.types import EMPTY_DICT_FIELD, PickledType, TensorType, is_tuple


def decode(array: pa.Array) -> list[Any]:
    """One value for each row. Tensors come as NumPy arrays that are safe to write to."""
    type_ = array.type
    if array.null_count == len(array):
        return [None] * len(array)
    if not (isinstance(type_, TensorType | PickledType) or is_list(type_) or pa.types.is_struct(type_)):
        return _scalars(array)
    if array.null_count:
        values = iter(decode(array.drop_null()))
        return [next(values) if valid else None for valid in array.is_valid().to_pylist()]
    if isinstance(type_, TensorType):
        return unpack(array)
    if isinstance(type_, PickledType):
        return list(map(pickle.loads, array.storage.to_pylist()))
    if is_list(type_):
        items = decode(array.flatten())
        return [items[start:stop] for start, stop in pairwise(offsets_of(array).tolist())]
    return _structs(array)


def _scalars(array: pa.Array) -> list[Any]:
    if not array.null_count and value_dtype(array.type) is not None:
        return np.asarray(array).tolist()
    return array.to_pylist()


def _structs(array: pa.Array) -> list[Any]:
    names = array.type.names
    if names in ([], [EMPTY_DICT_FIELD]):
        return [{} for _ in range(len(array))]
    rows = zip(*map(decode, array.flatten()), strict=True)
    return list(rows) if is_tuple(array.type) else [dict(zip(names, row, strict=True)) for row in rows]
