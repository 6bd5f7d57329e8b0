"""Equal step counts for ranks that cannot know how many batches they have."""

import pickle
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from ray_torchsource._core.tree import map_leaves
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.source import report_uneven

_EMPTY, _READY, _FAILED = range(3)
# Dropped batches are read only to be counted, and the rest of a stream can be endless.
_MOST_COUNTED = 10


def in_lockstep(batches: Iterator[Any], ranks: Ranks, uneven: str) -> Iterator[Any]:
    """Before each step, the ranks tell each other who still has a batch."""
    return batches if ranks.group is None or uneven == "exact" else _agreed(batches, ranks, uneven)


def failed_elsewhere(rank: int) -> RuntimeError:
    return RuntimeError(f"Rank {rank} could not read its data, so this rank stops too. Its error says why.")


def _agreed(batches: Iterator[Any], ranks: Ranks, uneven: str) -> Iterator[Any]:
    repeated = 0
    while True:
        batch, flags = _poll(batches, ranks)
        if _EMPTY not in flags:
            yield batch
        elif _READY not in flags:
            break
        elif uneven == "drop":
            if flags[ranks.index] == _READY:
                _report_dropped(batches, ranks)
            break
        else:
            # Borrowing, unlike a second pass, serves a rank with no data and a stream that cannot restart.
            lender = flags.index(_READY)
            loan = ranks.broadcast(pack(batch) if ranks.index == lender else None, sender=lender)
            repeated += flags.count(_EMPTY)
            yield batch if flags[ranks.index] == _READY else pickle.loads(loan)
    if repeated and ranks.index == 0:
        report_uneven(uneven, f"{repeated} batch(es)")


def _poll(batches: Iterator[Any], ranks: Ranks) -> tuple[Any, list[int]]:
    try:
        batch, flag = next(batches), _READY
    except StopIteration:
        batch, flag = None, _EMPTY
    except Exception:
        ranks.gather_flags(_FAILED)
        raise
    flags = ranks.gather_flags(flag)
    if _FAILED in flags:
        raise failed_elsewhere(flags.index(_FAILED))
    return batch, flags


def _report_dropped(batches: Iterator[Any], ranks: Ranks) -> None:
    count = 1 + sum(1 for _ in islice(batches, _MOST_COUNTED))
    amount = f"more than {_MOST_COUNTED}" if count > _MOST_COUNTED else str(count)
    report_uneven("drop", f"{amount} batch(es) of rank {ranks.index}")


def pack(samples: Any) -> bytes:
    """Pickles `samples`. A tensor view would otherwise bring all of its storage along."""
    return pickle.dumps(map_leaves(_own_storage, samples), protocol=pickle.HIGHEST_PROTOCOL)


def _own_storage(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf
