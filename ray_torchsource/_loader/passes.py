"""One pass over a loader: how far it has come, and the iterator that the user holds."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ray_torchsource._core.device import prefetch_to_device, resolve_device
from ray_torchsource._loader import callers
from ray_torchsource._loader.source import Piece, Source
from ray_torchsource._loader.state import Place


@dataclass(eq=False)
class Progress:
    """How far the user has come in one epoch. Batches that were made ahead do not count."""

    start: Place
    source: Source
    # A `Place`'s position, first, extra and errors: a plain tuple, since it changes with every batch.
    last: tuple[int, int, int, int] | None = None
    outputs: int = 0  # As in a `Piece`.
    taken: int = 0
    is_open: bool = False  # Its iterator is alive, and may go on.
    is_a_loop: bool = False
    is_ended: bool = False  # By something else than its own iterator.
    has_drawn: bool = False  # Its seed, from the user's generator.
    has_met: bool = False  # The other ranks.
    # Passes that began while this one was open: all of them, and the long ones since its latest batch.
    inner_passes: int = 0
    long_inner_passes: int = 0

    def place(self) -> Place:
        return self.start if self.last is None else Place(self.start.epoch, *self.last, self.start.rules)

    @property
    def is_under_way(self) -> bool:
        """False for an iterator that is kept after a look at its first batch."""
        return self.is_open and (self.taken > 1 or self.is_a_loop)


class Step(NamedTuple):
    """A piece, with what its pass needs to count it."""

    piece: Piece
    progress: Progress
    first: int


class Reading(NamedTuple):
    """How the user asks for a pass's first batch."""

    is_a_loop: bool
    is_a_peek: bool


class Batches:
    """Raises each piece's error, and gives each other piece's batch. So it goes on after an error."""

    def __init__(self, begin: Callable[[Reading], Iterator[Piece]]) -> None:
        self._begin = begin
        self._pieces: Iterator[Piece] | None = None

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if self._pieces is None:
            self._pieces = self._begin(Reading(callers.is_a_loop(1), callers.is_a_peek(1)))
        piece = next(self._pieces)
        if piece.error is None:
            return piece.batch
        try:
            raise piece.error
        finally:
            del piece  # A cycle through the traceback would keep the workers alive.


def on_device(steps: Iterator[Step], device: str | torch.device | None) -> Iterator[Step]:
    if device is None or ((target := resolve_device(device)).type == "cpu" and device == "auto"):
        return steps
    waiting: deque[Step] = deque()

    def batches() -> Iterator[Any]:
        for step in steps:
            waiting.append(step)
            yield step.piece.batch

    def moved(batch: Any) -> Step:
        step = waiting.popleft()
        return step._replace(piece=step.piece._replace(batch=batch))

    return map(moved, prefetch_to_device(batches(), target))
