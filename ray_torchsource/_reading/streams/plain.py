"""Streams that we know nothing about: read whole, or sharded on the user's word."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import get_worker_info

from ray_torchsource._reading.streams import web_dataset
from ray_torchsource._reading.streams.base import USE_A_FACTORY, Adapter, Shard, Split
from ray_torchsource._sampling.permutation import mix
from ray_torchsource._torch_compat import EmulatedWorker, iterate_as_worker


class PlainStream(Adapter):
    def split(self) -> Split:
        return Split(
            web_dataset.kind(self.dataset),
            1,
            f"nothing shows that {type(self.dataset).__name__} can be split. If it shards itself by "
            f'get_worker_info(), as a WebDataset does, pass sharding="worker_info"; or {USE_A_FACTORY}.',
        )

    def read(self, shard: Shard) -> Iterator[Any]:
        set_epoch(self.dataset, shard)
        return read_whole(self.dataset, self.sharding)


class SelfSharding(Adapter):
    def split(self) -> Split:
        return Split(web_dataset.kind(self.dataset), None)

    def read(self, shard: Shard) -> Iterator[Any]:
        set_epoch(self.dataset, shard)
        return read_as_worker(self.dataset, shard)


def set_epoch(dataset: Any, shard: Shard) -> None:
    if shard.epoch is not None and callable(getattr(type(dataset), "set_epoch", None)):
        dataset.set_epoch(shard.epoch)


def read_whole(samples: Iterable[Any], sharding: str) -> Iterator[Any]:
    """Iterates with `get_worker_info()` hidden, so that nothing inside takes a share of its own."""
    # "none" is for data that is already split, perhaps by WebDataset's own look at the ranks.
    if sharding != "none":
        samples = web_dataset.on_one_node(samples)
    return iter(samples) if get_worker_info() is None else iterate_as_worker(samples, None)


def read_as_worker(dataset: Any, shard: Shard) -> Iterator[Any]:
    """Iterates as DataLoader worker `shard.index` of `shard.count` would."""
    if shard.count == 1:
        return read_whole(dataset, "worker_info")
    # As in a DataLoader, `seed - id` is the same in all workers.
    seed = (mix(shard.seed, shard.epoch or 0) >> 2) + shard.index
    worker = EmulatedWorker(shard.index, shard.count, seed, dataset)
    source = web_dataset.allowed_to_be_empty(dataset) if shard.index else dataset
    samples = iterate_as_worker(web_dataset.on_one_node(source), worker)
    return chain(_first_if_asked(samples, worker), samples)


def _first_if_asked(samples: Iterator[Any], worker: EmulatedWorker) -> Iterator[Any]:
    for sample in samples:
        if not worker.asked:
            raise ValueError(
                f'sharding="worker_info" was passed, but {type(worker.dataset).__name__} gave a sample '
                "without reading get_worker_info().id, so every shard would repeat the same rows. "
                "Shard by that id in __iter__, or leave `sharding` out."
            )
        yield sample
        return
