"""The fast path: tensors of one dtype and shape, copied straight into the block's memory."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from operator import attrgetter, countOf
from typing import Any

import numpy as np
import torch

from ray_torchsource._columns.tensors import as_array, is_image_class, is_numeric

_DTYPE = attrgetter("dtype")
_SHAPE = attrgetter("shape")
# The block being built, the two or three that Ray gathers into one of its own, and the two before those.
_KEPT_BUFFERS = 6
_RECYCLED_BYTES = range(4 * 2**20, 72 * 2**20)


def as_arrays(values: Sequence[Any]) -> Sequence[np.ndarray] | None:
    """The values in NumPy, if they are all tensors, arrays or images of one numeric dtype and one shape."""
    classes = set(map(type, values))
    if not all(cls is np.ndarray or issubclass(cls, torch.Tensor) or is_image_class(cls) for cls in classes):
        return None
    try:
        arrays = values if classes == {np.ndarray} else list(map(as_array, values))
    except TypeError:
        return None
    dtype = arrays[0].dtype
    if is_numeric(dtype) and dtype.isnative and set(map(_DTYPE, arrays)) == {dtype}:
        return arrays if len(set(map(_SHAPE, arrays))) == 1 else None
    return None


class Recycler:
    """Lends out again the memory of blocks that nothing refers to any more.

    The system clears each fresh page, which costs about as much as filling it.
    """

    def __init__(self) -> None:
        self._lent: deque[tuple[np.ndarray, weakref.ref[np.ndarray]]] = deque(maxlen=_KEPT_BUFFERS)
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        count = math.prod(shape)
        nbytes = count * dtype.itemsize
        if nbytes not in _RECYCLED_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            memory = self._free(nbytes)
            # Through a memoryview, so that every view has `loan` as its base and keeps it alive.
            loan = np.frombuffer(memory.data, dtype, count)
            self._lent.append((memory, weakref.ref(loan)))
        return loan.reshape(shape)

    def _free(self, nbytes: int) -> np.ndarray:
        for position, (memory, loan) in enumerate(self._lent):
            if loan() is None and len(memory) >= nbytes:
                del self._lent[position]
                return memory
        return np.empty(nbytes, np.uint8)


# One for the process, so that a worker's next task starts on memory that is already mapped.
MEMORY = Recycler()


class DenseBuffer:
    """Rows of `array`, filled from the start."""

    def __init__(self, array: np.ndarray) -> None:
        self.dtype = array.dtype
        self.shape = array.shape[1:]
        self.rows = 0
        self.row_bytes = array[:1].nbytes
        self._array = array
        self._torch_dtype = torch.from_numpy(np.empty(0, array.dtype.name)).dtype

    @property
    def room(self) -> int:
        return len(self._array) - self.rows

    def filled(self) -> np.ndarray:
        return self._array[: self.rows]

    def write_tensors(self, values: Sequence[Any]) -> bool:
        """Copies plain tensors that fit, and says whether they did. They count once `rows` is raised."""
        # torch.stack promotes dtypes and resizes `out` in silence, but does compare the shapes.
        if (
            len(values) > self.room
            or countOf(map(type, values), torch.Tensor) < len(values)
            or [value.dtype for value in values].count(self._torch_dtype) < len(values)
        ):
            return False
        try:
            # NumPy copies a permuted image in half of torch's time.
            permuted_bytes = self.dtype.itemsize == 1 and not values[0].is_contiguous()
            if permuted_bytes or values[0].shape != self.shape:
                return False
            out = torch.from_numpy(self._array[self.rows : self.rows + len(values)])
            with torch.inference_mode():  # Autograd would look at each of them.
                torch.stack(values, out=out)  # type: ignore[arg-type]
        except RuntimeError:
            return False
        return True

    def write_arrays(self, arrays: Sequence[np.ndarray]) -> None:
        """Copies what `as_arrays` gave. They count once `rows` is raised."""
        out = self._array[self.rows : self.rows + len(arrays)]
        if self.shape:
            np.concatenate(arrays, out=out.reshape(len(arrays) * self.shape[0], *self.shape[1:]))
        else:
            out[:] = arrays
