"""A read's server: its replay records, its error budget and its skipped samples."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ray_torchsource._ray.monitor.totals import TotalsServer
from ray_torchsource._reading.budget import ErrorBudget
from ray_torchsource._reading.sameness.overlaps import Beginning, Overlaps
from ray_torchsource._reading.samples import BadSample

# Nobody reports that a pass has ended, and a silent one may only be paused, as a training epoch is during
# validation. So the pass that has been silent the longest goes only once there are this many records.
MAX_OTHER_RECORDS = 1_000_000


@dataclass(frozen=True)
class Agree:
    """Is answered with the first value that was sent for (pass_id, key). A value of None only asks."""

    pass_id: str
    key: Hashable
    value: Any


@dataclass(frozen=True)
class Compare:
    """Is answered with another shard of the pass that this one repeats, or with None."""

    pass_id: str
    beginning: Beginning


@dataclass(frozen=True)
class Skip:
    """Asks to skip a sample. Is answered False once the pass has more distinct keys than `budget`."""

    pass_id: str
    key: Hashable
    index: int
    cause: str
    budget: int


@dataclass(frozen=True)
class GetSkipped:
    """Is answered with the skipped indices, sorted. One that several passes skipped comes once."""


@dataclass
class _Records:
    agreed: dict[Hashable, Any] = field(default_factory=dict)
    budget: ErrorBudget | None = None
    indices: Counter[int] = field(default_factory=Counter)
    overlaps: Overlaps = field(default_factory=Overlaps)
    messages: int = 0


class ReadServer(TotalsServer):
    """What a read's tasks must share, and their totals."""

    def __init__(self) -> None:
        super().__init__()
        self._passes: OrderedDict[str, _Records] = OrderedDict()
        self._messages = 0
        self._skipped: Counter[int] = Counter()
        self.register(Agree, self._agree)
        self.register(Compare, self._compare)
        self.register(Skip, self._skip)
        self.register(GetSkipped, self._get_skipped)

    def _records(self, pass_id: str, added: int = 1) -> _Records:
        records = self._passes.setdefault(pass_id, _Records())
        self._passes.move_to_end(pass_id)
        records.messages += added
        self._messages += added
        while self._messages - records.messages > MAX_OTHER_RECORDS:
            self._messages -= self._passes.popitem(last=False)[1].messages
        return records

    def _agree(self, message: Agree) -> Any:
        agreed = self._records(message.pass_id).agreed
        return (
            agreed.get(message.key)
            if message.value is None
            else agreed.setdefault(message.key, message.value)
        )

    def _compare(self, message: Compare) -> int | None:
        weight = max(1, len(message.beginning.samples))
        return self._records(message.pass_id, weight).overlaps.add(message.beginning)

    def _skip(self, message: Skip) -> bool:
        records = self._records(message.pass_id)
        index = message.index
        budget = records.budget = records.budget or ErrorBudget(message.budget, "The read")
        used_before = budget.used
        may_skip = budget.skip(BadSample(index, message.cause), identity=message.key)
        if budget.used > used_before:
            # A stream counts positions per shard, so one pass can skip two samples at one index.
            records.indices[index] += 1
            self._skipped[index] = max(self._skipped[index], records.indices[index])
        return may_skip

    def _get_skipped(self, _: GetSkipped) -> list[int]:
        return sorted(self._skipped.elements())
