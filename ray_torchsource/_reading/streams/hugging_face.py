"""Hugging Face's `IterableDataset`, split by its data sources."""

from collections.abc import Iterator
from typing import Any

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.torch_compat.hugging_face import (
    reshuffles_safely,
    stream_at_epoch,
    unsplittable_step,
)
from ray_torchsource._reading.streams.base import USE_A_FACTORY, Adapter, Shard, Split
from ray_torchsource._reading.streams.plain import read_whole

_KIND = "Hugging Face stream"


class HuggingFaceStream(Adapter):
    def takes(self, dataset: object, sharding: str) -> bool:
        return is_instance(dataset, "datasets", "IterableDataset")

    def split(self, dataset: Any, sharding: str) -> Split:
        if sharding != "worker_info" and (step := unsplittable_step(dataset)):
            return Split(
                _KIND,
                1,
                f"its step {step} could give other rows once it is split. Do that step after the read; "
                f'pass sharding="worker_info" if each shard may do it alone; or {USE_A_FACTORY}.',
            )
        if dataset.num_shards <= 1:
            advice = "Give it several data files, or use to_iterable_dataset(num_shards=N)."
            return Split(_KIND, 1, f"it has one data source. {advice}")
        return Split(_KIND, dataset.num_shards)

    def read(self, dataset: Any, shard: Shard, sharding: str) -> Iterator[Any]:
        stream = dataset
        if shard.epoch is not None and (shard.always_reshuffles or reshuffles_safely(dataset)):
            stream = stream_at_epoch(dataset, shard.epoch)
        if shard.count > 1:
            count = min(shard.count, stream.num_shards)
            if shard.index >= count:
                return iter(())
            # shard() sets the epoch back to 0.
            stream = stream_at_epoch(stream.shard(count, shard.index, contiguous=True), stream.epoch)
        # Inside a DataLoader worker it would split itself once more, and lose rows.
        return read_whole(shard.tapped(stream), sharding)
