"""A checkpoint's preprocessor inside a job. It brings Ray's types with it, but needs no cluster."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from ray_torchsource._columns.builder import Columns
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.joining import concat
from ray_torchsource._ray.blocks.ray_types import to_block


class MovedRowsError(ValueError):
    """No row is at fault, so the job ends."""


def preprocess(
    transforms: Sequence[Callable[[pa.Table], Iterable[pa.Table]]], columns: Columns, *, keeps_rows: bool
) -> list[dict[str, Any]]:
    """With `keeps_rows`, the keys go by position, so each row has to stay where it was."""
    block = to_block(columns)
    tables: Iterable[pa.Table] = [block]
    for transform in transforms:
        tables = chain.from_iterable(map(transform, tables))
    table = concat(tables)
    if keeps_rows and (table.num_rows != block.num_rows or _is_reordered(block, table)):
        raise MovedRowsError(
            "The preprocessor drops, adds or reorders rows, so they cannot be matched to their keys. "
            "Pass key= a column that it keeps; index_column adds one."
        )
    return as_samples(table)


def as_samples(table: pa.Table) -> list[dict[str, Any]]:
    """Each row as a dict, in which arrays are tensors."""
    batch = to_batch(table, "torch")
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def _is_reordered(before: pa.Table, after: pa.Table) -> bool:
    return any(
        not before[name].equals(after[name]) and before[name].sort().equals(after[name].sort())
        for name in {*before.column_names} & {*after.column_names}
        if before[name].type == after[name].type and before[name].type in (pa.int64(), pa.string())
    )
