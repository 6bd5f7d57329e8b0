"""The commit stage: the driver checks each staged part, and only then has the folder publish it."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.types import LIMITED
from ray_torchsource._core import advice
from ray_torchsource._core.report import Report, make_report
from ray_torchsource._core.timing import Totals
from ray_torchsource._jobs.engine import Engine
from ray_torchsource._jobs.failures import Failures
from ray_torchsource._jobs.identifying import IdentityCheck
from ray_torchsource._jobs.planning import Plan
from ray_torchsource._jobs.progress import ProgressMeter
from ray_torchsource._jobs.rechecking import check_batch
from ray_torchsource._jobs.segments import Segment, naming_keys
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import StagedPart, Staging
from ray_torchsource._scoring.drift import Gap, summarized
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.folder import SUCCESS, Folder
from ray_torchsource._store.keys import SeenKeys, digests_of, repeated_key
from ray_torchsource._store.lock import STORAGE
from ray_torchsource._store.stamps import Stamps, no_stamps

logger = logging.getLogger(__name__)


class JobStats:
    """What a job has done so far, over all of its passes.

    Args:
        seconds: How long building and listing the dataset took.
        weights: The digest that each worker's model must have, if it is known yet.
    """

    def __init__(self, seconds: float, weights: str | None) -> None:
        self.totals = Totals(seconds={"factory": seconds}, workers={"factory": 1})
        self._weights = weights
        self._notices: set[str] = set()
        self._gaps: list[Gap] = []
        self._backends: dict[str, str] = {}  # Each worker's latest.

    def note(self, segment: Segment) -> None:
        self._weights = self._weights or segment.weights
        if segment.weights not in (None, self._weights):
            raise ValueError("The workers built models with different weights. Load them from a file.")
        for notice in set(segment.notices) - self._notices:
            logger.warning(notice)
        self._notices.update(segment.notices)
        self._gaps += [Gap(**gap) for gap in segment.gaps]
        self._backends.update(segment.backends)
        for worker, seconds in segment.timings.items():
            self.totals.add(seconds, worker)

    def report(self, job: Job, plan: Plan, failures: Failures, *, on_ray: bool) -> Report:
        predicted = Totals(self.totals.rows if job.model is not None else 0)
        report = make_report(self.totals, predicted, sorted(failure.sample for failure in failures.all))
        report = replace(report, backend=" and ".join(sorted(set(self._backends.values()))) or None)
        report = replace(report, drift=summarized(self._gaps))
        return replace(
            report, advice_by_phase=advice.for_a_job(plan.work.source.decoding_advice, on_ray=on_ray)
        )


def note_on_removed(rows: int) -> str:
    return f"{rows:,} finished rows were removed, since their samples fail now."


class Committer:
    """Commits the parts of one pass, in order."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        folder: Folder,
        engine: Engine,
        identity: IdentityCheck,
        stats: JobStats,
        failures: Failures,
    ) -> None:
        self._job = job
        self._plan = plan
        self._source = plan.work.source
        self._update = plan.update
        self._folder = folder
        self._engine = engine
        self._identity = identity
        self._stats = stats
        self._failures = failures
        # Until their samples get rows.
        self._earlier_failures = {failure["key"]: failure["reason"] for failure in folder.record.failed}
        self._meter = ProgressMeter(job.limit if plan.work.total is None else plan.work.total)
        self._seen = SeenKeys()
        self._reached: dict[int, int] = defaultdict(int)  # By shard.
        self._tolerance = 0.0
        self._added_rows = 0
        self._saved_failures = 0

    @property
    def is_settled(self) -> bool:
        """Whether parts can be staged side by side: the first decides which columns there are."""
        return self._folder.record.long_text is not None

    def staging(self, first: int, samples: int) -> Staging:
        """For so many samples, after the `first`."""
        folder = self._folder
        return Staging(
            place=folder.place,
            schema=folder.schema,
            long_text=folder.record.long_text,
            has_key_column=folder.has_key_column,
            first=first,
            limit=self._job.limit if self._source.length is None else None,
            counted=self._stored_stamps(first, samples) if self._source.is_counted else None,
            verify=self._job.options.verify,
            agree=folder.agree if folder.is_shared else None,
        )

    def _stored_stamps(self, first: int, samples: int) -> Stamps:
        stamps = no_stamps(samples)
        numbers = self._update.numbers_of(pa.array(np.arange(first, first + samples)))
        stamps[numbers >= 0] = self._folder.finished.stamps[numbers[numbers >= 0]]
        return stamps

    def commit(self, part: StagedPart) -> None:
        self._stats.totals.add({"writing": part.seconds}, worker=None)
        for segment in part.segments:
            self._check(segment)
        if part.entries is not None:
            self._add(part, part.entries)
        for segment in part.segments:
            for failure in sorted(segment.failed, key=lambda failure: failure.position):
                self._failures.add(failure, segment.shard, has_good_row=self._folder.rows > 0)
        # The record is written whole, so with many failures only now and then.
        if self._added_rows and (len(self._failures.all) > 1.1 * self._saved_failures or self._meter.is_due):
            self._saved_failures = len(self._failures.all)
            self._folder.record.failed = self._listed_failures()
            self._meter.save(self._folder, self._stats.totals.rows)

    def _check(self, segment: Segment) -> None:
        self._stats.note(segment)
        self._meter.count(len(segment))
        self._tolerance = max(self._tolerance, segment.tolerance)
        # Each block of a Ray dataset counts its own positions from 0.
        is_new_block = self._source.length is None and self._source.shards is None and not segment.span.start
        if segment.span.start != self._reached[segment.shard] and not is_new_block:
            raise self._out_of_step(self._reached[segment.shard], segment.span.start)
        self._reached[segment.shard] = segment.span.stop
        if segment.skipped:
            self._check_repeats(segment.skipped.entries)
            self._update.note_skipped(segment.skipped.entries)
        if (recheck := segment.recheck) is not None and not self._plan.is_rechecked:
            self._plan.is_rechecked = check_batch(
                self._folder, recheck, segment.tolerance, lambda: self._engine.score_again(recheck)
            )

    def _out_of_step(self, expected: int, found: int) -> RuntimeError:
        return RuntimeError(
            f"A task of this job was run again after a fault, and cut its rows otherwise: position "
            f"{expected} was due, and {found} came. No row is wrong, and the same call goes on from here."
        )

    def _add(self, part: StagedPart, entries: Entries) -> None:
        folder, record = self._folder, self._folder.record
        self._check_repeats(entries)
        replaced, new_rows = self._update.note_rows(entries, self._read(part.staged), self._tolerance)
        if record.long_text is None:
            record.long_text = part.long_text
        if self._plan.is_rechecked:
            record.unchecked_from = None
        elif self._plan.work.batches and record.unchecked_from is None:
            record.unchecked_from = folder.next_part_number
        record.tolerance = max(record.tolerance, self._tolerance)
        with naming_keys(entries.keys):
            folder.add(part.staged, entries, part.schema, self._engine.submit)
        self._update.replace(replaced)
        self._added_rows += len(entries)
        self._forget_failures_of(entries)
        self._stats.totals.rows += new_rows

    def _read(self, staged: str) -> Iterator[pa.Table]:
        assert self._folder.place is not None
        with STORAGE:
            yield from self._folder.place.read_groups(staged)

    def _check_repeats(self, entries: Entries) -> None:
        """Listed keys were checked as they were listed."""
        is_fetched = self._plan.work.keys is None and self._job.key is not None
        if is_fetched and (repeat := self._seen.add(digests_of(entries.keys))) is not None:
            raise repeated_key(entries.keys[repeat].as_py())  # type: ignore[index]

    def _forget_failures_of(self, entries: Entries) -> None:
        if self._earlier_failures and entries.keys is not None:
            for key in entries.keys.to_pylist():
                self._earlier_failures.pop(key, None)

    def _listed_failures(self) -> list[dict[str, object]]:
        reasons = self._earlier_failures | self._failures.reasons
        return [{"key": key, "reason": reason} for key, reason in reasons.items()]

    def _has_ended_at_the_limit(self) -> bool:
        """A stream that has given just so many samples may have more."""
        if self._job.limit is None:
            return False
        if self._source.length is None:
            return self._meter.samples >= self._job.limit
        return self._job.limit < self._source.length

    @property
    def progress(self) -> dict[str, Any] | None:
        """The pass's note for the record. None if it has added no rows."""
        return self._meter.note(self._stats.totals.rows) if self._added_rows else None

    def end_pass(self) -> None:
        """Checks that every sample has come, and tells the update what that has shown."""
        total, update, failures = self._plan.work.total, self._update, self._failures
        if total is not None and self._reached[0] != total:
            raise self._out_of_step(self._reached[0], total)
        update.has_seen_all = not self._has_ended_at_the_limit()
        if update.has_seen_all:
            self._earlier_failures.clear()
        update.note_failures([failure.key for failure in failures.all if failure.key is not None])

    def finish(self) -> None:
        """For a job that has the folder to itself, after `end_pass`: the last checks, and then `_SUCCESS`."""
        update = self._update
        failures = self._failures
        if failures.all and not self._added_rows and not update.staying:
            raise failures.the_calls_error(f"all {len(failures.all):,} samples")
        if self._added_rows and update.staying and not self._plan.is_rechecked:
            self._identity.check_adding_unseen()
        if removed := update.finish():
            self._plan.notes.append(note_on_removed(removed))
        self._identity.note_called(self._engine.finish_scoring())
        last = replace(self._folder.record, failed=self._listed_failures(), unchecked_from=None)
        if (
            self._plan.work.keys is not None
        ):  # Listed keys show which samples are finished, wherever they are.
            last.resumable_length = self._source.length
        last.progress = self.progress or last.progress
        self._folder.finish(last, self._engine.submit, SUCCESS if update.has_seen_all else LIMITED)
