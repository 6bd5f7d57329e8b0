"""torch's and torchdata's `IterDataPipe`, split at its sharding filters."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.datapipes import datapipe_branches, is_set_by_hand, is_sharding_filter
from ray_torchsource._reading.streams.base import Adapter, Shard, Split
from ray_torchsource._reading.streams.plain import read_as_worker, read_whole

_KIND = "DataPipe"
# While we read a shard, each filter carries this attribute, naming the pass that set it.
_PASS = "_ray_torchsource_pass"


class DataPipe(Adapter):
    def takes(self, dataset: object, sharding: str) -> bool:
        # isinstance() on this class goes through a metaclass of torch's, which accepts more.
        return IterDataPipe in type(dataset).__mro__

    def split(self, dataset: Any, sharding: str) -> Split:
        graph = _Graph(dataset)
        if sharding == "worker_info" and not graph.filters:
            return Split(_KIND, None)
        obstacle = graph.obstacle()
        return Split(_KIND, 1 if obstacle else None, obstacle)

    def read(self, dataset: Any, shard: Shard, sharding: str) -> Iterator[Any]:
        graph = _Graph(dataset)
        graph.seed_steps(shard)
        if sharding == "worker_info" and not graph.filters:
            return read_as_worker(dataset, shard)
        return read_whole(dataset, sharding) if graph.obstacle() else graph.read_share(shard, sharding)


def seed_steps(pipe: IterDataPipe, shard: Shard) -> None:
    _Graph(pipe).seed_steps(shard)


class _Graph:
    def __init__(self, pipe: IterDataPipe) -> None:
        self._pipe = pipe
        self._branches = datapipe_branches(pipe)
        self.filters = [step for branch in self._branches for step in branch if is_sharding_filter(step)]

    def obstacle(self) -> str | None:
        if not self._branches:
            return "torch cannot walk its graph, since a step holds something that cannot be pickled."
        for branch in self._branches:
            filters, source = sum(map(is_sharding_filter, branch)), type(branch[-1]).__name__
            if filters == 0:
                return f"its branch from {source} has no sharding filter. Add .sharding_filter() to it."
            if filters > 1:
                return f"its branch from {source} has {filters} sharding filters in a row. Keep one."
        if any(is_set_by_hand(step) and _PASS not in vars(step) for step in self.filters):
            return "its sharding filter is already set, or has a group. Use a plain .sharding_filter()."
        return None

    def seed_steps(self, shard: Shard) -> None:
        """Shuffles before a filter must agree in all shards, or the filters would not deal out one stream."""
        steps: dict[int, tuple[Any, bool]] = {}
        for branch in self._branches:
            before_filter = False
            for step in branch:
                if callable(getattr(type(step), "set_seed", None)):
                    steps[id(step)] = step, before_filter or steps.get(id(step), (step, False))[1]
                before_filter = before_filter or is_sharding_filter(step)
        for number, (step, common) in enumerate(steps.values()):
            step.set_seed(mix(shard.seed, shard.epoch or 0, number, 0 if common else shard.index) >> 1)

    def read_share(self, shard: Shard, sharding: str) -> Iterator[Any]:
        this_pass = object()
        for step in self.filters:
            step.apply_sharding(shard.count, shard.index)
            setattr(step, _PASS, this_pass)
        try:
            yield from read_whole(self._pipe, sharding)
        finally:
            # The user's pipe is whole again, unless a later pass has taken it over.
            for step in self.filters:
                if vars(step).get(_PASS) is this_pass:
                    step.apply_sharding(1, 0)
                    delattr(step, _PASS)
