"""The Arrow type of a column of tensors that was read from a Parquet file."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.decode import decode


class Tensors(pa.ExtensionType):
    """Tensors as a file lays them out: flat lists of one `shape`, or with none, structs of data and shape.

    The layout is kept, since the shuffled order depends on a table's bytes.
    """

    def __init__(self, storage: pa.DataType, shape: list[int] | None, axes: list[int] | None = None) -> None:
        self.shape, self.axes = shape, axes
        self.value_type = (storage.field("data").type if shape is None else storage).value_type
        super().__init__(storage, "ray_torchsource.stored_tensors")

    def __arrow_ext_serialize__(self) -> bytes:
        return json.dumps([self.shape, self.axes]).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "Tensors":
        return cls(storage_type, *json.loads(serialized))

    def __arrow_ext_class__(self) -> type:
        return _TensorArray

    def __arrow_ext_scalar_class__(self) -> type:
        return _TensorScalar

    # pyarrow compares only the class, the name and the storage.
    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Tensors) and (self.storage_type, vars(self)) == (
            other.storage_type,
            vars(other),
        )

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.value_type)

    def __str__(self) -> str:
        return f"tensors of {self.value_type}"

    def parts(self, storage: pa.Array) -> tuple[pa.Array, list[Any]]:
        """The flat lists, and the shape of each."""
        if self.shape is not None:
            return storage, [self.shape] * len(storage)
        return storage.field("data"), storage.field("shape").to_pylist()

    def arrays(self, storage: pa.Array) -> list[np.ndarray | None]:
        data, shapes = self.parts(storage)
        rows = zip(decode(data, typed=True), shapes, storage.is_valid().to_pylist(), strict=True)
        return [self._array(flat, shape) if valid else None for flat, shape, valid in rows]

    def _array(self, flat: np.ndarray | list[Any], shape: list[int]) -> np.ndarray:
        if pa.types.is_fixed_size_binary(self.value_type):  # Ray stores NumPy's text as it is in memory.
            flat = np.frombuffer(bytearray().join(flat), f"<U{self.value_type.byte_width // 4}")
        array = (np.array(flat, object) if isinstance(flat, list) else flat).reshape(shape)
        return array.transpose(self.axes) if self.axes else array


class _TensorArray(pa.ExtensionArray):
    def to_pylist(self, **options: Any) -> list[Any]:
        return self.type.arrays(self.storage)


class _TensorScalar(pa.ExtensionScalar):
    def as_py(self, **options: Any) -> Any:
        return None if self.value is None else self.type.arrays(pa.repeat(self.value, 1))[0]
