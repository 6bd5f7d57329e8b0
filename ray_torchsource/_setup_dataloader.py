"""`setup_dataloader`, which checks its arguments and makes a `Loader`.

It stands above `_loader/` and `_ray/`, so that it can hand Ray's workers to a loader that knows no Ray.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader

from ray_torchsource._core.checks import one_of, whole_number
from ray_torchsource._core.device import resolve_device
from ray_torchsource._loader.loader import Loader
from ray_torchsource._loader.ranks import check_group
from ray_torchsource._loader.source import Options
from ray_torchsource._reading.options import SHARDINGS


def setup_dataloader(
    loader: DataLoader | Iterable[Any],
    *,
    device: str | torch.device | None = "auto",
    uneven: str = "auto",
    sharding: str = "auto",
    group: ProcessGroup | None = None,
    seed: int | None = None,
    remote_workers: int | None = None,
    max_errors: int = 0,
    mode: str = "train",
) -> Loader:
    """Makes a `DataLoader` or `DataLoader2` give this rank's share of each epoch, on `device`.

    Args:
        loader: A `DataLoader` over any dataset, a `WebLoader`, or an unused `DataLoader2`.
        device: Where batches go. "auto" is this process's GPU, if it has one. None moves nothing.
        uneven: Where the ranks' shares differ: "auto" evens out the last batches, "pad" repeats samples,
            "drop" leaves some out, and "exact" lets the ranks take different numbers of steps.
        sharding: "auto"; "worker_info" for a stream whose `get_worker_info()` is to count the workers of all
            ranks; or "none" for data that is already split.
        group: The data-parallel process group, where that is not the world.
        seed: Decides the order and the samples' draws. By default it is drawn as `DataLoader` draws its own,
            and all ranks take rank 0's.
        remote_workers: Make this rank's batches in so many Ray workers, anywhere in the cluster, in place of
            the loader's own. The batches are the same.
        max_errors: Samples that this rank may skip in an epoch, because they raise, are None or hold a
            damaged image.
        mode: "train" makes each pass the next epoch. "eval" gives the same samples with the same draws in
            every pass, and never repeats one.
    """
    options = Options(
        uneven=one_of("uneven", uneven, ("auto", "pad", "drop", "exact")),
        sharding=one_of("sharding", sharding, SHARDINGS),
        seed=None if seed is None else whole_number("seed", seed, minimum=0),
        remote_workers=None if remote_workers is None else whole_number("remote_workers", remote_workers),
        max_errors=whole_number("max_errors", max_errors, minimum=0),
        mode=one_of("mode", mode, ("train", "eval")),
    )
    if device != "auto":
        resolve_device(device)
    if isinstance(loader, Loader):
        raise TypeError("This loader is already set up. Pass each DataLoader to setup_dataloader() once.")
    if remote_workers is not None:
        from ray_torchsource._ray.remote_workers import RemoteWorkers

        options = replace(options, make_remote=RemoteWorkers)
    return Loader(loader, options, device, check_group(group))
