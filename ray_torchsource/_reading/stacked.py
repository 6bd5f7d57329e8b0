"""Reading many samples of a `TensorDataset` at once, through any `Subset` and `ConcatDataset` above it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ray_torchsource._core.tree import is_dense

# Gives each field of the samples at the indices, stacked.
Gather = Callable[[NDArray[np.int64]], list[torch.Tensor]]


def find_gather(dataset: Any) -> Gather | None:
    """Returns None unless torch's own `__getitem__` runs at every level."""
    getitem = getattr(type(dataset), "__getitem__", None)
    if getitem is TensorDataset.__getitem__:
        return _from_tensors(dataset.tensors)
    if getitem is Subset.__getitem__:
        return _from_subset(dataset)
    if getitem is ConcatDataset.__getitem__:
        return _from_parts(dataset)
    return None


def _from_tensors(tensors: tuple[torch.Tensor, ...]) -> Gather | None:
    if not tensors or not all(map(is_dense, tensors)):
        return None

    def gather(indices: NDArray[np.int64]) -> list[torch.Tensor]:
        if (
            len(indices)
            and 0 <= indices[0] <= indices[-1] < len(tensors[0])
            and np.all(np.diff(indices) == 1)
        ):
            return [tensor[int(indices[0]) : int(indices[-1]) + 1] for tensor in tensors]
        return [tensor[torch.from_numpy(indices)] for tensor in tensors]

    return gather


def _from_subset(subset: Any) -> Gather | None:
    inner = find_gather(subset.dataset)
    if inner is None:
        return None
    chosen, length = np.asarray(subset.indices), len(subset.dataset)
    # Odd indices take the slow path, which names the sample that fails.
    if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or np.any((chosen < -length) | (chosen >= length)):
        return None
    return lambda indices: inner(chosen[indices].astype(np.int64) % max(length, 1))


def _from_parts(whole: Any) -> Gather | None:
    parts = [found for part in whole.datasets if (found := find_gather(part))]
    if len(parts) < len(whole.datasets):
        return None
    empties = [part(np.empty(0, np.int64)) for part in parts]
    if len({tuple((field.dtype, field.shape) for field in fields) for fields in empties}) > 1:
        return None
    starts = np.array([0, *whole.cumulative_sizes])

    def gather(indices: NDArray[np.int64]) -> list[torch.Tensor]:
        owners = np.searchsorted(starts, indices, side="right") - 1
        numbers = np.unique(owners)
        if len(numbers) == 1:
            return parts[numbers[0]](indices - starts[numbers[0]])
        fields = [empty.new_empty((len(indices), *empty.shape[1:])) for empty in empties[0]]
        for number in numbers:
            rows = np.flatnonzero(owners == number)
            for field, values in zip(fields, parts[number](indices[rows] - starts[number]), strict=True):
                field[torch.from_numpy(rows)] = values
        return fields

    return gather
