"""Calling a graph that was exported for one batch size with a batch of any size."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ray_torchsource._core.tree import map_values
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.outputs import check_rows


def in_batches_of(size: int | None, call: Callable[[Batch], Any], batch: Batch) -> Any:
    """The output of `call` for all rows. The last call is filled up with copies of the last row."""
    if size is None or size == batch.rows:
        return call(batch)
    outputs = []
    for start in range(0, batch.rows, size):
        rows = [min(row, batch.rows - 1) for row in range(start, start + size)]
        outputs.append(call(replace(batch, value=_taken(batch, rows), rows=size)))
    return _joined(outputs, size, batch.rows)


def _taken(batch: Batch, rows: list[int]) -> Any:
    def take(field: Any) -> Any:
        if isinstance(field, torch.Tensor) and field.shape[:1] == (batch.rows,):
            return field[rows]
        if isinstance(field, list) and len(field) == batch.rows:
            return [field[row] for row in rows]
        return map_values(take, field) if isinstance(field, Mapping) else field

    return take(batch.value) if batch.names is None else [take(field) for field in batch.value]


def _joined(parts: list[Any], size: int, rows: int) -> Any:
    """One output from those of several calls, without the rows that filled up the last."""
    first = parts[0]
    if isinstance(first, Mapping):
        joined_fields = {name: _joined([part[name] for part in parts], size, rows) for name in first}
        return type(first)(**joined_fields)
    if isinstance(first, tuple):
        fields = [_joined(list(field), size, rows) for field in zip(*parts, strict=True)]
        return getattr(type(first), "_make", tuple)(fields)
    if not isinstance(first, list | torch.Tensor | np.ndarray):
        return first
    if size == 1 and not isinstance(first, list):  # A squeeze() may have taken the batch dimension.
        parts = [part if part.shape[:1] == (1,) else part[None] for part in parts]
    for part in parts:
        check_rows({"its output": part}, size)
    if isinstance(first, list):
        return [row for part in parts for row in part][:rows]
    joined = torch.cat(parts) if isinstance(first, torch.Tensor) else np.concatenate(parts)
    return joined[:rows]
