"""Filler steps in evaluation: a rank with no sample left takes one only if the others would wait for it."""

from collections.abc import Callable, Iterator

from ray_torchsource._core.torch_compat.collectives import count_collectives
from ray_torchsource._loader.passes import Step
from ray_torchsource._loader.source import Piece


def is_filler(piece: Piece) -> bool:
    return 0 < piece.size == piece.repeated


def without_needless_fillers(steps: Iterator[Step], read_ahead: Callable[[], int]) -> Iterator[Step]:
    """Leaves out a filler if the loop has run no collective in its steps so far.

    The first step counts only if it is the only one, since DDP sends its buffers in that step alone.
    `read_ahead()` is the number of batches that the loop asks for before it begins its first step.
    """
    counts: list[int | None] = []  # At the first few steps.
    for step in steps:
        if is_filler(step.piece) and not _has_collectives(counts, read_ahead()):
            continue
        if len(counts) < 3:
            counts.append(count_collectives())
        yield step


def _has_collectives(counts: list[int | None], read_ahead: int) -> bool:
    if len(counts) <= read_ahead:  # No step has run, so it may have some.
        return True
    since = counts[: read_ahead + 2][-1]
    return since is None or count_collectives() != since
