"""Evaluating a stream in its own order: rank 0 reads it, and gives each rank a batch in turn.

A stream's samples have no indices, so only their order tells which prediction belongs to which.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch.distributed as dist

from ray_torchsource._loader.lockstep import cloned
from ray_torchsource._loader.meeting import failed_elsewhere
from ray_torchsource._loader.passes import Progress, Step
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.source import Piece
from ray_torchsource._reading.sameness.sample_digests import digest


def dealt_by_rank_0(steps: Iterator[Step], progress: Progress, ranks: Ranks) -> Iterator[Step]:
    """This rank's steps. `steps` are the whole stream's, which only rank 0 reads past the first."""
    steps = _compared(steps, ranks)
    while True:
        turn: list[Any] | None = None
        error = None
        if ranks.index == 0:
            try:
                turn = _next_turn(steps, ranks.count)
            except Exception as raised:
                error = raised
                turn = [Piece(error=failed_elsewhere(0))] * ranks.count
        received: list[Any] = [None]
        dist.scatter_object_list(received, turn, group=ranks.group, group_src=0)
        piece = received[0]
        if piece is None:
            return
        if piece.error is not None:
            raise error or piece.error
        yield Step(piece, progress, 0)


def _compared(steps: Iterator[Step], ranks: Ranks) -> Iterator[Step]:
    """Refuses a stream that takes a share by its rank, since rank 0 would give only that share."""
    first: list[Step] = []
    try:
        first += islice(steps, 1)
    finally:  # Also after an error, so that no rank is left waiting.
        own = [digest(step.piece.batch) for step in first if step.piece.error is None]
        digests = ranks.all_gather(own)
    if first and first[0].piece.error is not None:
        raise first[0].piece.error
    if any(theirs != digests[0] for theirs in digests):
        raise ValueError(
            "The evaluation's stream begins with other samples on some ranks. If it takes its own share by "
            'rank, return setup_dataloader(loader, sharding="none") from get_eval_dataloader and '
            "get_test_dataloader. If a rank could not read it, that rank's error says why."
        )
    return chain(first, steps) if ranks.index == 0 else iter(())


def _next_turn(steps: Iterator[Step], count: int) -> list[Any]:
    """A piece for each rank, with fillers at the stream's end, and after that None for each."""
    pieces = []
    for step in islice(steps, count):
        if step.piece.error is not None:
            raise step.piece.error
        pieces.append(Piece(cloned(step.piece.batch), step.piece.size, step.piece.position))
    if not pieces:
        return [None] * count
    filler = pieces[0]._replace(repeated=pieces[0].size)
    return pieces + [filler] * (count - len(pieces))
