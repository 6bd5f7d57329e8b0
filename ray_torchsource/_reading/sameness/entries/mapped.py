"""Telling an array in memory from one that is a mapped file, which may be far too large to read."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_SMALL_BYTES = 32 * 2**20  # Reading this much takes a moment, wherever it lies.
_MEMORY = ("/dev/shm/", "/dev/zero", "/memfd:")


def is_mapped(array: NDArray[Any]) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap):
        return True
    return array.nbytes > _SMALL_BYTES and _lies_in_a_file(array.ctypes.data)


def is_large_and_mapped(column: pa.ChunkedArray) -> bool:
    if column.get_total_buffer_size() <= _SMALL_BYTES:
        return False
    buffers = [buffer for chunk in column.chunks for buffer in chunk.buffers() if buffer is not None]
    return _lies_in_a_file(max(buffers, key=len).address)


def _lies_in_a_file(address: int) -> bool:
    """Tensors and Arrow's buffers do not say so themselves. True where the system does not either."""
    try:
        regions = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return True
    for region in regions:
        span, *_, path = region.split(maxsplit=5)
        start, _, stop = span.partition("-")
        if int(start, 16) <= address < int(stop, 16):
            return path.startswith("/") and not path.startswith(_MEMORY)
    return True
