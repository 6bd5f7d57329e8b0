"""A fingerprint of a block's rows, to tell whether a replay gave the same ones."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ray_torchsource._blocks.ray_types import plain_column
from ray_torchsource._columns import PickledType, as_array, decode, is_list, offsets_of, value_dtype

_OBJECT_DEPTH = 8


def digest(block: pa.Table) -> bytes:
    """Equal for equal rows in any process, however they are chunked or sliced."""
    total = hashlib.blake2b(digest_size=16)
    for name, column in zip(block.column_names, block.columns, strict=True):
        total.update(repr((name, len(column))).encode())
        # This guards against accidents only, and CRC-32 is several times faster than a real hash.
        for piece in _pieces(plain_column(column)):
            total.update(zlib.crc32(piece).to_bytes(4, "little"))
    return total.digest()


def _pieces(array: pa.Array) -> Iterator[Any]:
    if array.null_count:
        yield np.asarray(array.is_valid())
        array = array.drop_null()
    type_ = array.type
    if not len(array):
        return
    if isinstance(type_, PickledType):
        for value in decode(array):
            yield from _object_pieces(value, _OBJECT_DEPTH)
    elif isinstance(type_, pa.BaseExtensionType):
        yield from _pieces(array.storage)
    elif pa.types.is_struct(type_):
        for name, child in zip(type_.names, array.flatten(), strict=True):
            yield name.encode()
            yield from _pieces(child)
    elif is_list(type_):
        yield offsets_of(array)
        yield from _pieces(array.flatten())
    elif value_dtype(type_) is not None:
        yield str(type_).encode()
        yield array.to_numpy(zero_copy_only=False)
    elif type_ in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        yield pc.binary_length(array).cast(pa.int64()).to_numpy()
        _, offsets, data = (binary := array.cast(pa.large_binary())).buffers()
        bounds = np.frombuffer(offsets, np.int64, len(binary) + 1, 8 * binary.offset)
        yield data[bounds[0] : bounds[-1]] if data else b""
    else:
        yield repr(array.to_pylist()).encode()


def _object_pieces(value: Any, depth: int) -> Iterator[Any]:
    """An object's contents. Its pickle will not do, since that holds addresses and the order of sets."""
    yield type(value).__name__.encode()
    if isinstance(value, str | bytes | int | float | complex | np.generic):
        yield ascii(value).encode()
    elif isinstance(value, torch.Tensor | np.ndarray):
        try:
            array = as_array(value)
        except TypeError:
            return
        yield repr(array.shape).encode()
        yield b"" if array.dtype.hasobject else array.tobytes()
    elif depth:
        if isinstance(value, Mapping):
            # Keys may have come out of a set, so their order does not count.
            yield repr(sorted(_checksum(item, depth - 1) for item in value.items())).encode()
        elif isinstance(value, set | frozenset):
            yield repr(sorted(_checksum(item, depth - 1) for item in value)).encode()
        elif isinstance(value, list | tuple):
            for item in value:
                yield from _object_pieces(item, depth - 1)
        elif hasattr(value, "__dict__") and not callable(value):
            yield from _object_pieces(vars(value), depth - 1)


def _checksum(value: Any, depth: int) -> int:
    return zlib.crc32(b"".join(_object_pieces(value, depth)))
