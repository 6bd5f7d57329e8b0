"""The graph of a DataPipe, and its sharding filters."""

from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES, ShardingFilterIterDataPipe
from torch.utils.data.graph import traverse_dps
from torch.utils.data.graph_settings import apply_sharding


def datapipe_branches(pipe: IterDataPipe) -> list[list[Any]]:
    """Each path through the graph, from `pipe` back to a source. It is empty if torch cannot walk that."""

    def paths(graph: dict[int, Any]) -> list[list[Any]]:
        return [[step, *rest] for step, inputs in graph.values() for rest in paths(inputs) or [[]]]

    try:
        return paths(traverse_dps(pipe))
    except Exception:  # torch walks the graph by pickling it, and a user's step can raise anything.
        return []


def is_sharding_filter(step: object) -> bool:
    return callable(getattr(type(step), "apply_sharding", None))


def keeps_every_nth(sharding_filter: object) -> bool:
    """Whether it is torch's own filter. A user's may pick its share in any way."""
    return type(sharding_filter) is ShardingFilterIterDataPipe


def is_set_by_hand(sharding_filter: object) -> bool:
    """Whether the filter already keeps a share, or listens to a sharding group other than the default."""
    groups = {
        *getattr(sharding_filter, "groups", ()),
        getattr(sharding_filter, "sharding_group_filter", None),
    }
    in_other_group = bool(groups - {None, SHARDING_PRIORITIES.DEFAULT})
    return in_other_group or getattr(sharding_filter, "num_of_instances", 1) > 1


def shard_across_ranks(pipe: IterDataPipe, index: int, count: int) -> None:
    """Sets the pipe's filters to one rank's share, which a DataLoader2's workers can divide again."""
    apply_sharding(pipe, count, index, SHARDING_PRIORITIES.DISTRIBUTED)
