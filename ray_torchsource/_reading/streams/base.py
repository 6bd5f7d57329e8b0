"""What the adapters have in common."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from ray_torchsource._datasets.shard import Shard

USE_A_FACTORY = "pass a factory with the parameters (shard_index, num_shards)"


@dataclass(frozen=True)
class Split:
    """How far a stream can be split: into any number of shards if `max_shards` is None.

    If it is 1, `reason` says why, and how to go parallel.
    """

    kind: str
    max_shards: int | None
    reason: str | None = None


class Adapter(Protocol):
    """One kind of stream. `sharding` is the user's option of that name."""

    def takes(self, dataset: object, sharding: str) -> bool:
        """Whether `dataset` is of this kind. It imports no optional package to find out."""

    def split(self, dataset: Any, sharding: str) -> Split:
        """How far `dataset` can be split with its rows unchanged. It takes no sample."""

    def read(self, dataset: Any, shard: Shard, sharding: str) -> Iterator[Any]:
        """The samples of one shard. Shards beyond what the dataset can fill are empty."""
