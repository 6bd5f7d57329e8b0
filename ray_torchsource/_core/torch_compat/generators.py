"""The state of Python's and NumPy's global generators."""

import ctypes
import pickle
import random
import struct
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.random import get_bit_generator  # type: ignore[attr-defined]

# The public ways to copy Python's and NumPy's generators take a tenth of a cheap batch's time, so we
# go to their memory, once it has proved to hold what the public ways give.
# A Mersenne Twister is 624 words and a position.
_TWISTER = ctypes.c_uint32 * 625
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]


def _memory(address: int, words: tuple[int, ...]) -> memoryview | None:
    found = _TWISTER.from_address(address)
    return memoryview(found).cast("B") if tuple(found) == words else None


def _python_memory() -> memoryview | None:
    if type(_PYTHON).__basicsize__ < object.__basicsize__ + ctypes.sizeof(_TWISTER):
        return None
    *words, position = _PYTHON.getstate()[1]
    return _memory(id(_PYTHON) + object.__basicsize__, (position, *words))


@lru_cache(maxsize=4)  # It also keeps the memory's owner alive.
def _numpy_memory(bits: Any) -> memoryview | None:
    if type(bits) is not np.random.MT19937:
        return None
    state = bits.state["state"]
    return _memory(bits.ctypes.state_address, (*state["key"].tolist(), state["pos"]))


def _spare_normal_memory() -> memoryview | None:
    """Where NumPy's global RandomState keeps a flag and a spare draw. A marked twin shows the offset."""
    twin: Any = np.random.RandomState(0)
    twin.set_state((*twin.get_state()[:3], 1, 0.123))
    layout, owner = struct.Struct("id"), np.random.rand.__self__  # type: ignore[attr-defined]
    image = ctypes.string_at(id(twin), type(twin).__basicsize__)
    for offset in range(0, len(image) - layout.size + 1, 8):
        if type(owner) is type(twin) and layout.unpack_from(image, offset) == (1, 0.123):
            return memoryview((ctypes.c_uint8 * layout.size).from_address(id(owner) + offset)).cast("B")
    return None


_PYTHON_MEMORY, _SPARE_NORMAL = _python_memory(), _spare_normal_memory()


def python_state() -> Any:
    return random.getstate() if _PYTHON_MEMORY is None else (_PYTHON_MEMORY.tobytes(), _PYTHON.gauss_next)


def set_python_state(state: Any) -> None:
    if _PYTHON_MEMORY is None:
        random.setstate(state)
    else:
        _PYTHON_MEMORY[:], _PYTHON.gauss_next = state


def numpy_state() -> Any:
    if _SPARE_NORMAL is None or (memory := _numpy_memory(get_bit_generator())) is None:
        return pickle.dumps(np.random.get_state(legacy=False))
    return memory.tobytes(), _SPARE_NORMAL.tobytes()


def set_numpy_state(state: Any) -> None:
    if _SPARE_NORMAL is None or (memory := _numpy_memory(get_bit_generator())) is None:
        np.random.set_state(pickle.loads(state))
    else:
        memory[:], _SPARE_NORMAL[:] = state
