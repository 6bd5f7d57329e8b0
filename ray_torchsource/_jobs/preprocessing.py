"""A checkpoint's preprocessor inside a job. It brings Ray's types with it, but needs no cluster."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.joining import concat
from ray_torchsource._ray.blocks.ray_types import to_block
from ray_torchsource._ray.preprocess.stages import Stage, start_all
from ray_torchsource._ray.preprocess.tracing import stayed_in_place
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._store.digests import digests_of_samples
from ray_torchsource._store.keys import Indices

_ROWS_REVERSED = 8
_TRIALS = 4  # In each worker. One batch may happen to hold nothing to sort by.


class MovedRowsError(ValueError):
    """No row is at fault, so the job ends."""


class Preprocessing:
    """With `keeps_rows`, the keys go by position, so each row has to stay where it was."""

    def __init__(self, stages: Sequence[Stage], options: ReadOptions, *, keeps_rows: bool) -> None:
        self._transform = start_all(stages)
        self._options = options
        self._keeps_rows = keeps_rows
        self._trials_left = _TRIALS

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
        table = self._transformed(block)
        if self._keeps_rows and self._has_moved_rows(block, table):
            raise MovedRowsError(
                "The preprocessor drops, adds or reorders rows, so they cannot be matched to their keys. "
                "Pass key= a column that it keeps; index_column adds one."
            )
        return as_samples(table)

    def _transformed(self, block: pa.Table) -> pa.Table:
        return concat(self._transform(block))

    def _has_moved_rows(self, before: pa.Table, after: pa.Table) -> bool:
        if after.num_rows != before.num_rows:
            return True
        if stayed_in_place(before, after):
            return False
        shared = set(before.column_names) & set(after.column_names)
        if any(_is_reordered(_digests(before, name), _digests(after, name)) for name in shared):
            return True
        if not self._trials_left:
            return False
        self._trials_left -= 1
        # No column shows where the rows went. If it sorts them, it also turns back a reversed batch.
        few = [before.slice(row, 1) for row in range(min(before.num_rows, _ROWS_REVERSED))]
        with RandomStream(0):
            forwards = _digests(self._transformed(concat(few)))
            backwards = _digests(self._transformed(concat(few[::-1])))
        return _is_reordered(forwards, backwards[::-1])


def as_samples(table: pa.Table) -> list[dict[str, Any]]:
    """Each row as a dict, in which arrays are tensors."""
    batch = to_batch(table, "torch")
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def _digests(table: pa.Table, column: str | None = None) -> list[int]:
    """Of each row, or of its value in one column."""
    return digests_of_samples(as_samples(table if column is None else table.select([column]))).tolist()


def _is_reordered(one: list[int], other: list[int]) -> bool:
    return one != other and sorted(one) == sorted(other)
