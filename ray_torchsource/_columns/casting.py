"""Casting an Arrow array to a wider type, with no value changed.

Which type that is depends on where the rows come from: `unify.py` picks it for samples, and `schema.py` for
files and a job's parts. A worker that only writes imports this, so it imports no torch.
"""

import pyarrow as pa

from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.file_tensors import Tensors
from ray_torchsource._columns.types import TensorType, is_list, null_mask, offsets_of


def cast_exactly(array: pa.Array, target: pa.DataType) -> pa.Array:
    """The same values in the type `target`. Raises ArrowInvalid where one would change."""
    if array.type == target:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if isinstance(target, TensorType):
        return target.wrap_array(array.storage)
    if isinstance(array.type, TensorType):  # Tensors of rank 0, beside numbers.
        numbers = [None if tensor is None else tensor[()] for tensor in decode(array)]
        return cast_exactly(pa.array(numbers), target)
    if isinstance(target, Tensors):
        return _cast_file_tensors(array, target)
    if pa.types.is_struct(target):
        return _cast_structs(array, target)
    if is_list(target):
        make = pa.ListArray if pa.types.is_list(target) else pa.LargeListArray
        items = cast_exactly(array.flatten(), target.value_type)
        return make.from_arrays(offsets_of(array), items, target, mask=null_mask(array))
    return array.cast(target)


def _cast_file_tensors(array: pa.Array, target: Tensors) -> pa.Array:
    """Tensors of differing types share a column as ragged ones, where each row has its own shape."""
    data, shapes = array.type.parts(array.storage)
    ragged = [data, pa.array(shapes, pa.list_(pa.int64()))]
    storage = pa.StructArray.from_arrays(ragged, ["data", "shape"], mask=null_mask(array))
    return target.wrap_array(cast_exactly(storage, target.storage_type))


def _cast_structs(array: pa.Array, target: pa.StructType) -> pa.Array:
    """Fields are matched by name, and one that the array lacks is null."""
    own = dict(zip(array.type.names, array.flatten(), strict=True))
    children = [cast_exactly(own.get(field.name, pa.nulls(len(array))), field.type) for field in target]
    return pa.StructArray.from_arrays(children, fields=list(target), mask=null_mask(array))
