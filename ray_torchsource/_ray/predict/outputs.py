"""Joining a predictor's outputs for the batches of one block into a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from ray_torchsource._columns.types import TensorType
from ray_torchsource._columns.unify import conform
from ray_torchsource._core.tree import summary
from ray_torchsource._ray.blocks.importing import from_batch
from ray_torchsource._ray.blocks.joining import concat
from ray_torchsource._ray.blocks.ray_types import plain_column, to_ray
from ray_torchsource._scoring.outputs import check_rows


def to_table(batches: Sequence[Any]) -> pa.Table:
    """One table of the outputs of several batches, each of which has named columns."""
    names = [list(_columns(batch)) for batch in batches]
    if other := next((each for each in names if set(each) != set(names[0])), None):
        raise ValueError(
            f"The model gave the outputs {names[0]} for one batch and {other} for another. "
            "Every batch needs the same ones."
        )
    if len(batches) > 1 and all(_stackable(batch, batches[0]) for batch in batches):
        # One conversion and one chunk for a block, rather than one for each batch.
        return from_batch({name: np.concatenate([batch[name] for batch in batches]) for name in names[0]})
    return concat([from_batch(_with_ragged_lists(batch)) for batch in batches])


def checked(output: Any, rows: int) -> Any:
    """Returns `output` as a batch with named columns, each of `rows` entries."""
    if isinstance(output, np.ndarray | torch.Tensor):
        output = {"predictions": output}
    if not isinstance(output, Mapping | pd.DataFrame | pa.Table) or not _columns(output):
        raise TypeError(
            f"A predictor must return an array, a dict of arrays or a DataFrame, but got {summary(output)}."
        )
    check_rows(_columns(output), rows)
    return dict(output) if isinstance(output, Mapping) else output


def rows_in(batch: Any) -> int:
    """Of outputs with named columns."""
    return len(next(iter(_columns(batch).values())))


def _columns(batch: Any) -> Mapping[str, Any]:
    if isinstance(batch, pa.Table):
        return dict(zip(batch.column_names, batch.columns, strict=True))
    return dict(batch.items())


def _with_ragged_lists(batch: Any) -> Any:
    """Rows that come as a list stay ragged where they happen to agree, so all files get one schema."""
    if not isinstance(batch, Mapping):
        return batch
    return {name: _ragged(name, rows) if isinstance(rows, list) else rows for name, rows in batch.items()}


def _ragged(name: str, rows: list[Any]) -> pa.Array:
    column = plain_column(from_batch({name: rows}).column(0))
    if isinstance(column.type, TensorType):
        column = conform(column, TensorType(column.type.dtype, (None,) * column.type.rank))
    return to_ray(column)


def _stackable(batch: Any, first: Any) -> bool:
    return isinstance(batch, dict) and all(
        isinstance(column, np.ndarray)
        and column.dtype.kind in "biuf"
        and (column.dtype, column.shape[1:]) == (first[name].dtype, first[name].shape[1:])
        for name, column in batch.items()
    )
