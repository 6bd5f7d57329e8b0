"""Pickling: of values that go to another process, and of those that Arrow cannot hold."""

import functools
import io
import logging
import math
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.types import PICKLED
from ray_torchsource._core.tree import is_dense

logger = logging.getLogger(__name__)

# NumPy pickles these several times as fast as torch does.
_IN_NUMPY = {torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64}
# A smaller array costs less to copy into the pickle than to handle by itself.
_LARGE_BYTES = 2**14


class NeverStored:
    """The base of a value that may go to another process, but not into a column. `refusal` says why."""

    __slots__ = ()
    refusal: ClassVar[str]


class Pickled(NamedTuple):
    """A pickled value whose large arrays and tensors lie beside the pickle, so that they are not copied in.

    Args:
        data: The pickle, as bytes or an array of them. It has all of the value but those arrays.
        buffers: The bytes of each array. At first they are views of the value's own memory.
    """

    data: Any
    buffers: list[np.ndarray]

    def load(self, *, pinned: bool = False) -> Any:
        """The value, with a copy of each buffer. `pinned` puts the copies where a GPU reads them fastest."""
        copies = []
        for buffer in self.buffers:
            copy = torch.empty(len(buffer), dtype=torch.uint8, pin_memory=pinned).numpy()
            copy[:] = buffer
            copies.append(copy)
        return Pickled(self.data, copies).load_in_place()

    def load_in_place(self) -> Any:
        """The value, whose large arrays are views of the buffers."""
        return pickle.loads(self.data, buffers=self.buffers)


def pickle_with_buffers(
    value: Any, *, room: float = math.inf, pickler: Callable[..., Any] | None = None
) -> Pickled:
    """Pickles a value for another process.

    Args:
        value: Anything that can be pickled.
        room: The most bytes that the buffers may have together. An array that does not fit is in the pickle.
        pickler: A subclass of `pickle.Pickler`, in place of ours.
    """
    buffers: list[np.ndarray] = []

    def stays_in_the_pickle(buffer: pickle.PickleBuffer) -> bool:
        nonlocal room
        content = buffer.raw()
        if not _LARGE_BYTES <= content.nbytes <= room:
            return True
        buffers.append(np.frombuffer(content, np.uint8))
        room -= content.nbytes
        return False

    file = io.BytesIO()
    pickler = pickler or _our_pickler()
    pickler(file, protocol=5, buffer_callback=stays_in_the_pickle).dump(value)
    return Pickled(file.getvalue(), buffers)


def dumps(value: Any, *, is_stored: bool = False) -> bytes:
    """A pickle that holds all of the value."""
    file = io.BytesIO()
    pickler = _our_pickler()(file, protocol=5)
    pickler.is_stored = is_stored
    pickler.dump(value)
    return file.getvalue()


def pickle_values(values: Iterable[Any]) -> pa.Array:
    pickles = [None if value is None else dumps(value, is_stored=True) for value in values]
    return PICKLED.wrap_array(pa.array(pickles, pa.large_binary()))


def _our_pickler() -> Any:
    # Under Ray, only its own pickler gets a class from the user's script back to the driver as that class.
    return _pickler_class(getattr(sys.modules.get("ray.cloudpickle"), "CloudPickler", pickle.Pickler))


@functools.cache
def _pickler_class(base: Any) -> Any:
    class Pickler(base):
        is_stored = False

        def reducer_override(self, value: Any) -> Any:
            if self.is_stored and isinstance(value, NeverStored):
                raise TypeError(value.refusal)
            # A view would take the whole of its storage along, in every row.
            if is_dense(value) and value.is_cpu and value.dtype in _IN_NUMPY and value.is_contiguous():
                return torch.from_numpy, (value.numpy(force=True),)
            if is_dense(value):
                return value.detach().clone().__reduce_ex__(5)
            inherited = getattr(super(), "reducer_override", None)
            return inherited(value) if inherited else NotImplemented

    return Pickler


@functools.cache
def warn_of_pickling(column: str, reason: str) -> None:
    logger.warning(
        "Column %r is pickled row by row, which is slow, and which ray.data.read_parquet refuses. It %s.",
        column,
        reason,
    )
