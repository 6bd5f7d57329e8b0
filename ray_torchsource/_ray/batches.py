"""The fast consumer: a Ray dataset as batches of torch tensors."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import torch
from ray.data import DataIterator, Dataset
from ray.exceptions import RayTaskError

from ray_torchsource._core.checks import whole_number
from ray_torchsource._core.device import prefetch_to_device, resolve_device
from ray_torchsource._core.tree import Dtypes, cast, check_dtypes, to_device
from ray_torchsource._ray.blocks.exporting import to_numpy, to_torch
from ray_torchsource._ray.blocks.joining import align
from ray_torchsource._ray.blocks.ray_types import dense_view
from ray_torchsource._ray.compat import WatchedShard, records_rows_seen
from ray_torchsource._ray.row_numbers import Numbers, split_numbers


def iter_torch_batches(
    data: Dataset | DataIterator,
    *,
    batch_size: int | None = 256,
    dtypes: Dtypes = None,
    device: str | torch.device | None = "auto",
    drop_last: bool = False,
    collate_fn: Callable[[dict[str, np.ndarray]], Any] | None = None,
) -> Iterable[Any]:
    """Batches of a Ray `Dataset` or `DataIterator`, as dicts of tensors that are safe to write to.

    Ragged columns, text and columns with nulls come as lists. Each loop over the result is a new pass.

    Args:
        data: The rows, from any source.
        batch_size: Rows in each batch but the last. None gives each block whole.
        dtypes: A dtype for all tensors, or for the columns that it names.
        device: Where the tensors go. "auto" is this process's GPU if it has one, and else the CPU.
        drop_last: Whether to leave out a short last batch.
        collate_fn: Makes the batch instead, from a dict of NumPy arrays.
    """
    if not hasattr(data, "iter_batches"):
        raise TypeError(
            f"data must be a Ray Dataset or DataIterator, but got {type(data).__name__}. "
            "Pass a PyTorch dataset through from_torch first."
        )
    size = None if batch_size is None else whole_number("batch_size", batch_size)
    _check_conversion(dtypes, collate_fn)
    return _Batches(data, size, dtypes, resolve_device(device), drop_last, collate_fn)


def _check_conversion(dtypes: Dtypes, collate_fn: object) -> None:
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be a function of a dict of NumPy arrays, but got {collate_fn!r}.")
    if dtypes is None:
        return
    if collate_fn is not None:
        raise ValueError("dtypes cannot be combined with collate_fn. Convert the tensors inside collate_fn.")
    check_dtypes("dtypes", dtypes)


@dataclass(frozen=True)
class _Batches:
    data: Dataset | DataIterator
    size: int | None
    dtypes: Dtypes
    device: torch.device
    drop_last: bool
    collate_fn: Callable[[dict[str, np.ndarray]], Any] | None

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.data, WatchedShard):
            return self._batches(self._tables(self.data), self.data)
        # Tables and device copies are read ahead, so each batch's row numbers wait until the loop takes it.
        shard = self.data.unwatched
        waiting: deque[Numbers | None] = deque()
        batches = self._batches(self._without_numbers(self._tables(shard), waiting), shard)
        return self.data.one_pass((waiting.popleft(), batch) for batch in batches)

    def _tables(self, data: Dataset | DataIterator) -> Iterator[pa.Table]:
        """The rows, in tables of whole batches."""
        # Ray Train's mid-epoch checkpoints count whatever Ray has handed over as seen, so there Ray cuts.
        size = self.size if records_rows_seen(data) else None
        # To prefetch a block from another node, Ray holds back the one before it until it is made.
        is_one_node = ray.is_initialized() and len(ray.nodes()) == 1
        tables = data.iter_batches(
            batch_size=size, batch_format="pyarrow", prefetch_batches=0 if is_one_node else 1
        )
        yield from align(_without_rays_frames(tables), self.size)

    def _without_numbers(
        self, tables: Iterable[pa.Table], waiting: deque[Numbers | None]
    ) -> Iterator[pa.Table]:
        """Moves the row numbers of each batch from the tables to `waiting`."""
        for numbered in tables:
            numbers, table = split_numbers(numbered)
            step = self.size or table.num_rows
            for start in range(0, table.num_rows, step):
                waiting.append(None if numbers is None else numbers[start : start + step])
            yield table

    def _batches(self, tables: Iterable[pa.Table], data: Dataset | DataIterator) -> Iterator[Any]:
        batches = self._on_cpu(tables)
        if self.device.type == "cpu":
            return batches
        if records_rows_seen(data):  # A batch that was read ahead would count as seen too.
            return (to_device(batch, self.device) for batch in batches)
        return prefetch_to_device(batches, self.device)

    def _on_cpu(self, tables: Iterable[pa.Table]) -> Iterator[Any]:
        for table in tables:
            step = self.size or table.num_rows
            if self.drop_last and table.num_rows < step:
                return
            names = table.column_names
            columns = (_cut(column, step, self.collate_fn is None) for column in table.columns)
            for values in zip(*columns, strict=True):
                batch = dict(zip(names, values, strict=True))
                if self.collate_fn is not None:
                    yield self.collate_fn(batch)
                else:
                    yield cast(batch, self.dtypes, "dtypes") if self.dtypes else batch


def _without_rays_frames(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """A worker's error has its own traceback. The dozens of frames that passed it on say nothing."""
    try:
        yield from tables
    except RayTaskError as error:
        raise error.with_traceback(None) from None


def _cut(column: pa.ChunkedArray, step: int, as_tensors: bool) -> Iterator[Any]:
    """Copies of each `step` rows.

    Blocks are read-only shared memory. A copy of the whole block would fault in fresh pages, while copies
    of a batch's size reuse the memory of the batches before.
    """
    convert, start, end = to_torch if as_tensors else to_numpy, 0, 0
    for chunk in column.chunks:
        view, first, end = dense_view(chunk), end, end + len(chunk)
        while start < end:
            if view is None or start + step > end:
                yield convert(column.slice(start, step))
            else:
                rows = view[start - first : start - first + step].copy()
                yield torch.from_numpy(rows) if as_tensors else rows
            start += step
