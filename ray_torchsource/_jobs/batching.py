"""Cutting samples into batches: how many go into one, and which go together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ray_torchsource._columns.basket import sample_bytes
from ray_torchsource._jobs.keys import Indices
from ray_torchsource._jobs.settings import Batching
from ray_torchsource._scoring.inputs import Batch, Collator

# The most bytes in a batch, its most rows, and its most rows from a `collate_fn`, which often pads.
_ON_CPU = 6 * 2**20, 256, 32
_ON_GPU = 64 * 2**20, 256, 128
_LEAST_ROWS = 4
_EXPORTED_ROWS = 256
_WINDOW_BATCHES = 16
_WINDOW_BYTES = 32 * 2**20
_WORTH_RECOUNTING = 0.9

Batches = list[tuple[Indices, Batch]]  # Each with its rows.


def batch_size(batching: Batching, sample: Any) -> int:
    """By the sample's size alone, so that it is the same in every run."""
    if batching.batch_size:
        return batching.batch_size
    most_bytes, most, most_collated = _ON_GPU if batching.on_gpu else _ON_CPU
    fitting = 2 ** max(0, (most_bytes // max(1, sample_bytes(sample))).bit_length() - 1)
    return max(_LEAST_ROWS, min(fitting, most_collated if batching.collate_fn else most))


def window(batching: Batching, size: int, sample: Any) -> int:
    """The samples that make one piece. Only a `collate_fn` can pad, so only there does sorting gain."""
    fitting = _WINDOW_BYTES // (size * max(1, sample_bytes(sample)))
    return size * (min(_WINDOW_BATCHES, fitting) if batching.collate_fn and fitting >= 4 else 1)


def collated(
    collate: Collator, samples: Sequence[Any], size: int, *, sorts: bool, recounts: bool = False
) -> tuple[Batches, bool]:
    """The batches, and whether they are sorted by length, the longest first.

    A text's characters only suggest its tokens. With `recounts`, the samples are collated a second time
    where the first time's masks show that a better order saves much padding.
    """

    def in_order(order: Indices) -> Batches:
        groups = [order[at : at + size] for at in range(0, len(order), size)]
        return [(rows, collate([samples[row] for row in rows.tolist()])) for rows in groups]

    lengths = np.array([sample_bytes(s) for s in samples] if len(samples) > size else [1])
    if not sorts or lengths.max() <= 1.25 * lengths.min():
        return in_order(np.arange(len(samples))), False
    order = np.argsort(-lengths, kind="stable")
    batches = in_order(order)
    if recounts and (tokens := _tokens(batches)) is not None:
        better = np.argsort(-tokens, kind="stable")
        if _padded(tokens[better], size) < _WORTH_RECOUNTING * _padded(tokens, size):
            batches = in_order(order[better])
    return batches, True


def _tokens(batches: Batches) -> Indices | None:
    """Each row's length, if the batches have Hugging Face's mask."""
    masks = [(batch.fields() or {}).get("attention_mask") for _, batch in batches]
    fitting = [
        mask
        for mask, (rows, _) in zip(masks, batches, strict=True)
        if isinstance(mask, torch.Tensor) and mask.ndim == 2 and len(mask) == len(rows)
    ]
    if len(fitting) < len(masks):
        return None
    return torch.cat([mask.count_nonzero(1) for mask in fitting]).numpy(force=True)


def _padded(lengths: Indices, size: int) -> int:
    return sum(int(rows.max()) * len(rows) for rows in np.split(lengths, range(size, len(lengths), size)))


def chunk_rows(batching: Batching | None, io_threads: int, sample: Any, *, sliced: bool = False) -> int:
    """The samples that a worker fetches for one parcel."""
    if batching is None:
        rows = max(1, min(2**16 if sliced else _EXPORTED_ROWS, _ON_CPU[0] // max(1, sample_bytes(sample))))
    else:
        rows = window(batching, batch_size(batching, sample), sample)
        sizes = [step.size for stage in batching.stages for step in stage.steps]
        rows *= -(-max([1, *(size for size in sizes if isinstance(size, int))]) // rows)
    return rows if io_threads == 1 else rows * -(-2 * io_threads // rows)
