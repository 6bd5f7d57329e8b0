"""A framework's evaluation loop reads a twin of the user's loader, which itself stays where it is."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ray_torchsource._loader.passes import Reading
from ray_torchsource._loader.source import Piece


def twin_of(loader: Any, **changes: Any) -> Any:
    """A loader of the same data in mode="eval", whose ranks take the same number of steps."""
    if not loader._now.is_under_way:  # Else the twin would take an epoch that the user has set for its own.
        loader._follow_users_epoch()
    options = replace(loader._options, mode="eval", steps_together=True, **changes)
    twin = loader._ties.twin
    if twin is None or twin._options != options:
        twin = type(loader)(loader._original, options, loader._device, loader._group)
        if loader._seed._is_settled:
            twin._seed.settle(loader._seed.value)
        loader._ties.twin = twin
    return twin


def pieces_of(loader: Any, twin: Any, reading: Reading) -> Iterator[Piece]:
    """A pass over the twin, during which the user's loader describes the current batch."""
    before = {"repeated": loader.repeated, "indices": loader.indices}
    try:
        for piece in twin._pass(reading):
            describe(loader, piece)
            yield piece
    finally:
        vars(loader).update(before)
        loader._memory.epochs.take_note()  # The twin has told the dataset an epoch, and not the user.


def describe(loader: Any, piece: Piece) -> None:
    vars(loader).update(repeated=piece.repeated, indices=piece.indices)
