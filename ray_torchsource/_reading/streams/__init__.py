"""Splitting a stream at its source, with one small adapter per kind of dataset."""

from collections.abc import Iterator
from typing import Any

from ray_torchsource._core.checks import one_of
from ray_torchsource._reading.options import SHARDINGS
from ray_torchsource._reading.streams.base import Adapter, Shard, Split
from ray_torchsource._reading.streams.datapipes import DataPipe
from ray_torchsource._reading.streams.hugging_face import HuggingFaceStream
from ray_torchsource._reading.streams.plain import OwnDataset, PlainStream, SelfSharding

__all__ = ["ADAPTERS", "Shard", "Split", "find_split", "read_shard"]

# The first that takes a dataset reads it.
ADAPTERS: tuple[Adapter, ...] = OwnDataset(), HuggingFaceStream(), DataPipe(), SelfSharding(), PlainStream()


def find_split(dataset: Any, sharding: str) -> Split:
    """Says how far `dataset` can be split, without consuming it."""
    split = adapter_for(dataset, sharding).split(dataset, sharding)
    if sharding == "none":
        return Split(split.kind, 1, 'sharding="none" was passed. Leave it out to split where that is safe.')
    return split


def read_shard(dataset: Any, shard: Shard, sharding: str) -> Iterator[Any]:
    """Returns the samples of one shard. Shards beyond what the dataset can fill are empty."""
    if shard.count > 1 and (split := find_split(dataset, sharding)).max_shards == 1:
        raise ValueError(f"This {split.kind} cannot be read in {shard.count} shards: {split.reason}")
    return adapter_for(dataset, sharding).read(dataset, shard, sharding)


def adapter_for(dataset: Any, sharding: str) -> Adapter:
    one_of("sharding", sharding, SHARDINGS)
    return next(adapter for adapter in ADAPTERS if adapter.takes(dataset, sharding))
