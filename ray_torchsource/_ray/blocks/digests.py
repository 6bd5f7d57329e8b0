"""A fingerprint of a block's rows, to tell whether a replay gave the same ones."""

import hashlib
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.types import PickledType, is_list, is_number, offsets_of
from ray_torchsource._core.fingerprint import checksum
from ray_torchsource._ray.blocks.ray_types import plain_column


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
        yield np.array([checksum(value) for value in decode(array)])
    elif isinstance(type_, pa.BaseExtensionType):
        yield from _pieces(array.storage)
    elif pa.types.is_struct(type_):
        for name, child in zip(type_.names, array.flatten(), strict=True):
            yield name.encode()
            yield from _pieces(child)
    elif is_list(type_):
        yield offsets_of(array)
        yield from _pieces(array.flatten())
    elif is_number(type_):
        yield str(type_).encode()
        yield array.to_numpy(zero_copy_only=False)
    elif type_ in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        yield pc.binary_length(array).cast(pa.int64()).to_numpy()
        _, offsets, data = (binary := array.cast(pa.large_binary())).buffers()
        bounds = np.frombuffer(offsets, np.int64, len(binary) + 1, 8 * binary.offset)
        yield data[bounds[0] : bounds[-1]] if data else b""
    else:
        yield repr(array.to_pylist()).encode()
