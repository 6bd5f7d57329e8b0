"""The fast consumer: a Ray dataset as batches of torch tensors."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource import _blocks
from ray_torchsource._checks import whole_number
from ray_torchsource._device import prefetch_to_device, resolve_device
from ray_torchsource._nested import to_device
from ray_torchsource._ray_compat import records_rows_seen

__all__ = ["iter_torch_batches"]

Dtypes = torch.dtype | Mapping[str, torch.dtype] | None
Batch = dict[str, Any]


def iter_torch_batches(
    data: Any,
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
        batch_size: Rows in each batch but the last. None gives each block whole.
        dtypes: A dtype for all tensors, or for the columns that it names.
        device: Where the tensors go. "auto" is this process's CUDA device if it has one, and else the CPU.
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
    if not all(
        isinstance(d, torch.dtype) for d in (dtypes.values() if isinstance(dtypes, Mapping) else [dtypes])
    ):
        raise TypeError(f"dtypes must be a torch.dtype, or a dict of them by column, but got {dtypes!r}.")


@dataclass(frozen=True)
class _Batches:
    data: Any
    size: int | None
    dtypes: Dtypes
    device: torch.device
    drop_last: bool
    collate_fn: Callable[[dict[str, np.ndarray]], Any] | None

    def __iter__(self) -> Iterator[Any]:
        batches = self._on_cpu()
        if self.device.type == "cpu":
            return batches
        if records_rows_seen(self.data):  # A batch that was read ahead would count as seen too.
            return (to_device(batch, self.device) for batch in batches)
        return prefetch_to_device(batches, self.device)

    def _on_cpu(self) -> Iterator[Any]:
        # Ray Train's mid-epoch checkpoints count whatever Ray has handed over as seen, so there Ray cuts.
        size = self.size if records_rows_seen(self.data) else None
        blocks = self.data.iter_batches(batch_size=size, batch_format="pyarrow")
        for batch in _cut(blocks, self.size, self.drop_last, as_tensors=self.collate_fn is None):
            if self.collate_fn is not None:
                yield self.collate_fn(batch)
            else:
                yield batch if self.dtypes is None else _cast(batch, self.dtypes)


def _cut(
    blocks: Iterable[pa.Table], size: int | None, drop_last: bool, *, as_tensors: bool
) -> Iterator[Batch]:
    """Slices each block, and fills the batch that its tail leaves short from the blocks that follow."""
    batch_format = "torch" if as_tensors else "numpy"
    tail: list[pa.Table] = []
    for block in blocks:
        if not block.num_rows:
            continue
        step = size or block.num_rows
        start = 0
        if tail:
            missing = step - sum(piece.num_rows for piece in tail)
            tail.append(block.slice(0, missing))
            if block.num_rows < missing:
                continue
            yield _blocks.to_batch(_blocks.concat(tail), batch_format)
            tail, start = [], missing
        stop = block.num_rows - (block.num_rows - start) % step
        if start < stop:
            slicers = {name: _slicer(block[name], as_tensors) for name in block.column_names}
            for first in range(start, stop, step):
                yield {name: take(first, first + step) for name, take in slicers.items()}
        if stop < block.num_rows:
            tail.append(block.slice(stop))
    if tail and not drop_last:
        yield _blocks.to_batch(_blocks.concat(tail), batch_format)


def _slicer(column: pa.ChunkedArray, as_tensors: bool) -> Callable[[int, int], Any]:
    """A function that copies a range of the column's rows."""
    convert = _blocks.to_torch if as_tensors else _blocks.to_numpy
    views: list[Any] = [_blocks.dense_view(chunk) for chunk in column.chunks]
    if any(view is None for view in views):
        return lambda start, stop: convert(column.slice(start, stop - start))
    ends = list(accumulate(map(len, views)))

    # Blocks are read-only shared memory. A copy of the whole block would fault in fresh pages, while
    # copies of a batch's size reuse the memory of the batches before.
    def take(start: int, stop: int) -> Any:
        chunk = bisect_right(ends, start)
        if stop > ends[chunk]:
            return convert(column.slice(start, stop - start))
        first = ends[chunk] - len(views[chunk])
        rows = views[chunk][start - first : stop - first].copy()
        return torch.from_numpy(rows) if as_tensors else rows

    return take


def _cast(batch: Batch, dtypes: torch.dtype | Mapping[str, torch.dtype]) -> Batch:
    by_column = dtypes if isinstance(dtypes, Mapping) else dict.fromkeys(batch, dtypes)
    for name, dtype in by_column.items():
        if name not in batch:
            raise ValueError(f"dtypes names the column {name!r}, but the data has {list(batch)}.")
        batch[name] = _with_dtype(batch[name], dtype)
    return batch


def _with_dtype(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype)
    if type(value) is dict:
        return {key: _with_dtype(item, dtype) for key, item in value.items()}
    return type(value)(_with_dtype(item, dtype) for item in value) if type(value) in (list, tuple) else value
