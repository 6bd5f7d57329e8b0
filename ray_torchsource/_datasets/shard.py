"""One reader's share of a stream."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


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
