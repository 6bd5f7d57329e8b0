"""An Accelerator's settings for its loaders, as settings of ours. Those with no counterpart are refused."""

import copy
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader

_WAY_OUT = "or give accelerate's own Accelerator a plain DataLoader"


def check(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if kind in ("XLA", "MEGATRON_LM"):
        raise ValueError(f"ray-torchsource's loader does not run under {kind}. Turn that off, {_WAY_OUT}.")
    if accelerator.dispatch_batches:
        raise ValueError(
            "dispatch_batches=True has one process read for all, but with ray-torchsource's loader each "
            f"reads its own share. Leave dispatch_batches out, {_WAY_OUT}."
        )
    for name in ("cp_size", "sp_size"):
        if (size := getattr(accelerator.parallelism_config, name, 1)) > 1:
            raise ValueError(
                f"ray-torchsource's loader does not split sequences, as {name}={size} asks. Leave {name} "
                f"out of the parallelism config, {_WAY_OUT}."
            )


def data_parallel_group(accelerator: Any) -> dist.ProcessGroup | None:
    """The ranks that need different batches, or None where that is all of them."""
    mesh = accelerator._prepare_device_mesh()
    if mesh is None or "tp" not in mesh.mesh_dim_names or mesh["tp"].size() == 1:
        return None
    return _every_nth_rank(dist.group.WORLD, mesh["tp"].size())


@cache
def _every_nth_rank(world: dist.ProcessGroup, stride: int) -> dist.ProcessGroup:
    """Ranks that share one model by tensor parallelism are neighbours."""
    groups = [list(range(first, world.size(), stride)) for first in range(stride)]
    own: Any = dist.new_subgroups_by_enumeration(groups)[0]
    return own


def seed_of(accelerator: Any, *, has_groups: bool) -> int | None:
    """`data_seed`. Without one, groups that must get the same batches take a seed that rank 0 draws."""
    seed = accelerator.dataloader_config.data_seed
    if seed is not None or not has_groups:
        return seed
    drawn = [int(torch.randint(2**53, ()))]
    dist.broadcast_object_list(drawn)
    return drawn[0]


def with_split_batches(loader: Any, ranks: int) -> Any:
    """A copy of the DataLoader whose batches are one rank's part of the user's."""
    if ranks == 1:
        return loader
    is_plain = isinstance(loader, DataLoader) and type(loader.batch_sampler) is BatchSampler
    if not is_plain or loader.batch_sampler.batch_size % ranks:
        raise ValueError(
            f"split_batches=True needs a DataLoader that is not yet set up, with a batch_size that {ranks} "
            "ranks can share equally. Or leave split_batches out, and give the batch size of one rank."
        )
    batches = loader.batch_sampler
    size = batches.batch_size // ranks
    loader = copy.copy(loader)
    # A DataLoader refuses these assignments once it is made.
    vars(loader).update(batch_size=size, batch_sampler=BatchSampler(batches.sampler, size, batches.drop_last))
    return loader
