"""One pass over a loader, as an iterator that goes on after an error."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from ray_torchsource._core.device import prefetch_to_device, resolve_device
from ray_torchsource._loader.source import Piece


class Batches:
    """Raises each piece's error, and gives each other piece's batch."""

    def __init__(self, pieces: Iterator[Piece]) -> None:
        self._pieces = pieces

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        piece = next(self._pieces)
        if piece.error is None:
            return piece.batch
        try:
            raise piece.error
        finally:
            del piece  # A cycle through the traceback would keep the workers alive.


def on_device(pieces: Iterator[Piece], device: str | torch.device | None) -> Iterator[Piece]:
    if device is None or ((target := resolve_device(device)).type == "cpu" and device == "auto"):
        return pieces
    waiting: deque[Piece] = deque()
    batches = (waiting.append(piece) or piece.batch for piece in pieces)  # type: ignore[func-returns-value]
    return (waiting.popleft()._replace(batch=batch) for batch in prefetch_to_device(batches, target))
