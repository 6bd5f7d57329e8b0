"""Process groups, and Lightning's Fabric and Trainer."""

import sys
from itertools import islice
from traceback import walk_stack
from typing import Any

import torch.distributed as dist

# Lightning's Trainer is this many calls away at the most, through its fetcher and its combined loader.
_TRAINER_DEPTH = 12


def check_launched(fabric: Any) -> None:
    fabric._validate_launched()


def shards_the_model(strategy: object) -> bool:
    """Whether one of Lightning's strategies gives each rank only a part of the weights."""
    names = {kind.__name__ for kind in type(strategy).__mro__}
    if "DeepSpeedStrategy" in names:
        return getattr(strategy, "zero_stage_3", True)
    return not names.isdisjoint({"FSDPStrategy", "ModelParallelStrategy", "XLAFSDPStrategy"})


def prefetching_trainer_epoch() -> int | None:
    """If a Trainer that will stay one batch ahead is asking for the first batch, the least epoch it is in.

    It reads ahead in data of unknown length. It then saves the loader's state as if that batch had been
    trained on, and after a resume it sets the epoch only once the first batch is gone. Its only sign of
    this is that it asks from within its fetcher's `__iter__`.
    """
    epoch = None
    for frame, _ in islice(walk_stack(sys._getframe()), _TRAINER_DEPTH):
        if frame.f_code.co_qualname == "_PrefetchDataFetcher.__iter__":
            epoch = 0
        elif epoch is not None and frame.f_code.co_qualname == "_FitLoop.setup_data":
            return frame.f_locals["self"].epoch_progress.current.processed
    return epoch


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def group_timeout(group: Any) -> float:
    """The seconds that the user allows the group's collectives."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout.total_seconds()
    except (AttributeError, IndexError, RuntimeError):  # Not every backend has options.
        return group_store(group).timeout.total_seconds()  # type: ignore[attr-defined]
