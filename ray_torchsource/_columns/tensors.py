"""Tensors, arrays and images as NumPy arrays, and those as Arrow."""

import math
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.types import TensorType, is_number, offsets_from

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
# While it is set, images are no arrays, and so their column is pickled.
KEEP_IMAGES = ContextVar("keep_images", default=False)


def is_image_class(cls: type) -> bool:
    # A dataset that gives Pillow's images has imported it.
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and issubclass(cls, pillow.Image)


def is_numeric(dtype: np.dtype) -> bool:
    """Whether both Arrow and torch hold this dtype, which long doubles are not."""
    return dtype.kind in "biufc" and dtype.char not in "gG"


def value_dtype(type_: pa.DataType) -> np.dtype | None:
    """The NumPy dtype of an Arrow number or boolean, and None for any other type."""
    return np.dtype(type_.to_pandas_dtype()) if is_number(type_) else None


def as_array(value: Any) -> np.ndarray:
    """A tensor, array or image in NumPy, with no copy where none is needed.

    Raises TypeError for one that NumPy cannot hold, such as a sparse tensor.
    """
    if isinstance(value, torch.Tensor):
        return _from_tensor(value)
    array = _from_image(value) if is_image_class(type(value)) else np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_tensor(value: Any) -> Any:
    """A numeric array as a tensor, with no copy where torch can write to it. Any other value as it is."""
    if not (type(value) is np.ndarray and is_numeric(value.dtype)):
        return value
    usable = value.flags.carray and value.dtype.isnative
    return torch.from_numpy(value if usable else np.array(value, value.dtype.name, order="C"))


def _from_tensor(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_nested or tensor.is_meta:
        raise TypeError("NumPy cannot hold a nested or meta tensor.")
    if tensor.dtype.is_floating_point and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()
    elif tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    return tensor.numpy(force=True)


def _from_image(image: Any) -> np.ndarray:
    if KEEP_IMAGES.get():
        raise TypeError("This image is to stay an image.")
    if image.mode == "1":
        # Pillow's own booleans are bytes of 255, which torch and Arrow do not expect.
        return np.asarray(image.convert("L")) != 0
    return np.asarray(image)


def stack_scalars(values: Sequence[Any]) -> np.ndarray | None:
    """Real tensors of rank 0 and one dtype, as labels often are, in one array. None for other values."""
    if set(map(type, values)) != {torch.Tensor} or values[0].ndim or values[0].is_complex():
        return None
    if len(set(map(attrgetter("dtype"), values))) > 1:
        return None
    try:
        return _from_tensor(torch.stack(list(values)))
    except (RuntimeError, TypeError):
        return None


def dense_type(dtype: np.dtype, shape: tuple[int, ...]) -> pa.DataType:
    """The type of a column whose every row has this dtype and shape."""
    return TensorType(dtype, shape) if shape or dtype.kind == "c" else pa.from_numpy_dtype(dtype)


def dense_to_arrow(rows: np.ndarray) -> pa.Array:
    """One tensor for each row of `rows`, with no copy."""
    shape = rows.shape[1:]
    shapes = np.broadcast_to(np.array(shape, np.int64), (len(rows), len(shape)))
    return _tensor_array(np.ascontiguousarray(rows).reshape(-1), shapes, shape)


def pack(arrays: Sequence[np.ndarray]) -> pa.Array:
    """Copies arrays of one dtype and rank into Arrow."""
    shapes = list(map(attrgetter("shape"), arrays))
    shape = shapes[0] if len(set(shapes)) == 1 else (None,) * len(shapes[0])
    flat = np.empty(sum(map(math.prod, shapes)), arrays[0].dtype)
    np.concatenate(list(map(np.ndarray.ravel, arrays)), out=flat)
    return _tensor_array(flat, np.array(shapes, np.int64), shape)


def _tensor_array(flat: np.ndarray, shapes: np.ndarray, shape: tuple[int | None, ...]) -> pa.Array:
    type_ = TensorType(flat.dtype, shape)
    if flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
        shapes = np.column_stack([shapes, np.full(len(shapes), 2)])
    rows, rank = shapes.shape
    data = pa.LargeListArray.from_arrays(offsets_from(shapes.prod(axis=1)), pa.array(flat))
    extents = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * rank, pa.array(shapes.ravel()))
    return type_.wrap_array(pa.StructArray.from_arrays([data, extents], ["data", "shape"]))
