"""In a worker: which samples go together, and their batches in a form that can go to the model's process."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from ray_torchsource._columns.pickling import pickle_with_buffers
from ray_torchsource._jobs.segments import Rows
from ray_torchsource._jobs.settings import Batching
from ray_torchsource._jobs.sizing import batch_size, budget
from ray_torchsource._scoring.collating import Collation, Collator
from ray_torchsource._scoring.listed import characters
from ray_torchsource._store.keys import Indices

_WORTH_SORTING = 0.9  # Of the tokens that consecutive batches hold, with their padding.


def add_batches(
    rows: Rows, samples: list[Any], collator: Collator, batching: Batching, row_bytes: float
) -> None:
    """Gives `rows` its batches, and what it takes to split one."""
    collation = Collation(collator, samples)
    rows.batch_size = batch_size(batching, row_bytes)
    for group in _groups(batching, collation, rows.positions, rows.batch_size):
        rows.batches += collation.batches(group)
    if batching.keeps_samples:
        rows.samples = samples
        return
    if collator.function is None:
        return
    if can_be_sent(samples[0]):
        rows.samples = samples
    else:
        rows.alone = {row: collation.single(row) for row in range(len(samples))}


def can_be_sent(sample: Any) -> bool:
    try:
        pickle_with_buffers(sample)
    except Exception:
        return False
    return True


def consecutive_groups(positions: Indices, size: int) -> list[list[int]]:
    """The rows of each batch of a plain loop. A batch is short by the samples that are not among these."""
    cuts = 1 + np.flatnonzero(np.diff(positions // size))
    return [group.tolist() for group in np.split(np.arange(len(positions)), cuts)]


def is_regrouped(groups: Iterable[list[int]]) -> bool:
    """Whether a batch has a row that comes before one of an earlier batch."""
    return any(min(after) < max(before) for before, after in pairwise(groups))


def _lengths(batching: Batching, collation: Collation, count: int) -> Indices | None:
    """Each sample's characters, or with a `collate_fn` its tokens. None if the padding may change a row."""
    if batching.collate_fn is None:
        return np.array([characters(sample, batching.inputs) for sample in collation.samples or ()])
    if (tokens := collation.tokens(count, unpadded=batching.model_generates)) is None:
        return None
    order = np.argsort(-tokens, kind="stable")
    if collation.pads_in_front(int(order[0]), int(order[np.count_nonzero(tokens) - 1])):
        return None
    return tokens


def _within_budget(order: Indices, tokens: Indices, most_rows: int, most_tokens: float) -> list[list[int]]:
    """Cuts rows that go from the longest to the shortest. A batch's first row sets how far it is padded."""
    groups = []
    start = 0
    while start < len(order):
        fitting = most_tokens / max(1, tokens[order[start]])
        stop = start + max(1, int(min(most_rows, fitting)))
        groups.append(sorted(order[start:stop].tolist()))
        start = stop
    return groups


def _groups(batching: Batching, collation: Collation, positions: Indices, size: int) -> list[list[int]]:
    """The rows of each batch. Samples of like length go together where a mask hides their padding."""
    consecutive = consecutive_groups(positions, size)
    if not batching.may_regroup or len(consecutive) == 1:
        return consecutive
    if (tokens := _lengths(batching, collation, len(positions))) is None:
        return consecutive
    order = np.argsort(-tokens, kind="stable")
    by_length = []
    if batching.collate_fn and positions[0] < size:  # The scorer needs a plain batch first, to watch it.
        by_length.append(consecutive[0])
        order = order[order >= len(consecutive[0])]
    by_length += _within_budget(order, tokens, *budget(batching, size, float(tokens.mean())))

    def padded(groups: list[list[int]]) -> int:
        return sum(len(rows) * int(tokens[rows].max()) for rows in groups)

    # The scorer goes back to plain batches if padding shows, but it knows other groups only by their order.
    if is_regrouped(by_length) and padded(by_length) < _WORTH_SORTING * padded(consecutive):
        return by_length
    return consecutive
