"""Signs that a loop's steps need all ranks."""

import gc
import sys
from typing import Any

import torch.distributed as dist


def count_collectives() -> int | None:
    """How many collectives this process has begun, in all groups. None if a backend does not count them."""
    try:
        groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (AttributeError, RuntimeError):
        return None


def has_sharded_model() -> bool:
    """Whether this process holds a module that FSDP has sharded, by `fully_shard` or by its wrapper."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not _finds_sharded_module(fsdp):
        return False
    gc.collect()  # A model that the user has let go of may linger on some ranks, and all must agree.
    return _finds_sharded_module(fsdp)


def _finds_sharded_module(fsdp: Any) -> bool:
    from torch.distributed._composable_state import _module_state_mapping

    if any(isinstance(module, fsdp.FSDPModule) for module in list(_module_state_mapping)):
        return True
    # Nothing lists the wrappers, but each refers to its class. Asking for `type` runs no object's code.
    wrapper = fsdp.FullyShardedDataParallel
    classes = [wrapper, *wrapper.__subclasses__()]
    return any(type(referrer) in classes for referrer in gc.get_referrers(*classes))
