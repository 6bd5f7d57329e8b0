"""Our own streams, which have a method `_read_shard(shard)` and take any number of shards."""

from collections.abc import Iterator
from typing import Any

from ray_torchsource._reading.streams.base import Adapter, Shard, Split


class OwnDataset(Adapter):
    @staticmethod
    def takes(dataset: object) -> bool:
        # `_read_shard` would bypass a subclass's own `__iter__`.
        owner = next((cls for cls in type(dataset).__mro__ if "__iter__" in vars(cls)), object)
        return "_read_shard" in vars(owner)

    def split(self) -> Split:
        return Split(type(self.dataset).__name__, None)

    def read(self, shard: Shard) -> Iterator[Any]:
        return self.dataset._read_shard(shard)
