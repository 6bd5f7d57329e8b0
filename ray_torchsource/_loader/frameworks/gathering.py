"""Gathering the ranks' results of one step, where their batches may differ in size or hold repeats."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ray_torchsource._loader.ranks import Ranks


class Share(NamedTuple):
    """One rank's current batch."""

    size: int
    repeated: int
    full_size: int | None  # The loader's batch size.
    indices: list[int] | None  # Given where the rows are to be put in their order.

    def kept(self, rows: int) -> int:
        """How many of a result's first `rows` count.

        A result has a row for each sample, or `loss.repeat(batch_size)` rows, or describes the whole batch.
        """
        new = self.size - self.repeated
        if rows in (self.size, self.full_size):
            return min(new, rows)
        return rows if new or not self.size else 0


def trimmed(result: Any, share: Share) -> Any:
    """The result of a process that is alone, without the rows that do not count."""
    has_rows = isinstance(result, list) or (isinstance(result, torch.Tensor) and result.ndim > 0)
    return result[: share.kept(len(result))] if has_rows else result


def gathered_tensor(tensor: torch.Tensor, share: Share | None, ranks: Ranks) -> torch.Tensor:
    """The ranks' rows, end to end. With a `share`, repeats are left out."""
    if share is None and tensor.ndim == 0:  # Trainers gather a count in every step, so that must be quick.
        told = [(1, None)] * ranks.count
    else:
        told = ranks.all_gather((len(torch.atleast_1d(tensor)), share))
    lengths, shares = zip(*told, strict=True)
    tensor = torch.atleast_1d(tensor.detach())
    padded = tensor.new_zeros((max(lengths), *tensor.shape[1:]))
    padded[: len(tensor)] = tensor
    parts = [padded]
    if ranks.group is not None:
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group=ranks.group)
    if share is None:
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])
    kept = [theirs.kept(length) for theirs, length in zip(shares, lengths, strict=True)]
    rows = torch.cat([part[:count] for part, count in zip(parts, kept, strict=True)])
    order = _order(shares, kept)
    return rows if order is None else rows[order]


def gathered_objects(items: Iterable[Any], share: Share, ranks: Ranks) -> list[Any]:
    """The ranks' items in one list, without repeats."""
    lists, shares = zip(*ranks.all_gather((list(items), share)), strict=True)
    kept = [theirs.kept(len(listed)) for theirs, listed in zip(shares, lists, strict=True)]
    rows = [item for listed, count in zip(lists, kept, strict=True) for item in listed[:count]]
    order = _order(shares, kept)
    return rows if order is None else [rows[position] for position in order]


def _order(shares: Iterable[Share], kept: list[int]) -> list[int] | None:
    """The positions that sort the rows by index. None where they are sorted, or are not one for a sample."""
    indices: list[int] = []
    for share, count in zip(shares, kept, strict=True):
        if share.indices is None or count != share.size - share.repeated:
            return None
        indices += share.indices[:count]
    if indices == sorted(indices):
        return None
    return sorted(range(len(indices)), key=indices.__getitem__)
