"""What Lightning's Trainer needs from a loader that is no DataLoader."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

# The Trainer's fetcher is this many calls away at the most, through its combined loader.
_DEPTH = 12


@dataclass(frozen=True)
class EpochSetter:
    """Stands in for `DataLoader.sampler`, where the Trainer and most DDP scripts set the epoch."""

    set_epoch: Callable[[int], None]


def trainer_is_prefetching() -> bool:
    """Whether the first batch is being asked for by a Trainer that will stay one batch ahead.

    It does so for data of unknown length, and then saves the loader's state as if that batch had been
    trained on. It gives no sign of this, other than asking from within its fetcher's `__iter__`.
    """
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_qualname == "_PrefetchDataFetcher.__iter__":
            return True
        frame = frame.f_back
    return False
