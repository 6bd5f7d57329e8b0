"""What Lightning's Trainer needs from a loader that is no DataLoader."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

# The Trainer's loop is this many calls away at the most, through its fetcher and its combined loader.
_DEPTH = 12


@dataclass(frozen=True)
class EpochSetter:
    """Stands in for `DataLoader.sampler`, where the Trainer and most DDP scripts set the epoch."""

    set_epoch: Callable[[int], None]


def prefetching_trainer_epoch() -> int | None:
    """If a Trainer that will stay one batch ahead is asking for the first batch, the least epoch it is in.

    It reads ahead in data of unknown length. It then saves the loader's state as if that batch had been
    trained on, and after a resume it sets the epoch only once the first batch is gone. Its only sign of
    this is that it asks from within its fetcher's `__iter__`.
    """
    frame, epoch = inspect.currentframe(), None
    for _ in range(_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_qualname == "_PrefetchDataFetcher.__iter__":
            epoch = 0
        elif epoch is not None and frame.f_code.co_qualname == "_FitLoop.setup_data":
            return frame.f_locals["self"].epoch_progress.current.processed
        frame = frame.f_back
    return epoch
