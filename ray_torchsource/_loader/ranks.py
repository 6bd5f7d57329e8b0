"""Finding this process's place among the ranks, and talking to the others."""

import os
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

_CHANNELS: WeakKeyDictionary[dist.ProcessGroup, Any] = WeakKeyDictionary()


@dataclass(frozen=True)
class Ranks:
    """Rank `index` of `count`. Without a `group`, a rank hears only itself."""

    index: int = 0
    count: int = 1
    group: dist.ProcessGroup | None = None

    def gather(self, value: Any) -> list[Any]:
        if self.group is None:
            return [value]
        values = [None] * self.count
        dist.all_gather_object(values, value, group=self._channel())
        return values

    def gather_flags(self, flag: int) -> list[int]:
        """`gather` for one small integer, in a single round."""
        flags = torch.zeros(self.count, dtype=torch.int32, device="cpu")
        flags[self.index] = flag
        dist.all_reduce(flags, group=self._channel())
        return flags.tolist()

    def broadcast(self, value: Any, *, sender: int) -> Any:
        assert self.group is not None
        box = [value]
        dist.broadcast_object_list(box, src=dist.get_global_rank(self.group, sender), group=self._channel())
        return box[0]

    def _channel(self) -> dist.ProcessGroup:
        assert self.group is not None
        # A group of our own, on the CPU: the model's could make us wait for its GPU kernels.
        if self.group not in _CHANNELS:
            _CHANNELS[self.group] = dist.new_group(
                dist.get_process_group_ranks(self.group),
                backend="gloo",
                use_local_synchronization=self.group is not dist.group.WORLD,
            )
        return _CHANNELS[self.group]


def find_ranks(group: dist.ProcessGroup | None) -> Ranks:
    """Asks `group`, else torch.distributed, else the variables that torchrun sets."""
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is None:
        return _from_environment()
    count = dist.get_world_size(group)
    return Ranks(dist.get_rank(group), count, group if count > 1 else None)


def check_group(group: object) -> dist.ProcessGroup | None:
    if group is None or isinstance(group, dist.ProcessGroup):
        return group
    raise TypeError(
        f"group must be a torch.distributed process group that this rank belongs to, but got {group!r}. "
        "For a device mesh, pass mesh.get_group(name)."
    )


def _from_environment() -> Ranks:
    index, count = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not (index and count) or index == "-1":
        return Ranks()
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise ValueError(f"RANK={index!r} and WORLD_SIZE={count!r} name no rank. Correct or unset them.")
    return Ranks(int(index), int(count))
