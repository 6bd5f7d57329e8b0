"""The Arrow types of columns, before they become Ray's, and taking their lists and structs apart.

The two extension types here are never registered, so no file can claim to hold a pickle. Tuples, empty
dicts and complex numbers, which Arrow or Parquet lack, are structs with reserved field names.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NESTED_VERSION = 1  # Of the stored type `ray_torchsource.nested`, which holds the fields below.
FOLDER_VERSION = 2  # Of a job's output folder. Each of its files has it under FOLDER_KEY.
FOLDER_KEY = b"ray_torchsource.folder"
RECORD = ".job.parquet"
LIMITED = "_LIMITED"  # In the place of `_SUCCESS`, where a job has ended at its limit.
LOSS = "loss"  # A model's output that is one value for a whole batch, unless it shows otherwise.
EMPTY_DICT_FIELD = "__empty__"
COMPLEX_FIELD = "__complex__"
NUMBERS = (pa.int64(), pa.uint64(), pa.float64())
"""What Python's numbers become. A column moves to the right when it must, if no value changes."""


class TensorType(pa.ExtensionType):
    """Tensors of one dtype and rank. `shape` holds only None once two of them have differed.

    A complex tensor is stored as a real one with a last axis of two.
    """

    def __init__(self, dtype: np.dtype, shape: tuple[int | None, ...]) -> None:
        self.dtype = dtype
        self.shape = shape
        stored = pa.from_numpy_dtype(np.empty(0, dtype).real.dtype)
        storage = pa.struct([("data", pa.large_list(stored)), ("shape", pa.list_(pa.int64()))])
        super().__init__(storage, "ray_torchsource.tensor")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_ragged(self) -> bool:
        return None in self.shape

    def __arrow_ext_serialize__(self) -> bytes:
        return json.dumps([self.dtype.name, self.shape]).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "TensorType":
        dtype, shape = json.loads(serialized)
        return cls(np.dtype(dtype), tuple(shape))

    # pyarrow compares only the class, the name and the storage.
    def __eq__(self, other: Any) -> bool:
        return isinstance(other, TensorType) and (self.dtype, self.shape) == (other.dtype, other.shape)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))


class PickledType(pa.ExtensionType):
    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "ray_torchsource.pickled")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "PickledType":
        return cls()


PICKLED = PickledType()


def as_complex(pairs: pa.Array) -> pa.Array:
    """Real tensors with a last axis of two, as the complex ones that they store."""
    dtype = np.result_type(pairs.type.dtype, np.complex64)
    return TensorType(dtype, pairs.type.shape[:-1]).wrap_array(pairs.storage)


def tuple_fields(length: int) -> list[str]:
    return [f"__{position}__" for position in range(length)]


def is_tuple(type_: pa.DataType) -> bool:
    return pa.types.is_struct(type_) and type_.names == tuple_fields(type_.num_fields or 1)


def is_reserved(key: str) -> bool:
    return key in ("__0__", EMPTY_DICT_FIELD, COMPLEX_FIELD)


def is_marked(type_: pa.DataType) -> bool:
    """Whether Arrow alone would give back other values than were put in."""
    if isinstance(type_, TensorType):
        return True
    if pa.types.is_struct(type_):
        return any(is_reserved(field.name) or is_marked(field.type) for field in type_)
    return is_list(type_) and is_marked(type_.value_type)


def is_known(type_: pa.DataType) -> bool:
    """False while some part has held only nulls or empty lists."""
    if pa.types.is_struct(type_):
        return all(field.name == EMPTY_DICT_FIELD or is_known(field.type) for field in type_)
    return is_known(type_.value_type) if is_list(type_) else not pa.types.is_null(type_)


def type_name(type_: pa.DataType, *, loosely: bool = False) -> str:
    """The type in words. With `loosely`, types that can share a column get the same words."""
    if isinstance(type_, TensorType):
        if type_.rank == 0 and type_.dtype.kind != "c":
            return type_name(pa.from_numpy_dtype(type_.dtype), loosely=loosely)
        return f"{type_.dtype.name}, rank {type_.rank}"
    if isinstance(type_, PickledType):
        return "a Python object"
    if is_list(type_):
        return f"list of ({type_name(type_.value_type, loosely=loosely)})"
    if is_tuple(type_):
        return f"tuple of ({'; '.join(type_name(field.type, loosely=loosely) for field in type_)})"
    if pa.types.is_struct(type_):
        fields = sorted(f"{field.name}: {type_name(field.type, loosely=loosely)}" for field in type_)
        return f"dict of ({'; '.join(fields)})"
    if loosely and type_ in NUMBERS:
        return "64-bit number, rank 0"
    if is_number(type_):
        return f"{np.dtype(type_.to_pandas_dtype()).name}, rank 0"
    return "decimal" if loosely and pa.types.is_decimal(type_) else str(type_)


def is_list(type_: pa.DataType) -> bool:
    return pa.types.is_list(type_) or pa.types.is_large_list(type_)


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def among_nulls(values: pa.Array, valid: np.ndarray) -> pa.Array:
    """Undoes `drop_null`: the values in the rows where `valid` is true, and nulls in the others."""
    return values.take(pa.array(np.cumsum(valid) - 1, mask=~valid))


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


def is_number(type_: pa.DataType) -> bool:
    return pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_boolean(type_)
