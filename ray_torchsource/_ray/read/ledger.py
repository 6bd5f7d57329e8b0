"""What one read task settles with the others: skipped samples, column types, and its own replays."""

import json
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ray_torchsource._columns.layout import Carry, Layout
from ray_torchsource._core.errors import SampleError
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._core.storage import redact
from ray_torchsource._ray import compat
from ray_torchsource._ray.monitor.host import Client
from ray_torchsource._ray.monitor.reads import Agree, Compare, Skip
from ray_torchsource._ray.read.indexed import disagreement
from ray_torchsource._ray.read.plan import Plan
from ray_torchsource._reading.budget import ErrorBudget, sample_error
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._reading.sameness.beginnings import BEGUN, NOT_BEGUN, WatchedShard, lost_samples
from ray_torchsource._reading.sameness.entries import differing_entries
from ray_torchsource._reading.sameness.overlaps import repeated_rows
from ray_torchsource._reading.samples import BadSample, Chunk, Failure


def replay_may_differ(plan: Plan, options: ReadOptions) -> bool:
    if plan.length is None or options.max_errors or not plan.repeatable:
        return plan.length != 0
    return bool(plan.draws) and (options.io_threads > 1 or options.retries > 0)


def open_columns(plan: Plan, options: ReadOptions) -> bool:
    """Whether some column's type is still unknown, so that tasks could each find another."""
    if isinstance(options.unpack, Carry):
        return False
    return plan.layout is None or None in plan.layout.signatures().values()


@dataclass
class Ledger:
    plan: Plan
    options: ReadOptions
    server: Client | None
    pass_id: str
    task: int
    cuts_of: str
    file_of: Callable[[int], str | None] = lambda index: None
    skipped: set[int] = field(default_factory=set)
    _settled: set[str] = field(default_factory=set)

    def fail(self, index: int, sample: Failure | None) -> None:
        """Skips a bad sample, if the whole read's budget allows it, or raises."""
        is_stream = self.plan.length is None
        bad = BadSample.of(index, sample, in_stream=is_stream)
        if (file := self.file_of(index)) and file not in bad.reason:
            bad = bad._replace(reason=redact(f"{file}: {bad.reason}"))
        max_errors = self.options.max_errors
        # The server keeps the budget, since all tasks share it.
        skip = Skip(self.pass_id, (self.task, index), index, bad.reason, max_errors)
        if max_errors and self.server and not bad.ends_stream and self.server.ask(skip):
            self.skipped.add(index)
            return
        name = self.plan.name
        if is_stream and self.plan.split.max_shards != 1:
            name += f" (shard {self.task})"
        fix = ErrorBudget(max_errors, "The read").fix_for(bad)
        raise sample_error(bad, name, fix) from (sample.error if sample else None)

    def record(self, number: int, content: Hashable) -> None:
        """Ray splices a retried task's blocks by number, unchecked, so each must equal the first try's."""
        if self.server and self.server.ask(Agree(self.pass_id, (self.task, number), content)) != content:
            raise RuntimeError(
                f"Read task {self.task} of {self.plan.name} was run again after a fault, and its replay "
                f"differs at block {number}, so rows would be lost or repeated. Make it give the same "
                "samples each time: take its order and its random sizes from fixed seeds, or from the global "
                "generators of random, NumPy or torch, and not from a clock, a queue or threads."
            )

    def begin_shard(self, *, is_retry: bool) -> int:
        """Notes that this task begins. Returns what an earlier attempt noted of the shard's first sample."""
        if not (self.server and self.plan.live):  # A look has shown that the stream can be read again.
            return NOT_BEGUN
        earlier = None
        if is_retry:
            earlier = self._agree("first", None) or self._agree("begun", None)
        self._agree("begun", BEGUN)
        return earlier or NOT_BEGUN

    def checked_chunks(self, chunks: Iterator[Chunk], shard: WatchedShard) -> Iterator[Chunk]:
        """Raises if the shard repeats another, or if an earlier attempt has used up some of its samples."""
        is_first_noted = not self.plan.live
        for chunk in chain(chunks, [None]):
            if shard.has_lost_samples:
                raise lost_samples(self.plan.name, self.task)
            if not is_first_noted:
                self._agree("first", shard.first)
                is_first_noted = True
            beginning = shard.take_beginning()
            if beginning and (other := self._ask(Compare(self.pass_id, beginning))) is not None:
                raise repeated_rows(self.plan.name, self.task, other)
            if chunk is not None:
                yield chunk

    def _agree(self, subject: str, value: int | None) -> int | None:
        return self._ask(Agree(self.pass_id, (self.task, subject), value))

    def _ask(self, message: object) -> Any:
        with RandomStream(0):  # Whatever Ray draws must not move the stream's generators.
            return self.server.ask(message) if self.server else None

    def cut(self, number: int, fetched: int | None = None) -> int | None:
        """Where a block that was cut by the clock ends, for a replay to cut there too. None only asks."""
        # A later stage that deals rows by position needs the same blocks in every pass.
        scope = "every pass" if compat.is_split_by_position() else self.pass_id
        message = Agree(scope, (self.cuts_of, self.task, number), fetched)
        return self.server.ask(message) if self.server else None

    def settle_entries(self, ours: dict[str, int]) -> None:
        """Raises if this task's build lists its samples otherwise than that of the pass's first task."""
        if not ours:
            return
        if self.server:
            first = self.server.ask(Agree(self.pass_id, (self.cuts_of, "entries"), ours))
        else:  # These few bytes are not worth the second that a server takes to start.
            first = json.loads(compat.first_note(f"entries:{self.pass_id}", json.dumps(ours).encode()))
        if differing := differing_entries(first, ours):
            raise disagreement(self.plan, f"they differ in the list {differing}")

    def settle_columns(self, layout: Layout, first_index: int) -> None:
        """Ray would pad or cast a column that two tasks typed differently."""
        if self.server is None or not open_columns(self.plan, self.options):
            return
        known = self.plan.layout.signatures() if self.plan.layout else {}
        found = {
            f"column {name!r}": kind for name, kind in layout.signatures().items() if not known.get(name)
        }
        if self.plan.layout is None:
            found = {"the list of columns": str(sorted(layout.names)), **found}
        for subject, kind in found.items():
            if kind is None or subject in self._settled:
                continue
            if (agreed := self.server.ask(Agree(self.pass_id, subject, kind))) != kind:
                raise SampleError(
                    f"In the block of {self.plan.name} from sample {first_index} on, {subject} is {kind}, "
                    f"but elsewhere it is {agreed}. Give every sample the same fields, dtypes and ranks.",
                    first_index,
                )
            self._settled.add(subject)
