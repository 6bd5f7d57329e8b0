"""Columns as a job's folder stores them: plain Arrow, which any Parquet reader takes.

Each axis of a tensor is a fixed-size list, or a large list where its length varies. Python's lists are
ordinary lists, so the types alone tell the two apart.
"""

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.decode import LISTS
from ray_torchsource._columns.tensors import dense_to_arrow
from ray_torchsource._columns.types import (
    COMPLEX_FIELD,
    TensorType,
    among_nulls,
    as_complex,
    is_number,
    map_children,
    null_mask,
    offsets_from,
    offsets_of,
)

_AXES = (pa.FixedSizeListType, pa.LargeListType)


def to_stored(column: np.ndarray | pa.Array, *, ragged: bool = False) -> pa.Array:
    """`ragged` says that a tensor's first axis varies, whatever these rows show."""
    if isinstance(column, np.ndarray):
        if column.ndim == 1 and column.dtype.kind != "c":
            return pa.array(column)
        if column.dtype.kind == "c" or ragged or not column.size:
            return _from_tensors(dense_to_arrow(column), ragged and column.ndim > 1)
        array = pa.array(np.ascontiguousarray(column).reshape(-1))
        for length in column.shape[:0:-1]:
            array = pa.FixedSizeListArray.from_arrays(array, length)
        return array
    kind = column.type
    if isinstance(kind, TensorType):
        return _from_tensors(column, ragged)
    if isinstance(kind, pa.BaseExtensionType):  # A pickle becomes its bytes.
        return to_stored(column.storage)
    if pa.types.is_dictionary(kind):
        return to_stored(column.dictionary_decode())
    if isinstance(kind, LISTS) and not (pa.types.is_map(kind) or pa.types.is_fixed_size_list(kind)):
        return pa.ListArray.from_arrays(
            offsets_of(column), to_stored(column.flatten()), mask=null_mask(column)
        )
    return map_children(column, to_stored)


def _from_tensors(tensors: pa.Array, ragged: bool) -> pa.Array:
    data, extents = tensors.storage.drop_null().flatten()
    rank = tensors.type.rank + (tensors.type.dtype.kind == "c")
    shapes, array = extents.flatten().to_numpy().reshape(len(data), rank), data.flatten()
    for axis in reversed(range(rank)):
        sizes = shapes[:, axis]
        varies = axis == 0 and (ragged or tensors.null_count)
        if len(sizes) and 0 < sizes.min() == sizes.max() and not varies:
            array = pa.FixedSizeListArray.from_arrays(array, int(sizes[0]))
        else:
            array = pa.LargeListArray.from_arrays(offsets_from(sizes.repeat(shapes[:, :axis].prod(1))), array)
    if tensors.null_count:
        array = among_nulls(array, np.asarray(tensors.is_valid()))
    if tensors.type.dtype.kind == "c":
        return pa.StructArray.from_arrays([array], [COMPLEX_FIELD], mask=null_mask(tensors))
    return array


def from_stored(array: pa.Array) -> pa.Array:
    """The same values, with each tensor as one again."""
    if pa.types.is_struct(array.type) and array.type.names == [COMPLEX_FIELD]:
        return as_complex(from_stored(array.flatten()[0]))
    shapes: list[np.ndarray] = []
    items, firsts = array, np.arange(len(array) + 1)
    while isinstance(items.type, _AXES) and not (shapes and items.null_count):
        offsets = offsets_of(items)
        # An axis is as long as the first list that a row has on it. An empty tensor has none.
        lengths = np.append(np.diff(offsets), 0)[firsts[:-1]] * (np.diff(firsts) > 0)
        shapes.append(np.maximum(lengths, getattr(items.type, "list_size", 0)))
        items, firsts = items.flatten(), offsets[firsts]
    if not shapes or not is_number(items.type) or items.null_count:
        return map_children(array, from_stored)
    kind = TensorType(np.dtype(items.type.to_pandas_dtype()), (None,) * len(shapes))
    data = pa.LargeListArray.from_arrays(firsts, items)
    bounds = np.arange(len(array) + 1, dtype=np.int32) * len(shapes)
    extents = pa.ListArray.from_arrays(bounds, np.column_stack(shapes).astype(np.int64).ravel())
    return kind.wrap_array(
        pa.StructArray.from_arrays([data, extents], ["data", "shape"], mask=null_mask(array))
    )
