"""What one read task settles with the others: skipped samples, column types, and its own replays."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from ray_torchsource._columns.layout import Carry, Layout
from ray_torchsource._core.errors import ProcessDied, SampleError
from ray_torchsource._core.storage import redact
from ray_torchsource._datasets.indexed import BadSample, Failure
from ray_torchsource._datasets.options import ReadOptions
from ray_torchsource._ray import compat
from ray_torchsource._ray.monitor.host import Client
from ray_torchsource._ray.monitor.reads import Agree, Skip
from ray_torchsource._ray.read.plan import Plan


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
        error = sample.error if sample else None
        cause = BadSample.of(index, sample).reason
        if (file := self.file_of(index)) and file not in cause:
            cause = f"{file}: {cause}"
        cause = redact(cause)
        stream, budget = self.plan.length is None, self.options.max_errors
        if isinstance(error, ProcessDied) and stream:
            fix = "A stream cannot go on after that. Leave the sample out in the stream itself."
        elif stream and sample and not sample.in_conversion:
            fix = (
                "A stream cannot go on after an exception. Catch it there and yield None, with max_errors=N."
            )
        elif not (budget and self.server):
            fix = "Pass max_errors=N to skip up to N bad samples."
        elif self.server.ask(Skip(self.pass_id, (self.task, index), index, cause, budget)):
            self.skipped.add(index)
            return
        else:
            fix = f"The read has already skipped max_errors={budget} samples. Raise that, or mend the data."
        where = f" (shard {self.task})" if stream and self.plan.split.max_shards != 1 else ""
        message = f"sample {index} of {self.plan.name}{where} could not be read ({cause}).\n{fix}"
        raise SampleError(message, index) from error

    def record(self, number: int, content: Hashable) -> None:
        """Ray splices a retried task's blocks by number, unchecked, so each must equal the first try's."""
        if self.server and self.server.ask(Agree(self.pass_id, (self.task, number), content)) != content:
            raise RuntimeError(
                f"Read task {self.task} of {self.plan.name} was run again after a fault, and its replay "
                f"differs at block {number}, so rows would be lost or repeated. Make it give the same "
                "samples each time: take its order and its random sizes from fixed seeds, or from the global "
                "generators of random, NumPy or torch, and not from a clock, a queue or threads."
            )

    def cut(self, number: int, fetched: int | None = None) -> int | None:
        """Where a block that was cut by the clock ends, for a replay to cut there too. None only asks."""
        # A later stage that deals rows by position needs the same blocks in every pass.
        scope = "every pass" if compat.is_split_by_position() else self.pass_id
        message = Agree(scope, (self.cuts_of, self.task, number), fetched)
        return self.server.ask(message) if self.server else None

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
