"""Arrow arrays as lists of Python and NumPy values, with nothing lost."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Python's own numbers stand for these. Others become NumPy scalars, which keep their width.
_NATIVE = (pa.bool_(), pa.int64(), pa.float64())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def values_of(array: pa.Array) -> list[Any]:
    """One value per element. Each NumPy array in the result is writable, and owns its memory."""
    if array.null_count == len(array):
        return [None] * len(array)
    kind = array.type
    if is_number(kind):
        numbers = _numbers(array)
        values = numbers.tolist() if kind in _NATIVE else list(numbers)
    elif kind in (pa.large_string(), pa.large_binary()):
        return array.to_numpy(zero_copy_only=False).tolist()
    elif isinstance(kind, pa.FixedShapeTensorType):
        return _tensors(array)
    elif isinstance(kind, _LISTS) and not pa.types.is_map(kind):
        values = _lists(array)
    elif pa.types.is_struct(kind):
        fields = zip(*map(values_of, array.flatten()), strict=True)
        values = [dict(zip(kind.names, row, strict=True)) for row in fields]
    elif kind == pa.time64("ns"):
        # datetime.time stops at microseconds.
        return array.view(pa.duration("ns")).to_pylist()
    else:
        return array.to_pylist()
    if array.null_count:
        for position in np.flatnonzero(_numbers(array.is_null())).tolist():
            values[position] = None
    return values


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _numbers(array: pa.Array) -> np.ndarray:
    """With 0 for null, since Arrow would turn integers beside a null into floats."""
    if array.null_count:
        array = array.fill_null(pa.scalar(0).cast(array.type))
    return array.to_numpy(zero_copy_only=False)


def _lists(array: pa.Array) -> list[Any]:
    items = array.flatten()
    bounds = pairwise([0, *np.cumsum(_numbers(pc.list_value_length(array))).tolist()])
    if not is_number(items.type):
        values = values_of(items)
        return [values[start:stop] for start, stop in bounds]
    numbers = _numbers(items)
    if not items.null_count:
        return [numbers[start:stop].copy() for start, stop in bounds]
    # An array has no null, so a row that holds one comes as a list.
    values, null = values_of(items), _numbers(items.is_null())
    return [values[a:b] if null[a:b].any() else numbers[a:b].copy() for a, b in bounds]


def _tensors(array: pa.FixedShapeTensorArray) -> list[Any]:
    shape, axes = array.type.shape, array.type.permutation
    return [
        None if flat is None else np.asarray(flat).reshape(shape).transpose(axes or range(len(shape)))
        for flat in values_of(array.storage)
    ]
