"""Our own way to collate, for a job without a `collate_fn`. Its rows are in the samples' order."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ray_torchsource._columns.tensors import as_array, as_tensor, is_image_class, is_numeric
from ray_torchsource._core.tree import children
from ray_torchsource._scoring.inputs import Batch

_NUMBERS = (int, float, np.number, np.bool_)


def has_fields(sample: Any) -> bool:
    """Whether it is a sequence of fields. A list of numbers is one value."""
    return isinstance(sample, tuple | list) and not _is_numbers(sample)


class _Fields(list[Any]):
    """A list with a field in each entry, where an ordinary one has a row."""


class Unstacked(list[Any]):
    """A batch's samples as they are, for a model that collates them itself."""


def stack_samples(samples: Sequence[Any], *, like_torch: bool) -> Any:
    """As torch's default, but what cannot be stacked stays a list.

    Unless it is to be `like_torch`, a list inside a sample is one value, and not a field in each entry.
    """
    if not has_fields(samples[0]):
        return _stacked(samples, like_torch)
    fields = [_stacked(values, like_torch) for values in zip(*samples, strict=True)]
    return getattr(type(samples[0]), "_make", list)(fields)


def _is_numbers(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) <= {int, float}


def _stacked(values: Sequence[Any], like_torch: bool = False) -> Any:
    first = values[0]
    classes = set(map(type, values))
    if type(None) in classes:
        return list(values)
    if all(issubclass(cls, _NUMBERS) for cls in classes):
        return torch.from_numpy(np.array(values))
    if not isinstance(first, tuple | list) and children(first) is not None:
        rows = [dict(children(value) or ()) for value in values]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: _stacked([row.get(name) for row in rows], like_torch) for name in names}
    if like_torch and classes <= {list, tuple} and len(set(map(len, values))) == 1:
        return _Fields(_stacked(entries, like_torch) for entries in zip(*values, strict=True))
    if is_image_class(type(first)) or (isinstance(first, np.ndarray) and is_numeric(first.dtype)):
        values = [as_tensor(as_array(value)) for value in values]
    elif classes == {list} and all(map(_is_numbers, values)):
        values = [torch.from_numpy(np.array(value)) for value in values]
    are_tensors = all(issubclass(cls, torch.Tensor) for cls in set(map(type, values)))
    return torch.stack(list(values)) if are_tensors and _fit_together(values) else list(values)


def _fit_together(tensors: Sequence[torch.Tensor]) -> bool:
    # One float64 would widen its whole batch, whose other rows would then fail with it.
    floats = [dtype for dtype in set(map(attrgetter("dtype"), tensors)) if dtype.is_floating_point]
    return len(floats) <= 1 and len(set(map(attrgetter("shape"), tensors))) == 1


def restacked(batch: Batch, start: int, stop: int) -> Batch:
    """The batch that `stack_samples` gives for some of the samples of this one."""

    def cut(field: Any) -> Any:
        if isinstance(field, dict):
            return {name: cut(inner) for name, inner in field.items()}
        if isinstance(field, Unstacked):
            return Unstacked(field[start:stop])
        if isinstance(field, _Fields):
            return _Fields(map(cut, field))
        return _stacked(field[start:stop]) if isinstance(field, list) else field[start:stop]

    if batch.names is None:
        value = cut(batch.value)
    else:
        value = getattr(type(batch.value), "_make", list)(map(cut, batch.value))
    return replace(batch, value=value, rows=stop - start)


def shape_changes(batch: Batch) -> list[int]:
    """The rows whose tensors differ in shape or dtype from those of the row before."""
    fields = [batch.value] if batch.names is None else list(batch.value)
    changes: set[int] = set()
    while fields:
        field = fields.pop()
        if isinstance(field, dict):
            fields += field.values()
        elif isinstance(field, _Fields):
            fields += field
        elif isinstance(field, list):
            shapes = [(getattr(row, "shape", None), getattr(row, "dtype", None)) for row in field]
            changes.update(row for row in range(1, len(shapes)) if shapes[row] != shapes[row - 1])
    return sorted(changes)
