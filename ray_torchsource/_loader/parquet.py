"""A `ParquetDataset`, dealt by position: each worker reads one stretch of the epoch, which is its lane.

What is left of an epoch is then a few ranges of positions, which any number of ranks and workers can share.
"""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from ray_torchsource._datasets.parquet.positions import Positions
from ray_torchsource._loader import state
from ray_torchsource._loader.fetching import Epoch
from ray_torchsource._loader.indexed import IndexedSource, Opened
from ray_torchsource._loader.memory import Memory
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.source import WORKER_SETTINGS, Channels, Options, Pass
from ray_torchsource._loader.state import Order, Place, Saved
from ray_torchsource._reading.sameness.builds import Description
from ray_torchsource._reading.sameness.contents import Contents


@dataclass(frozen=True)
class Lanes:
    """An order of the ranges in `left`, in which each step of each rank comes from one lane, in turn.

    `base` positions of the epoch came before it. What does not fill a step of every lane comes last.
    """

    left: list[list[int]]
    base: int
    window: int
    ranks: int
    workers: int
    size: int

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.cumsum([0, *(stop - start for start, stop in self.left)])

    @cached_property
    def _length(self) -> int:
        return int(self._bounds[-1])

    @cached_property
    def _lane(self) -> int:
        return self._length // (self.ranks * self.workers * self.size) * self.size

    def reach(self, start: int, stop: int) -> int:
        return min(stop, self._length)

    def at(self, positions: range) -> list[int]:
        dealt = np.arange(positions.start, positions.stop, positions.step) % self._length
        taken, rank = np.divmod(dealt, self.ranks)
        step, within = np.divmod(taken, self.size)
        turn, worker = np.divmod(step, self.workers)
        in_lanes = (rank * self.workers + worker) * self._lane + turn * self.size + within
        places = np.where(turn * self.size < self._lane, in_lanes, dealt)
        ranges = self._bounds.searchsorted(places, "right") - 1
        return (places - self._bounds[ranges] + np.array(self.left)[ranges, 0]).tolist()

    def left_after(self, position: int) -> list[list[int]]:
        """The ranges that are left once all ranks have taken the steps up to `position`."""
        dealt, lanes = position - self.base, self.ranks * self.workers
        turns, rest = divmod(dealt // self.ranks, self.workers * self.size)
        had = (
            turns * self.size + min(max(rest - lane % self.workers * self.size, 0), self.size)
            for lane in range(lanes)
        )
        places = [(n * self._lane + count, (n + 1) * self._lane) for n, count in enumerate(had)]
        return [
            [start + max(first - bound, 0), min(start + last - bound, stop)]
            for first, last in [*places, (max(dealt, lanes * self._lane), self._length)]
            for (start, stop), bound in zip(self.left, self._bounds.tolist(), strict=False)
            if max(first, bound) < min(last, bound + stop - start)
        ]


class ParquetSource(IndexedSource):
    def __init__(self, loader: DataLoader, options: Options, memory: Memory) -> None:
        options = replace(options, sharding="auto")
        self._rows = Positions(loader.dataset)  # type: ignore[arg-type]
        kept = (*WORKER_SETTINGS, "batch_size", "drop_last", "collate_fn", "worker_init_fn")
        rows: Any = self._rows
        super().__init__(DataLoader(rows, **{name: getattr(loader, name) for name in kept}), options, memory)
        self.order, self._workers = Order.PARQUET, options.remote_workers or loader.num_workers or 1
        self._resumed: tuple[int, Lanes] | None = None
        self._window = 1

    def with_epochs(self) -> list[Any]:
        return [self._rows.users]

    def save(self, place: Place, seed: int, ranks: Ranks) -> dict[str, Any]:
        lanes = json.dumps(asdict(self._lanes(place, ranks)))
        return super().save(place, seed, ranks) | {"lanes": lanes, "shuffle": int(self._rows.users._shuffle)}

    def restore(self, saved: Saved, ranks: Ranks) -> Place:
        place = super().restore(saved, ranks)
        state.check_data(saved, {"shuffle": int(self._rows.users._shuffle)} if place.begun else {})
        self._resumed = place.epoch, Lanes(**json.loads(saved.fields["lanes"]))
        return place

    def _lanes(self, place: Place, ranks: Ranks) -> Lanes:
        layout = {"ranks": ranks.count, "workers": self._workers, "size": self._batch_size}
        if not place.begun:
            self._resumed = None
        if self._resumed is None or self._resumed[0] != place.epoch:
            return Lanes(
                [[0, len(self._rows)]], 0, self._rows.window_for(ranks.count * self._workers), **layout
            )
        epoch, lanes = self._resumed
        if lanes != replace(lanes, **layout):  # type: ignore[arg-type]
            self._resumed = (
                epoch,
                Lanes(lanes.left_after(place.position), place.position, lanes.window, **layout),
            )
        return self._resumed[1]

    def start(self, place: Place, seed: int, ranks: Ranks, channels: Channels) -> Pass:
        opened = super().start(place, seed, ranks, channels)
        # Its positions mean nothing to the user.
        return opened._replace(pieces=(piece._replace(indices=None) for piece in opened.pieces))

    def _open(self, place: Place, seed: int, ranks: Ranks, *, keep: bool = False) -> Opened:
        self._window = (lanes := self._lanes(place, ranks)).window
        return Opened(lanes, ranks)

    def _deals_runs(self) -> bool:
        return False

    def _order_follows_seed(self) -> bool:
        return self._rows.users._shuffle

    def _entries(self, place: Place, seed: int) -> dict[str, int]:
        return {}

    def _uneven(self, ranks: Ranks) -> str:
        """As for any stream, ranks without a process group get each row once."""
        return "exact" if ranks.count > 1 and ranks.group is None else self._options.uneven

    def _epoch(self, place: Place, seed: int) -> Epoch:
        return Epoch(place.epoch, seed, self._window)

    def _contents(self, place: Place, seed: int) -> Contents:
        """The footers stand for the rows, since a look at six of them would read six row groups."""
        digest = self._rows.users._digest()
        description = Description(lists={"of files": digest >> 28})  # Its lower bits are all 0.
        return Contents(description, {"data:files": digest}, blind=False, opaque=False)
