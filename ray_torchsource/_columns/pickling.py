"""The last resort, for values that Arrow cannot hold."""

import functools
import io
import logging
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import torch

from ray_torchsource._columns.types import PICKLED
from ray_torchsource._core.tree import is_dense

logger = logging.getLogger(__name__)

# NumPy pickles these several times as fast as torch does.
_IN_NUMPY = {torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64}


def dumps(value: Any, buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    # Under Ray, only its own pickler gets a class from the user's script back to the driver as that class.
    kind = _pickler_class(getattr(sys.modules.get("ray.cloudpickle"), "CloudPickler", pickle.Pickler))
    kind(file := io.BytesIO(), protocol=5, buffer_callback=buffer_callback).dump(value)
    return file.getvalue()


def pickle_values(values: Iterable[Any]) -> pa.Array:
    pickles = [None if value is None else dumps(value) for value in values]
    return PICKLED.wrap_array(pa.array(pickles, pa.large_binary()))


@functools.cache
def _pickler_class(base: Any) -> Any:
    class Pickler(base):
        def reducer_override(self, value: Any) -> Any:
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
