"""Encoding pieces of text on torchrun's ranks, in order. Rank 0 leads, and the others serve it."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from typing import Any

import torch.distributed as dist

from ray_torchsource._jobs.tokenize.encoder import Encoded, Encoder, Results

# The ranks wait while rank 0 downloads a dataset, or reads past finished shards.
_PATIENCE = timedelta(days=7)


def serve() -> None:
    with _group():
        encoder = _deal(None)
        while encoder is not None and (texts := _deal(None)) is not None:
            _collect(encoder(texts))


@contextmanager
def leading() -> Iterator[None]:
    """Lets the other ranks go at the end, also when the input turns out to be bad."""
    with _group():
        try:
            yield
        except (ValueError, OSError, ImportError):
            _deal([None] * dist.get_world_size())
            raise
        _deal([None] * dist.get_world_size())


def on_ranks(encoder: Encoder, pieces: Iterator[list[str]]) -> Results:
    ranks = dist.get_world_size()
    _deal([encoder] * ranks)
    while turn := list(islice(pieces, ranks)):
        shares = turn + [[]] * (ranks - len(turn))
        yield from _collect(encoder(_deal(shares)))[: len(turn)]


@contextmanager
def _group() -> Iterator[None]:
    dist.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _deal(shares: list[Any] | None) -> Any:
    mine = [None]
    dist.scatter_object_list(mine, shares, src=0)
    return mine[0]


def _collect(encoded: Encoded) -> list[Encoded]:
    results: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(encoded, results if dist.get_rank() == 0 else None, dst=0)
    return results
