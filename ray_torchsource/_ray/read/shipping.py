"""Sending a dataset object through the object store, once."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import ray
import torch
from ray.cloudpickle import CloudPickler

from ray_torchsource._columns.pickling import Pickled, pickle_with_buffers
from ray_torchsource._core.torch_compat.workers import as_the_only_worker
from ray_torchsource._ray.session import ensure_ray
from ray_torchsource._reading.stacked import find_gather


class UnpicklableError(TypeError):
    """The dataset, the model or a function cannot leave this process."""


class ShippedDataset:
    """A factory that gives a new copy of `dataset` on any node, on which `worker_init_fn` has run."""

    is_snapshot = True

    def __init__(self, dataset: Any, worker_init_fn: Callable[[int], None] | None = None) -> None:
        try:
            # In one pickle, since only then do the functions of a script share their globals.
            data, buffers = pickle_with_buffers((dataset, worker_init_fn), pickler=_Pickler)
        except Exception as error:
            raise UnpicklableError(
                f"This {type(dataset).__name__} cannot be pickled ({error}). To read it on the workers, "
                "pass a function that builds it, as in from_torch(lambda: MyDataset(...))."
            ) from error
        ensure_ray()
        # Ray would copy bytes for each reader, and shares an array.
        self._pickled = ray.put(Pickled(np.frombuffer(data, np.uint8), buffers))
        # A user's __getitem__ may write to its data, so only plain tensors are read in shared memory.
        self._shared = find_gather(dataset) is not None and worker_init_fn is None

    def __call__(self) -> Any:
        pickled = ray.get(self._pickled)
        dataset, worker_init_fn = pickled.load_in_place() if self._shared else pickled.load()
        if worker_init_fn is not None:
            with as_the_only_worker(dataset):
                worker_init_fn(0)
        return dataset


class _Pickler(CloudPickler):
    """Torch pickles a view with its whole storage, and as bytes that every reader must copy."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_quantized:
            return super().reducer_override(value)
        if type(value) is torch.Tensor and value.is_cpu and not value.requires_grad and not vars(value):
            flat = value.resolve_conj().resolve_neg().reshape(-1)
            flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
            return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, value.shape)
        if value.untyped_storage().nbytes() > value.nbytes:
            compact = value.detach().clone()
            vars(compact).update(vars(value))
            return compact.__reduce_ex__(5)
        return NotImplemented


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(data).view(dtype).reshape(shape)
