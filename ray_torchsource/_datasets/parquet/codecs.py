"""Decoding the cells of a Petastorm store."""

import io
import zipfile
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.types import is_number
from ray_torchsource._core.checks import require
from ray_torchsource._datasets.parquet.petastorm import Field

IMAGE = "CompressedImageCodec"
COMPRESSED = (IMAGE, "CompressedNdarrayCodec")
_SCALAR = "ScalarCodec"


def check_codec(field: Field) -> None:
    """Fails before any row is read if the field cannot be decoded."""
    if field.codec not in (None, _SCALAR, *_DECODERS):
        raise ValueError(
            f"{field.source} gives column {field.name!r} the unknown codec {field.codec}. "
            f"Known are {', '.join([_SCALAR, *_DECODERS])}. Pass `columns` to read the others."
        )
    if field.codec == IMAGE:
        require("cv2", extra="petastorm")


def decode_column(field: Field, array: pa.Array) -> list[Any]:
    if field.codec not in _DECODERS:
        return _scalars(field, array)
    decoder = _DECODERS[field.codec]
    return [None if cell is None else decoder(cell) for cell in decode(array)]


def _scalars(field: Field, array: pa.Array) -> list[Any]:
    """Spark has few types, so a uint8 is stored as an int16, and bytes or a decimal often as text."""
    if field.number_type is not None:
        is_listed = pa.types.is_list(array.type) and is_number(array.type.value_type)
        array = array.cast(pa.list_(field.number_type) if is_listed else field.number_type)
    elif field.dtype == "bytes" and array.type == pa.large_string():
        array = array.cast(pa.large_binary())
    elif field.dtype == "decimal":
        return [None if value is None else Decimal(value) for value in array.to_pylist()]
    return decode(array, typed=True)


def _npy(cell: bytes) -> np.ndarray:
    """As `numpy.load`, which spends most of its time parsing the same header again."""
    width = 2 if cell[6:7] == b"\x01" else 4
    start = 8 + width + int.from_bytes(cell[8 : 8 + width], "little")
    shape, fortran, dtype = _npy_header(cell[:start])
    return np.ndarray(shape, dtype, cell, start, order="F" if fortran else "C").copy()


@lru_cache(maxsize=1024)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    file, npy = io.BytesIO(header), np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("a cell holds pickled objects, and loading those could run code")
    return shape, fortran, dtype


def _npz(cell: bytes) -> np.ndarray:
    with zipfile.ZipFile(io.BytesIO(cell)) as archive:
        return _npy(archive.read("arr.npy"))


def _image(cell: bytes) -> np.ndarray:
    # Not Pillow, which narrows 16-bit colour to 8 bits in silence.
    import cv2

    image = cv2.imdecode(np.frombuffer(cell, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None:
        raise ValueError("a cell is not a whole image")
    if image.ndim == 2:
        return image
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.shape[2] == 3 else cv2.COLOR_BGRA2RGBA, dst=image)


_DECODERS: dict[str, Callable[[bytes], np.ndarray]] = {
    "NdarrayCodec": _npy,
    "CompressedNdarrayCodec": _npz,
    IMAGE: _image,
}
