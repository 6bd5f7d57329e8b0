"""A checkpoint's preprocessor inside a job. It brings Ray's types with it, but needs no cluster."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._datasets.options import ReadOptions
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.joining import concat
from ray_torchsource._ray.blocks.ray_types import to_block
from ray_torchsource._ray.preprocess.stages import Stage
from ray_torchsource._store.keys import Indices


class MovedRowsError(ValueError):
    """No row is at fault, so the job ends."""


class Preprocessing:
    """With `keeps_rows`, the keys go by position, so each row has to stay where it was."""

    def __init__(self, stages: Sequence[Stage], options: ReadOptions, *, keeps_rows: bool) -> None:
        self._transforms = [stage.start() for stage in stages]
        self._options = options
        self._keeps_rows = keeps_rows

    def runs(
        self, samples: list[Any], indices: Indices, rows: range | None = None
    ) -> Iterator[tuple[range, list[Any] | Exception]]:
        """Runs of rows, each with the samples that it becomes. A bad row comes alone, with its error."""
        rows = range(len(samples)) if rows is None else rows
        if not rows:
            return
        try:
            made = self._made_of(samples[rows.start : rows.stop], indices[rows.start : rows.stop])
        except (MovedRowsError, MemoryError):
            raise
        except Exception as error:
            if len(rows) == 1:
                yield rows, error
            else:
                yield from self.runs(samples, indices, rows[: len(rows) // 2])
                yield from self.runs(samples, indices, rows[len(rows) // 2 :])
        else:
            yield rows, made

    def _made_of(self, samples: list[Any], indices: Indices) -> list[dict[str, Any]]:
        options = self._options
        builder = BlockBuilder(
            column_names=options.column_names, unpack=options.unpack, index_column=options.index_column
        )
        builder.add(samples, indices)
        block = to_block(builder.finish())
        tables: Iterable[pa.Table] = [block]
        for transform in self._transforms:
            tables = chain.from_iterable(map(transform, tables))
        table = concat(tables)
        if self._keeps_rows and (table.num_rows != block.num_rows or _is_reordered(block, table)):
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
