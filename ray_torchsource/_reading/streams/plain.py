"""Our own streams, and those that we know nothing about: read whole, or sharded on the user's word."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import get_worker_info

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.web_dataset import (
    allowed_to_be_empty,
    counts_per_worker,
    is_resampled,
    on_one_node,
    shuffles_before_it_splits,
)
from ray_torchsource._core.torch_compat.workers import EmulatedWorker, iterate_as_worker
from ray_torchsource._reading.streams.base import USE_A_FACTORY, Adapter, Shard, Split

WITH_EPOCH = "with_epoch(n) would give n samples in each shard. Leave it out, and use limit(n) if need be."


class OwnDataset(Adapter):
    """Our own streams, which have a method `_read_shard(shard)` and take any number of shards."""

    def takes(self, dataset: object, sharding: str) -> bool:
        # `_read_shard` would bypass a subclass's own `__iter__`.
        owner = next((cls for cls in type(dataset).__mro__ if "__iter__" in vars(cls)), object)
        return "_read_shard" in vars(owner)

    def split(self, dataset: Any, sharding: str) -> Split:
        return Split(type(dataset).__name__, None)

    def read(self, dataset: Any, shard: Shard, sharding: str) -> Iterator[Any]:
        return dataset._read_shard(shard)


class PlainStream(Adapter):
    def takes(self, dataset: object, sharding: str) -> bool:
        return True

    def split(self, dataset: Any, sharding: str) -> Split:
        return Split(
            _kind(dataset),
            1,
            f"nothing shows that {type(dataset).__name__} can be split. If it shards itself by "
            f'get_worker_info(), as a WebDataset does, pass sharding="worker_info"; or {USE_A_FACTORY}.',
        )

    def read(self, dataset: Any, shard: Shard, sharding: str) -> Iterator[Any]:
        set_epoch(dataset, shard)
        return read_whole(shard.tapped(dataset), sharding)


class SelfSharding(Adapter):
    def takes(self, dataset: object, sharding: str) -> bool:
        return sharding == "worker_info"

    def split(self, dataset: Any, sharding: str) -> Split:
        if counts_per_worker(dataset) and not is_resampled(dataset):
            return Split(_kind(dataset), 1, WITH_EPOCH)
        if shuffles_before_it_splits(dataset):
            fix = "Shuffle after it, or with detshuffle."
            return Split(
                _kind(dataset), 1, f"it shuffles before split_by_worker, so shards would overlap. {fix}"
            )
        return Split(_kind(dataset), None)

    def read(self, dataset: Any, shard: Shard, sharding: str) -> Iterator[Any]:
        set_epoch(dataset, shard)
        return read_as_worker(shard.tapped(dataset), shard)


def _kind(dataset: object) -> str:
    return "WebDataset" if is_instance(dataset, "webdataset", "DataPipeline") else "stream"


def set_epoch(dataset: Any, shard: Shard) -> None:
    if shard.epoch is not None and callable(getattr(type(dataset), "set_epoch", None)):
        dataset.set_epoch(shard.epoch)


def read_whole(samples: Iterable[Any], sharding: str) -> Iterator[Any]:
    """Iterates with `get_worker_info()` hidden, so that nothing inside takes a share of its own."""
    # "none" is for data that is already split, perhaps by WebDataset's own look at the ranks.
    if sharding != "none":
        samples = on_one_node(samples)
    return iter(samples) if get_worker_info() is None else iterate_as_worker(samples, None)


def read_as_worker(dataset: Any, shard: Shard) -> Iterator[Any]:
    """Iterates as DataLoader worker `shard.index` of `shard.count` would."""
    if shard.count == 1:
        return read_whole(dataset, "worker_info")
    # As in a DataLoader, `seed - id` is the same in all workers.
    seed = (mix(shard.seed, shard.epoch or 0) >> 2) + shard.index
    worker = EmulatedWorker(shard.index, shard.count, seed, dataset)
    source = allowed_to_be_empty(dataset) if shard.index else dataset
    samples = iterate_as_worker(on_one_node(source), worker)
    return chain(_first_if_asked(samples, worker), samples)


def _first_if_asked(samples: Iterator[Any], worker: EmulatedWorker) -> Iterator[Any]:
    for sample in samples:
        if "id" not in worker.asked:
            raise ValueError(
                f'sharding="worker_info" was passed, but {type(worker.dataset).__name__} gave a sample '
                "without reading get_worker_info().id, so every shard would repeat the same rows. "
                "Shard by that id in __iter__, or leave `sharding` out."
            )
        yield sample
        return
