"""A read's server: its replay records, its error budget and its skipped samples."""

import logging
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from ray_torchsource.monitor.runs import Runs
from ray_torchsource.monitor.server import JobServer
from ray_torchsource.monitor.totals import Add, GetTotals, Tally

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agree:
    """Is answered with the first value that was sent for (run, key). A run is one pass of one read."""

    run: str
    key: Hashable
    value: Any


@dataclass(frozen=True)
class Skip:
    """Asks to skip a sample. Is answered False once the run has more distinct keys than `budget`."""

    run: str
    key: Hashable
    index: int
    cause: str
    budget: int


@dataclass(frozen=True)
class GetSkipped:
    """Is answered with the skipped indices, sorted. One that several runs skipped comes once."""


class ReadServer(JobServer):
    """What a read's tasks must share, and their totals."""

    def __init__(self) -> None:
        self._runs = Runs()
        self._skipped: Counter[int] = Counter()
        tally = Tally()
        self.register(Add, tally.add)
        self.register(GetTotals, tally.get)
        self.register(Agree, self._agree)
        self.register(Skip, self._skip)
        self.register(GetSkipped, self._get_skipped)

    def _agree(self, message: Agree) -> Any:
        return self._runs[message.run].agreed.setdefault(message.key, message.value)

    def _skip(self, message: Skip) -> bool:
        run, index = self._runs[message.run], message.index
        is_new = message.key not in run.skipped
        run.skipped.add(message.key)
        if len(run.skipped) > message.budget:
            return False
        if is_new:
            # A stream counts positions per shard, so one run can skip two samples at one index.
            run.indices[index] += 1
            self._skipped[index] = max(self._skipped[index], run.indices[index])
            used = f"{len(run.skipped)} of max_errors={message.budget}"
            logger.warning("Skipped sample %d (%s): %s", index, used, message.cause)
        return True

    def _get_skipped(self, _: GetSkipped) -> list[int]:
        return sorted(self._skipped.elements())
