"""Taking Arrow's lists and structs apart, and putting them together again."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def is_list(type_: pa.DataType) -> bool:
    return pa.types.is_list(type_) or pa.types.is_large_list(type_)


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def offsets_from(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def offsets_of(lists: pa.Array) -> np.ndarray:
    """Where each row starts in `lists.flatten()`, which leaves out null rows and other slices."""
    return offsets_from(pc.list_value_length(lists).fill_null(0).to_numpy())


def map_children(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """The same list or struct around changed children. Any other array comes back as it is."""
    if is_list(array.type):
        return type(array).from_arrays(offsets_of(array), change(array.flatten()), mask=null_mask(array))
    if pa.types.is_struct(array.type) and array.type.num_fields:
        children = [change(child) for child in array.flatten()]
        return pa.StructArray.from_arrays(children, array.type.names, mask=null_mask(array))
    return array
