"""How a run goes through one dataset, and where it goes on after a failure."""

import logging
from dataclasses import dataclass
from typing import Any

from ray.data import DataContext, Dataset

from ray_torchsource._ray import compat
from ray_torchsource._ray.read.datasource import TorchDatasource
from ray_torchsource._ray.row_numbers import SEEN_SETTING
from ray_torchsource._ray.train.config import DatasetConfig
from ray_torchsource._ray.train.progress import Position, start_of
from ray_torchsource._reading.sameness.entries import differing_entries

logger = logging.getLogger(__name__)

_UNTRACED = (
    "its rows could not be traced through a later stage. A preprocessor must keep the rows in their "
    "order, and pass on unchanged a column that differs in every row, such as an index_column"
)
_HELD = "the loop takes batches before it has trained on the last, so it is not known which rows were seen"


@dataclass(frozen=True, kw_only=True)
class Course:
    """What the driver knows of one dataset before the run.

    Args:
        seeds: Those of its reads, which an unseeded read draws anew in each driver.
        is_shared: Whether the workers share each pass. If not, each has a position of its own.
        skips_seen_rows: False where the user or Ray sees to that.
        order: All that gives row numbers their meaning, besides a drawn seed. None if it has no numbers.
        obstacle: Why it has none.
    """

    seeds: list[int]
    is_shared: bool
    skips_seen_rows: bool
    order: dict[str, Any] | None = None
    obstacle: str | None = None

    def entry(self, seeds: list[int], positions: list[Position]) -> dict[str, Any]:
        """The dataset's entry in a run record. There is one position, or else one for each rank."""
        return {"seeds": seeds, "order": self.order, "positions": positions}

    def start(self, name: str, saved: dict[str, Any] | None, rank: int) -> Position:
        """Where a worker begins, given the dataset's entry in the last checkpoint."""
        if saved is None:
            return start_of(0)
        if "positions" not in saved:
            self._say_again(name, saved["epoch"], rank, "its checkpoint is of version 1, without rows")
            return start_of(saved["epoch"])
        positions = saved["positions"]
        position: Position = start_of(0) | positions[0 if self.is_shared else rank % len(positions)]
        if position["seen"] == []:
            return position
        if reason := self._reason_to_start_again(position, saved["order"]):
            self._say_again(name, position["epoch"], rank, reason)
            return start_of(position["epoch"], batches=position["batches"], trains=position["trains"])
        if not position["trains"] and self._speaks(rank):
            logger.warning(
                "Epoch %d of %r goes on without the %d rows that the checkpoint had seen. The loop did not "
                "use autograd, so nothing shows whether it skips batches itself or holds some ahead. If it "
                "does, it loses rows: pass DatasetConfig(skip_seen_rows=False).",
                position["epoch"],
                name,
                sum(stop - start for start, stop in position["seen"] or []),
            )
        return position

    def move(self, context: DataContext, position: Position) -> None:
        """Makes the next pass of the dataset that has `context` begin at `position`."""
        compat.set_passes_done(context, position["epoch"])
        if self.order is not None:
            context.set_config(SEEN_SETTING, position["seen"])
            compat.count_no_pass_for_schema(context)

    def _reason_to_start_again(self, position: Position, saved_order: dict[str, Any]) -> str | None:
        if self.order is None:
            return self.obstacle or "skip_seen_rows is off"
        if position["holds_batches"]:
            return _HELD
        if position["seen"] is None:
            return _UNTRACED if saved_order else "its checkpoint does not say which rows were seen"
        if changed := _changed_part(saved_order, self.order):
            return f"its {changed} has changed"
        return None

    def _say_again(self, name: str, epoch: int, rank: int, reason: str) -> None:
        if self.skips_seen_rows and self._speaks(rank):
            logger.warning("Epoch %d of %r starts again from its first row, since %s.", epoch, name, reason)

    def _speaks(self, rank: int) -> bool:
        """One worker logs for all that have the same position."""
        return rank == 0 or not self.is_shared


def plan_course(data: Dataset, config: DatasetConfig, *, is_dealt_by_user: bool) -> Course:
    """`is_dealt_by_user` says that a subclass of Ray's `DataConfig` makes the shards."""
    reads = reads_of(data)
    seeds = [read._seed for read in reads]
    is_shared = bool(config.split) or is_dealt_by_user
    if not config.skip_seen_rows:
        return Course(seeds=seeds, is_shared=is_shared, skips_seen_rows=False)
    obstacle = "a DataConfig of yours makes its shards" if is_dealt_by_user else _obstacle(data, config)
    if obstacle:
        return Course(seeds=seeds, is_shared=is_shared, skips_seen_rows=True, obstacle=obstacle)
    (read,) = reads
    options = read._options
    plan = read._prepare()
    order = {
        "length": plan.length,
        "listing": plan.listings,
        "shuffle": bool(options.shuffle),
        "seed": options.seed,
        "epoch": options.epoch,
        "split": is_shared,
    }
    return Course(seeds=seeds, is_shared=is_shared, skips_seen_rows=True, order=order)


def reads_of(data: Dataset) -> list[TorchDatasource]:
    return [source for source in compat.datasources(data) if isinstance(source, TorchDatasource)]


def _changed_part(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    for part in now:
        if part != "listing" and then[part] != now[part]:
            return part
    if differing := differing_entries(then["listing"], now["listing"]):
        return f"list {differing}"
    return None


def _obstacle(data: Dataset, config: DatasetConfig) -> str | None:
    reads = reads_of(data)
    if not reads:
        return "it is not read by from_torch in each epoch"
    if stages := compat.stages_on_rows(data):
        return f"Ray's {stages[0]} follows the read. A preprocessor can do the work of a map"
    plan = reads[0]._prepare()
    if plan.length is None:
        return "it is a stream"
    if plan.in_turn:
        return "each sample depends on those fetched before it"
    if config.global_shuffle:
        return "global_shuffle is on. from_torch(..., shuffle=True) is global too, and can go on"
    if not config.use_stream_api:
        return "use_stream_api is off"
    return None
