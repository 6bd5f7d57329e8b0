"""What the adapters have in common."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

USE_A_FACTORY = "pass a factory with the parameters (shard_index, num_shards)"


@dataclass(frozen=True)
class Shard:
    """Share `index` of `count`.

    `seed` is common to all shards of one pass. `epoch=None` leaves the dataset's own epoch alone.
    """

    index: int
    count: int
    seed: int = 0
    epoch: int | None = None
    always_reshuffles: bool = False  # As the epoch did that a loader state of version 1 lies in.
    # It is shown the object that the shard iterates over, and gives the one to use.
    tap: Callable[[Any], Any] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise ValueError(f"A shard's index must lie in range({self.count}), but got {self.index}.")

    def tapped(self, stream: Any) -> Any:
        return stream if self.tap is None else self.tap(stream)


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
