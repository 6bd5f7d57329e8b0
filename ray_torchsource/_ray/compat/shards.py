"""A training worker's shard of a dataset, which tells what it hands to the training loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import DataContext, DataIterator, Schema
from ray.data._internal.block_batching.interfaces import FinalizedData
from ray.data.block import BlockAccessor, _apply_batch_format
from ray.data.iterator import _IterableFromIterator

from ray_torchsource._ray.row_numbers import COLUMN, Numbers, split_numbers

# A batch or a row, after its row numbers. Data that is not numbered has None.
Numbered = tuple[Numbers | None, Any]


class WatchedShard(DataIterator):
    """Ray's shard, without the hidden column of row numbers.

    Each batch keeps its numbers beside it through Ray's threads and buffers. So what was only read ahead
    never counts as seen.

    Args:
        unwatched: Ray's own shard, whose rows may have the hidden column.
        one_pass: Yields each batch of a pass to the loop, and notes its numbers as it does.
    """

    def __init__(
        self, unwatched: DataIterator, one_pass: Callable[[Iterable[Numbered]], Iterator[Any]]
    ) -> None:
        self.unwatched = unwatched
        self.one_pass = one_pass

    def __repr__(self) -> str:
        return repr(self.unwatched)

    def __getattr__(self, name: str) -> Any:
        if name == "unwatched":  # While this is being unpickled.
            raise AttributeError(name)
        return getattr(self.unwatched, name)

    def _iter_batches(
        self,
        *,
        batch_format: str | None = "default",
        _collate_fn: Callable[[Any], Any] | None = None,
        _finalize_fn: Callable[[Any], FinalizedData] | None = None,
        **options: Any,
    ) -> Iterable[Any]:
        """Ray's `iter_batches` and `iter_torch_batches` both call this."""
        batches = self.unwatched._iter_batches(
            batch_format=None,
            _collate_fn=partial(_collated, _apply_batch_format(batch_format), _collate_fn),
            _finalize_fn=partial(_finalized, _finalize_fn),
            **options,
        )
        return _IterableFromIterator(lambda: self.one_pass(batches))

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        rows = self.unwatched.iter_rows()
        return _IterableFromIterator(lambda: self.one_pass(map(_numbered_row, rows)))

    def materialize(self) -> Any:
        """A whole pass, handed over at once."""
        (data,) = self.one_pass([(None, self.unwatched.materialize())])
        schema = data.schema()
        if schema is None or COLUMN not in schema.names:
            return data
        return data.drop_columns([COLUMN]).materialize()

    def schema(self) -> Schema | None:
        schema = self.unwatched.schema()
        if schema is None or COLUMN not in schema.names:
            return schema
        fields = schema.base_schema
        return Schema(fields.remove(fields.get_field_index(COLUMN)))

    def state_dict(self) -> dict[str, Any]:
        """That of Ray's own data checkpoints."""
        return self.unwatched.state_dict()

    def stats(self) -> str:
        return self.unwatched.stats()

    def get_context(self) -> DataContext:
        return self.unwatched.get_context()

    def _to_ref_bundle_iterator(self) -> Any:
        return self.unwatched._to_ref_bundle_iterator()


def repeat_last_pass(shard: DataIterator, epoch: int) -> None:
    """Makes the next pass `epoch` once more. All workers that share the dataset must call this."""
    if not hasattr(shard, "_coord_actor"):
        shard.get_context()._execution_idx = epoch
    elif shard._output_split_idx == 0:
        ray.get(shard._coord_actor.__ray_call__.remote(_uncount_pass))


def _uncount_pass(coordinator: Any) -> None:
    # The last pass may still be running. Ray counts it before it starts the next.
    coordinator._base_dataset.context._execution_idx -= 1


def _collated(batch_format: str | None, collate: Callable[[Any], Any] | None, block: Any) -> Numbered:
    numbers = None
    if isinstance(block, pa.Table):
        numbers, block = split_numbers(block)
    batch = BlockAccessor.for_block(block).to_batch_format(batch_format)
    return numbers, batch if collate is None else collate(batch)


def _finalized(finalize: Callable[[Any], FinalizedData] | None, numbered: Numbered) -> FinalizedData:
    if finalize is None:
        return FinalizedData(data=numbered)
    numbers, batch = numbered
    finalized = finalize(batch)
    return replace(finalized, data=(numbers, finalized.data))


def _numbered_row(row: dict[str, Any]) -> Numbered:
    if COLUMN not in row:
        return None, row
    return np.array([row.pop(COLUMN)]), row
