"""Finding this process's place among the ranks."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ray_torchsource._core.launchers import Rank, torch_rank


@dataclass(frozen=True)
class Ranks:
    """Rank `index` of `count`. Without a `group`, a rank hears only itself."""

    index: int = 0
    count: int = 1
    group: dist.ProcessGroup | None = None
    reports: bool = True  # Whether dealing says what it repeats or drops.

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, by a collective. Without a group, this rank's stands for all."""
        values = [value] * self.count
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values


def find_ranks(group: dist.ProcessGroup | None) -> Ranks:
    """Asks `group`, else torch.distributed, else the variables that torchrun sets."""
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is None:
        rank = torch_rank() or Rank()
        return Ranks(rank.index, rank.count)
    count = dist.get_world_size(group)
    return Ranks(dist.get_rank(group), count, group if count > 1 else None)


def check_group(group: object) -> dist.ProcessGroup | None:
    if group is None or isinstance(group, dist.ProcessGroup):
        return group
    raise TypeError(
        f"group must be a torch.distributed process group that this rank belongs to, but got {group!r}. "
        "For a device mesh, pass mesh.get_group(name)."
    )
