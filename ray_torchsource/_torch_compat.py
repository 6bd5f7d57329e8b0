"""Every use of a torch internal. Each is pinned by a test."""

from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data._utils import worker as _worker
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.graph import traverse_dps


class EmulatedWorker:
    """What `get_worker_info()` returns in a worker. `asked` tells whether anything has read its id."""

    def __init__(self, index: int, count: int, seed: int, dataset: object) -> None:
        self._index = index
        self.num_workers = count
        self.seed = seed
        self.dataset = dataset
        self.asked = False

    @property
    def id(self) -> int:
        self.asked = True
        return self._index


def iterate_with(samples: Iterable[Any], module: ModuleType, name: str, value: object) -> Iterator[Any]:
    """Iterates with `module.name` set to `value` while a sample is being made, and only then."""
    names, iterator = vars(module), None
    while True:
        outside, names[name] = names[name], value
        try:
            if iterator is None:
                iterator = iter(samples)
            sample = next(iterator)
        except StopIteration:
            return
        finally:
            names[name] = outside
        yield sample


def iterate_as_worker(samples: Iterable[Any], worker: EmulatedWorker | None) -> Iterator[Any]:
    """Iterates while `get_worker_info()` gives `worker`; the consumer still sees the real answer."""
    return iterate_with(samples, _worker, "_worker_info", worker)


def datapipe_branches(pipe: IterDataPipe) -> list[list[Any]]:
    """Returns each path through the graph, from `pipe` back to a source."""

    def paths(graph: dict[int, Any]) -> list[list[Any]]:
        return [[step, *rest] for step, inputs in graph.values() for rest in paths(inputs) or [[]]]

    return paths(traverse_dps(pipe))


def is_sharding_filter(step: object) -> bool:
    return callable(getattr(type(step), "apply_sharding", None))


def is_set_by_hand(sharding_filter: object) -> bool:
    """Whether the filter already keeps a share, or listens to a sharding group other than the default."""
    groups = {
        *getattr(sharding_filter, "groups", ()),
        getattr(sharding_filter, "sharding_group_filter", None),
    }
    in_other_group = bool(groups - {None, SHARDING_PRIORITIES.DEFAULT})
    return in_other_group or getattr(sharding_filter, "num_of_instances", 1) > 1


def register_collate(sample_type: type, collate: Any) -> None:
    """Makes torch's default collate hand batches of `sample_type` to `collate`."""
    from torch.utils.data._utils.collate import default_collate_fn_map

    default_collate_fn_map[sample_type] = collate


def shard_across_ranks(pipe: IterDataPipe, index: int, count: int) -> None:
    """Sets the pipe's filters to one rank's share, which a DataLoader2's workers can divide again."""
    from torch.utils.data.graph_settings import apply_sharding

    apply_sharding(pipe, count, index, SHARDING_PRIORITIES.DISTRIBUTED)
