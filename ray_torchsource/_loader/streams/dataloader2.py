"""torchdata's DataLoader2: its reading services stay in charge, behind one of ours for the ranks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.datapipes import (
    datapipe_branches,
    is_sharding_filter,
    shard_across_ranks,
)
from ray_torchsource._loader.source import Options
from ray_torchsource._loader.streams.base import Opening, Setting, Stream, Task, even_groups
from ray_torchsource._reading.streams import Shard, find_split


def dataloader2_stream(loader: Any, options: Options) -> tuple["PipelineStream", Options]:
    """The stream of its batches, and the options under which to read it."""
    from torchdata.dataloader2 import DistributedReadingService

    if loader.datapipe is None or loader.valid_iterator_id is not None:
        raise ValueError("This DataLoader2 has no DataPipe, or has been iterated over. Pass a new one.")
    if options.sharding == "worker_info":
        raise ValueError(
            'sharding="worker_info" does not apply to a DataLoader2, which has no get_worker_info(). '
            "Put .sharding_filter() in its DataPipe."
        )
    services = _flatten(loader.reading_service)
    distributed = any(isinstance(service, DistributedReadingService) for service in services)
    _check_filters(loader.datapipe, services, distributed)
    if distributed:
        # That service ends the epoch on all ranks when one runs out.
        options = replace(options, uneven="exact")
    already_split = distributed or options.sharding == "none"
    return PipelineStream(loader.datapipe, services, already_split=already_split), options


class PipelineStream(Stream):
    """Each rank runs one DataLoader2, on its share of the pipe if that has filters."""

    def __init__(self, pipe: Any, services: list[Any], *, already_split: bool) -> None:
        self.dataset = pipe
        self._max_shards = find_split(pipe, "auto").max_shards
        self.already_split = already_split
        self._services = services
        self._built: tuple[_RankService, Any] | None = None

    def is_dealt_by_sample(self) -> bool:
        return self._max_shards == 1

    def open(self, task: Task, setting: Setting) -> Opening:
        shards = even_groups(task.readers, self._max_shards)
        copy, index = divmod(task.reader, shards)
        shard = Shard(index, shards, task.seed, task.epoch)
        return Opening(lambda: self._read(shard, task.rank), index, copy, task.readers // shards)

    def _read(self, shard: Shard, rank: int) -> Iterator[Any]:
        from torchdata.dataloader2 import DataLoader2, SequentialReadingService

        ours = _RankService(shard.index, shard.count, rank if self.already_split else shard.index)
        # The loader is kept, since its workers last from one epoch to the next.
        if self._built is None or vars(self._built[0]) != vars(ours):
            service = SequentialReadingService(ours, *self._services)
            self._built = ours, DataLoader2(self.dataset, reading_service=service)
        loader = self._built[1]
        loader.seed(mix(shard.seed, shard.epoch or 0))
        yield from loader


class _RankService:
    """A reading service that gives the pipe to shard `index` of `count`, and seeds it for `owner`."""

    def __init__(self, index: int, count: int, owner: int) -> None:
        self._index = index
        self._count = count
        self._owner = owner

    def initialize(self, datapipe: Any) -> Any:
        if self._count > 1:
            shard_across_ranks(datapipe, self._index, self._count)
        self._pipe = datapipe
        return datapipe

    def initialize_iteration(self, seed_generator: Any, iter_reset_fn: Any = None) -> Any:
        from torchdata.dataloader2.graph import set_graph_random_seed

        # Shuffles before a filter keep the seed that all ranks share; all later draws are this rank's own.
        set_graph_random_seed(self._pipe, seed_generator.spawn(self._owner, inplace=True))
        return iter_reset_fn

    def finalize_iteration(self) -> None:
        pass

    def finalize(self) -> None:
        pass


def _flatten(service: Any) -> list[Any]:
    if service is None:
        return []
    members = getattr(service, "reading_services", None)
    return [service] if members is None else [inner for member in members for inner in _flatten(member)]


def _check_filters(pipe: Any, services: list[Any], distributed: bool) -> None:
    """Refuses a pipe that the user's own services would repeat in silence."""
    from torchdata.datapipes.iter import ShardingRoundRobinDispatcher

    # A worker_init_fn may do the sharding itself.
    parallel = any(
        getattr(s, "num_workers", 0) > 1 and not getattr(s, "worker_init_fn", None) for s in services
    )
    if not (parallel or distributed):
        return
    for branch in datapipe_branches(pipe):
        dispatched = not distributed and any(
            isinstance(step, ShardingRoundRobinDispatcher) for step in branch
        )
        if not (dispatched or any(map(is_sharding_filter, branch))):
            raise ValueError(
                f"The branch from {type(branch[-1]).__name__} has no sharding filter, so every process of "
                "this DataLoader2 would repeat its samples. Add .sharding_filter() to it."
            )
