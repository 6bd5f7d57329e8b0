"""What a loader remembers of the frameworks that read it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.state import Place


@dataclass
class Ties:
    """One loader's. A copy of the loader begins without any."""

    twin: Any = None  # A loader of the same data in mode="eval", for a framework's evaluation loop.
    link: Any = None  # To the Accelerator that has prepared the loader.
    current: Any = None  # The pass that accelerate knows of.
    was_measured: bool = False  # len() was asked for before any Accelerator had prepared the loader.
    # A place in mid-epoch that the loader was moved to, and how many of this rank's batches come before it.
    counted: tuple[Place, int] | None = None
    # A place that `load_state` restored, until the user names an epoch. It may be an epoch's very end.
    restored: Place | None = None
    # Why `load_state` could not restore the loader. It is raised if the script goes on as if it had.
    refusal: str | None = None
    reads_for: Ranks | None = None  # Rank 0 reads all of the data, and hands it out to these.
    # Whether a filler step is left out where the loop's steps turn out to run no collective.
    spares_fillers: bool = False
    counts_fillers: bool = True  # In len().
    read_ahead: Callable[[], int] = lambda: 0  # How many batches the loop stays ahead of its steps.
    seen_indices: list[Any] = field(default_factory=list)  # Of each batch, for a prediction writer.

    def __reduce__(self) -> tuple[Any, ...]:
        return Ties, ()


def batches_done(loader: Any) -> int | None:
    """This rank's batches of the epoch so far. None after a state that does not tell."""
    now, counted = loader._now, loader._ties.counted
    if not now.start.begun:
        return now.taken
    if counted is not None and counted[0] is now.start:
        return counted[1] + now.taken
    return None
