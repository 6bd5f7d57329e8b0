"""Between the plain Arrow of `_columns` and the column types of Ray's blocks."""

import json
import math
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.extensions import (
    ArrowPythonObjectType,
    ArrowTensorType,
    ArrowTensorTypeV2,
    ArrowVariableShapedTensorType,
    PythonObjectDtype,
)

from ray_torchsource._columns.builder import Columns
from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.tensors import dense_to_arrow, value_dtype
from ray_torchsource._columns.types import (
    COMPLEX_FIELD,
    NESTED_VERSION,
    PICKLED,
    PickledType,
    TensorType,
    among_nulls,
    as_complex,
    is_list,
    is_marked,
    map_children,
    null_mask,
    offsets_of,
)
from ray_torchsource._ray.compat import tables  # noqa: F401 (it mends how `NestedType` arrives)

FIXED_TYPES = (ArrowTensorType, ArrowTensorTypeV2, pa.FixedShapeTensorType)


class NestedType(pa.ExtensionType):
    """Dicts, lists and tuples that hold tensors, and complex tensors.

    The storage is structs and lists of Ray's tensor types, and describes itself, so a reader that lacks this
    type loses no data. The type is there because Ray's NumPy batches flatten a tensor inside a bare struct.
    """

    def __init__(self, storage_type: pa.DataType) -> None:
        super().__init__(storage_type, "ray_torchsource.nested")

    def __arrow_ext_serialize__(self) -> bytes:
        return json.dumps({"version": NESTED_VERSION}).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "NestedType":
        version = json.loads(serialized)["version"]
        if version > NESTED_VERSION:
            raise ValueError(
                f"This nested column has format version {version}, but this ray-torchsource reads up to "
                f"version {NESTED_VERSION}. Upgrade ray-torchsource."
            )
        return cls(storage_type)

    def __arrow_ext_class__(self) -> type:
        return NestedArray

    def __arrow_ext_scalar_class__(self) -> type:
        return NestedScalar

    def to_pandas_dtype(self) -> Any:
        return PythonObjectDtype()

    def __hash__(self) -> int:
        return hash(str(self.storage_type))


class NestedArray(pa.ExtensionArray):
    def to_pylist(self, **options: Any) -> list[Any]:
        return decode(to_plain(self))

    def to_numpy(self, zero_copy_only: bool = False, writable: bool = False) -> np.ndarray:
        return object_array(self.to_pylist())


class NestedScalar(pa.ExtensionScalar):
    def as_py(self, **options: Any) -> Any:
        return None if self.value is None else decode(_nested_to_plain(pa.repeat(self.value, 1)))[0]


pa.register_extension_type(NestedType(pa.null()))


def object_array(values: list[Any]) -> np.ndarray:
    """One element for each value, where `np.array` would look inside them."""
    return np.fromiter(values, object, len(values))


def to_block(columns: Columns) -> pa.Table:
    """The columns as a block, with no copy of their tensors."""
    return pa.table({name: to_ray(column) for name, column in columns.items()})


def to_ray(column: np.ndarray | pa.Array) -> pa.Array:
    if isinstance(column, np.ndarray):
        if column.dtype.kind != "c":
            return pa.array(column) if column.ndim == 1 else _dense_to_ray(column)
        column = dense_to_arrow(column)
    type_ = column.type
    if isinstance(type_, PickledType):
        return ArrowPythonObjectType().wrap_array(column.storage)
    if isinstance(type_, TensorType) and type_.dtype.kind != "c":
        return _tensors_to_ray(column, fixed=not type_.is_ragged)
    if pa.types.is_list(type_) and pa.types.is_null(type_.value_type):
        # Joined to a block of an extension type, Ray turns empty lists into nulls, unless they are large.
        return column.cast(pa.large_list(pa.null()))
    if not is_marked(type_):
        return column
    storage = _nested_to_ray(column)
    return NestedType(storage.type).wrap_array(storage)


# While a type's Python object lives, Arrow hands it out again and does not deserialise a new one.
_fixed_type = lru_cache(maxsize=256)(ArrowTensorTypeV2)


def _dense_to_ray(rows: np.ndarray) -> pa.Array:
    shape = rows.shape[1:]
    values = pa.array(np.ascontiguousarray(rows).reshape(-1))
    data = pa.LargeListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int64) * math.prod(shape), values)
    return _fixed_type(shape, values.type).wrap_array(data)


def _tensors_to_ray(tensors: pa.Array, *, fixed: bool) -> pa.Array:
    type_, storage = tensors.type, tensors.storage
    values = storage.type.field("data").type.value_type
    if fixed:
        return _fixed_type(type_.shape, values).wrap_array(storage.flatten()[0])
    return ArrowVariableShapedTensorType(values, type_.rank + (type_.dtype.kind == "c")).wrap_array(storage)


def _nested_to_ray(array: pa.Array) -> pa.Array:
    if not isinstance(array.type, TensorType):
        return map_children(array, _nested_to_ray)
    # Always ragged, since Ray cannot join blocks whose extension types differ on the inside.
    tensors = _tensors_to_ray(array, fixed=False)
    if array.type.dtype.kind == "c":
        return pa.StructArray.from_arrays([tensors], [COMPLEX_FIELD], mask=null_mask(array))
    return tensors


def to_plain(array: pa.Array) -> pa.Array:
    """An array of a block, in the types of `_columns`."""
    type_ = array.type
    if isinstance(type_, NestedType):
        return _nested_to_plain(array.storage)
    if isinstance(type_, ArrowPythonObjectType):
        return PICKLED.wrap_array(array.storage)
    if isinstance(type_, (*FIXED_TYPES, ArrowVariableShapedTensorType)):
        return _tensors_to_plain(array)
    if pa.types.is_struct(type_) and type_.names == [COMPLEX_FIELD]:
        return as_complex(to_plain(array.flatten()[0]))
    return map_children(array, to_plain) if has_extension(type_) else array


def _nested_to_plain(storage: pa.Array) -> pa.Array:
    # We pickle only whole columns. One in here would have passed Ray's check of a Parquet file unseen.
    if _holds_pickles(storage.type):
        raise ValueError("A nested column holds pickled objects, and loading those could run code. Drop it.")
    return to_plain(storage)


def _holds_pickles(type_: pa.DataType) -> bool:
    if isinstance(type_, pa.BaseExtensionType):
        return isinstance(type_, ArrowPythonObjectType) or _holds_pickles(type_.storage_type)
    return any(_holds_pickles(type_.field(number).type) for number in range(type_.num_fields))


def has_extension(type_: pa.DataType) -> bool:
    if pa.types.is_struct(type_):
        return any(has_extension(field.type) for field in type_)
    return has_extension(type_.value_type) if is_list(type_) else isinstance(type_, pa.BaseExtensionType)


def _tensors_to_plain(array: pa.Array) -> pa.Array:
    type_, storage = array.type, array.storage
    dtype = value_dtype(type_.value_type)
    if dtype is None:
        return array  # Arrays of text or times are left to their own type.
    if _is_transposed(type_):
        rows = dense_to_arrow(array.drop_null().to_numpy_ndarray())
        return among_nulls(rows, np.asarray(array.is_valid()))
    plain = TensorType(dtype, tuple(type_.shape))
    if isinstance(type_, ArrowVariableShapedTensorType):
        data, shapes = storage.flatten()
        data = _relist(pa.LargeListArray, data)
        shapes = _relist(pa.ListArray, shapes)
    else:
        data = _relist(pa.LargeListArray, storage)
        extents = np.tile(np.array(plain.shape, np.int64), len(array))
        shapes = pa.ListArray.from_arrays(np.arange(len(array) + 1, dtype=np.int32) * plain.rank, extents)
    return plain.wrap_array(
        pa.StructArray.from_arrays([data, shapes], ["data", "shape"], mask=null_mask(array))
    )


def _is_transposed(type_: pa.DataType) -> bool:
    axes = getattr(type_, "permutation", None) or []
    return axes != sorted(axes)


def _relist(cls: Any, lists: pa.Array) -> pa.Array:
    """The same lists under Arrow's default field name, which Parquet changes."""
    return cls.from_arrays(offsets_of(lists), lists.flatten())


def plain_column(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return to_plain(column.chunk(0))
    return pa.concat_arrays([to_plain(chunk) for chunk in column.chunks or [pa.nulls(0, column.type)]])


def dense_view(array: pa.Array) -> np.ndarray | None:
    """Numbers, or tensors of one shape, as a read-only array. None for other types, and with nulls."""
    type_ = array.type
    if array.null_count:
        return None
    if _is_transposed(type_):
        return array.to_numpy_ndarray()
    if isinstance(type_, FIXED_TYPES):
        values = dense_view(array.storage.flatten())
        return None if values is None else values.reshape(len(array), *type_.shape)
    return None if value_dtype(type_) is None else array.to_numpy(zero_copy_only=False)
