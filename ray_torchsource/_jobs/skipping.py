"""In a worker, for data that cannot be read selectively: telling which samples are finished as they go by."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_torchsource._jobs.segments import Rows
from ray_torchsource._jobs.work import Work
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.finished import StampedKeys
from ray_torchsource._store.keys import Digests, Indices, KeySet, digests_of
from ray_torchsource._store.stamps import Stamps, Verdict, judge

_MOST_OPEN_BATCHES = 4
_PATIENCE_ROWS = 8192  # A batch whose samples are further apart is given up.


FinishedBatch = tuple[Indices, Rows]  # The row numbers of a batch that the folder holds, and its samples.


def by_stamp(finished: StampedKeys, left_out: Stamps) -> StampedKeys:
    """For samples whose keys a worker cannot know: it finds a row by its stamp, unless that is `left_out`."""
    stamps = np.where(np.isin(finished.stamps, left_out), np.uint64(0), finished.stamps)
    return StampedKeys(KeySet(_as_digests(stamps)), stamps)


def _as_digests(stamps: Stamps) -> Digests:
    return np.column_stack([stamps, np.zeros_like(stamps)])


@dataclass
class _Gathering:
    since: int
    found: dict[int, tuple[Entries, Any]] = field(default_factory=dict)  # By row number.


class Skipper:
    """It also gathers the samples of one finished batch, so that the job can score it again."""

    def __init__(self, work: Work, *, verify: bool) -> None:
        assert work.finished is not None
        self._finished = work.finished
        self._source = work.source
        self._verify = verify
        self._batches = work.batches
        self._batch_of = {int(n): batch for batch, numbers in enumerate(work.batches) for n in numbers}
        self._open: dict[int, _Gathering] = {}
        self._rows_seen = 0

    def look(
        self, entries: Entries, samples: list[Any]
    ) -> tuple[NDArray[np.bool_], bool, FinishedBatch | None]:
        """Which samples to skip, whether one of those has changed, and any batch that they complete."""
        digests = _as_digests(entries.stamps) if self._source.is_counted else digests_of(entries.keys)
        numbers = self._finished.keys.find(digests)
        stored = self._finished.stamps[numbers]
        verdicts = judge(
            stored, entries.stamps, entries.digests, verify=self._verify or self._source.is_counted
        )
        verdicts[numbers < 0] = Verdict.NEW
        is_same = verdicts == Verdict.SAME
        # Where keys are positions a change is refused, so scoring the sample would be for nothing.
        is_refused = (verdicts == Verdict.CHANGED) & (not self._source.has_names)
        batch = self._gather(np.where(is_same, numbers, -1), entries, samples) if self._batch_of else None
        return is_same | is_refused, bool(is_refused.any()), batch

    def _gather(self, numbers: Indices, entries: Entries, samples: list[Any]) -> FinishedBatch | None:
        since = self._rows_seen
        self._rows_seen += len(samples)
        self._open = {n: open_ for n, open_ in self._open.items() if since - open_.since < _PATIENCE_ROWS}
        for row, number in enumerate(numbers.tolist()):
            batch = self._batch_of.get(number)
            if batch is None or (batch not in self._open and len(self._open) == _MOST_OPEN_BATCHES):
                continue
            found = self._open.setdefault(batch, _Gathering(since)).found
            found[number] = entries.take(np.array([row])), samples[row]
            if len(found) == len(self._batches[batch]):
                self._batch_of, self._open = {}, {}
                in_order = [found[number] for number in sorted(found)]
                joined = Entries.joined([one for one, _ in in_order])
                samples = [sample for _, sample in in_order]
                # Only a stream's positions are used, and those are its indices.
                return self._batches[batch], Rows(joined, joined.indices, samples=samples)
        return None
