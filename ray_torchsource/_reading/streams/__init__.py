"""Splitting a stream at its source, with one small adapter per kind of dataset."""

from collections.abc import Iterator
from typing import Any

from ray_torchsource._checks import one_of
from ray_torchsource._reading.streams.base import Adapter, Shard, Split
from ray_torchsource._reading.streams.datapipes import DataPipe
from ray_torchsource._reading.streams.hugging_face import HuggingFaceStream
from ray_torchsource._reading.streams.own import OwnDataset
from ray_torchsource._reading.streams.plain import PlainStream, SelfSharding

__all__ = ["SHARDINGS", "Shard", "Split", "find_split", "read_shard"]

SHARDINGS = ("auto", "worker_info", "none")


def find_split(dataset: Any, sharding: str) -> Split:
    """Says how far `dataset` can be split, without consuming it."""
    split = _adapter(dataset, sharding).split()
    if sharding == "none":
        return Split(split.kind, 1, 'sharding="none" was passed. Leave it out to split where that is safe.')
    return split


def read_shard(dataset: Any, shard: Shard, sharding: str) -> Iterator[Any]:
    """Returns the samples of one shard. Shards beyond what the dataset can fill are empty."""
    if shard.count > 1 and (split := find_split(dataset, sharding)).max_shards == 1:
        raise ValueError(f"This {split.kind} cannot be read in {shard.count} shards: {split.reason}")
    return _adapter(dataset, sharding).read(shard)


def _adapter(dataset: Any, sharding: str) -> Adapter:
    one_of("sharding", sharding, SHARDINGS)
    if OwnDataset.takes(dataset):
        return OwnDataset(dataset, sharding)
    if HuggingFaceStream.takes(dataset):
        return HuggingFaceStream(dataset, sharding)
    if DataPipe.takes(dataset):
        return DataPipe(dataset, sharding)
    return (SelfSharding if sharding == "worker_info" else PlainStream)(dataset, sharding)
