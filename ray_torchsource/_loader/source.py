"""What the loader asks of each kind of data."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.state import UNKNOWN, Place

logger = logging.getLogger("ray_torchsource.loading")


@dataclass(frozen=True)
class Options:
    uneven: str
    sharding: str
    seed: int


@dataclass(frozen=True)
class Pass:
    """This rank's remaining batches. Each moves the position on by `stride`."""

    batches: Iterator[Any]
    stride: int
    first: int


class Source(Protocol):
    """A kind of data: map-style, or a stream."""

    def data(self, ranks: Ranks) -> dict[str, int]:
        """Numbers that tell this data from other data, the same on every rank."""

    def layout(self, ranks: Ranks) -> dict[str, int]:
        """Numbers that a position depends on."""

    def steps(self, ranks: Ranks) -> int:
        """This rank's batches in a whole epoch, or UNKNOWN."""

    def start(self, place: Place, ranks: Ranks) -> Pass:
        """Opens this rank's batches from `place` on."""


def length_of(value: Any) -> int:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return UNKNOWN


def evened(total: int, ranks: Ranks, uneven: str) -> int:
    """How many of `total` samples all ranks take together."""
    if uneven == "exact":
        return total
    return total + -total % ranks.count if uneven == "pad" else total - total % ranks.count


def count_steps(total: int, ranks: Ranks, uneven: str, batch_size: int, drop_last: bool) -> int:
    """This rank's batches, when `total` samples are dealt in turn."""
    if total == UNKNOWN:
        return UNKNOWN
    share = len(range(ranks.index, evened(total, ranks, uneven), ranks.count))
    return share // batch_size if drop_last else -(-share // batch_size)


@lru_cache(maxsize=64)
def say_once(message: str) -> None:
    """Every epoch tends to say the same."""
    logger.warning(message)


def report_uneven(uneven: str, amount: str) -> None:
    verb = "repeats" if uneven == "pad" else "drops"
    say_once(
        f'uneven="{uneven}" {verb} {amount} in this epoch, so that all ranks take the same number of steps. '
        'Pass uneven="exact" to get each sample once, in a loop with no collective per step.'
    )


def rebuild(loader: DataLoader, dataset: Any, **changes: Any) -> DataLoader:
    """A DataLoader with the user's workers. Its own generator leaves the global one untouched."""
    # in_order is left on: a position means nothing if batches can overtake each other.
    kept = (
        "collate_fn",
        "num_workers",
        "pin_memory",
        "timeout",
        "worker_init_fn",
        "multiprocessing_context",
        "prefetch_factor",
        "persistent_workers",
    )
    arguments = {name: getattr(loader, name) for name in kept} | changes
    return DataLoader(dataset, generator=torch.Generator(), **arguments)


def iterate(loader: DataLoader, seed: int) -> Iterator[Any]:
    """Starts a rebuilt loader. torch derives its workers' seeds from `seed`."""
    assert loader.generator is not None
    loader.generator.manual_seed(seed)
    return iter(loader)
