"""Putting the ranks' reports together, in a folder that one rank now has to itself."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ray_torchsource._columns.types import LIMITED
from ray_torchsource._core.errors import SampleError
from ray_torchsource._jobs.committing import note_on_removed
from ray_torchsource._jobs.identifying import IdentityCheck
from ray_torchsource._jobs.running import Ending
from ray_torchsource._jobs.settings import Job
from ray_torchsource._store.folder import SUCCESS, Folder, Submit
from ray_torchsource._store.keys import Indices, Key, digests_of, key_array
from ray_torchsource._store.shares import Deal, Finding, Report, deal_names, files_of_ranks, joint_progress

_THREADS = 16


def still_holds(report: Report, folder: Folder) -> bool:
    """Whether the parts that it speaks of are as they were. A part can only lose samples."""
    samples = {part.name: part.samples for part in folder.finished.parts}
    return all(samples.get(name) == len(findings.found) for name, findings in report.parts.items())


class Tally:
    """What some reports, which cover all the data, say about the folder's samples, by their numbers.

    Attributes:
        current: Their rows are right.
        repeated: Those of them whose key another has too.
        outdated: They fail today.
        gone: No rank has seen their key.
    """

    def __init__(self, folder: Folder, reports: Sequence[Report]) -> None:
        self._folder = folder
        self._reports = reports
        parts = folder.finished.parts
        starts = np.cumsum([0, *(part.samples for part in parts)])
        self._start_of = {part.name: int(start) for part, start in zip(parts, starts, strict=False)}

        # Ranks of another launch may have scored a sample too. The last row of a key stands for all of them.
        last = folder.finished.keys.last_places()
        self.current = self._numbers(Finding.CURRENT)
        times_current = np.bincount(last[self.current], minlength=len(last))
        self.repeated = self.current[times_current[last[self.current]] > 1]
        is_unclaimed = times_current == 0
        is_unclaimed[folder.finished.keys.repeats] = False
        is_outdated = np.zeros(len(last), bool)
        is_outdated[last[self._numbers(Finding.OUTDATED)]] = True
        self.outdated = np.flatnonzero(is_unclaimed & is_outdated)
        self.gone = np.flatnonzero(is_unclaimed & ~is_outdated)

    def _numbers(self, finding: Finding) -> Indices:
        found = [np.empty(0, np.int64)]
        for report in self._reports:
            for name, findings in report.parts.items():
                found.append(self._start_of[name] + np.flatnonzero(findings.found == finding))
        return np.concatenate(found)

    def rows_of(self, numbers: Indices) -> int:
        return int(self._folder.finished.row_counts(numbers).sum())

    def apply(self, *, keeps_gone: bool) -> None:
        """Tells the folder which samples to drop, and which take other stamps."""
        stays = np.zeros(len(self._folder.finished), bool)
        stays[self.current] = True
        stays[self.gone] = keeps_gone
        self._folder.drop_only(np.flatnonzero(~stays))
        for report in self._reports:
            for name, findings in report.parts.items():
                samples = np.flatnonzero(findings.stamps)
                self._folder.restamp(self._start_of[name] + samples, findings.stamps[samples])


class Completion:
    """The checks that need all ranks' reports, and then `_SUCCESS`. `by_rank` has those reports."""

    def __init__(self, job: Job, folder: Folder, deal: Deal, by_rank: dict[int, Report]) -> None:
        self._job = job
        self._folder = folder
        self._deal = deal
        self._by_rank = by_rank
        self._reports = [by_rank[rank] for rank in sorted(by_rank)]
        self._tally = Tally(folder, self._reports)
        self._failed = {entry["key"]: entry["reason"] for report in self._reports for entry in report.failed}
        self._keeps_gone_rows = not job.prune and len(self._tally.gone) > 0

    def check(self, identity: IdentityCheck) -> None:
        self._check_failures()
        adds = any(report.progress for report in self._reports)
        keeps = self._keeps_gone_rows or any(report.keeps_rows for report in self._reports)
        is_rechecked = any(report.is_rechecked for report in self._reports)
        if self._deal.has_earlier_rows and adds and keeps and not is_rechecked:
            identity.check_adding_unseen()

    def _check_failures(self) -> None:
        """Each rank has held only its own against `max_errors`."""
        if not self._failed:
            return
        key, reason = next(iter(self._failed.items()))
        what = f"{len(self._failed):,} samples have failed on all ranks together, such as {key!r} ({reason})."
        max_errors = self._job.options.max_errors
        if len(self._failed) > max_errors:
            raise SampleError(
                f"{what}\nThat is more than max_errors={max_errors}. Raise that, or mend the data."
            )
        if not (len(self._tally.current) or self._keeps_gone_rows):
            raise SampleError(
                f"{what}\nNo row is good, so the fault is more likely the call's than the data's."
            )

    def finish(self, ending: Ending, resumable_length: int | None, submit: Submit) -> Ending:
        """`ending` is that of this rank's own share."""
        folder = self._folder
        tally = self._tally
        has_seen_all = all(report.has_seen_all for report in self._reports)
        failed = self._failed if has_seen_all else self._earlier_failures() | self._failed
        last = replace(folder.record, unchecked_from=None, resumable_length=resumable_length)
        last.failed = [{"key": key, "reason": reason} for key, reason in failed.items()]
        if progress := joint_progress(self._deal, self._by_rank):
            last.progress = replace(progress, total=progress.total and progress.samples).to_json()
        gone_rows = tally.rows_of(tally.gone) if has_seen_all else 0
        if removed := tally.rows_of(tally.outdated):
            ending.plan.notes.append(note_on_removed(removed))

        tally.apply(keeps_gone=not self._job.prune)
        folder.finish(last, submit, SUCCESS if has_seen_all else LIMITED)
        # After a trial, some ranks may have begun the whole job already.
        self._delete_files_of_ranks(None if has_seen_all else self._deal)
        complete = folder.marker == SUCCESS
        if not complete:
            ending.plan.notes.append("It ended at its limit, so the folder is not complete.")
        files = len(folder.parts)
        return replace(
            ending, failed=self._failed, rows=folder.rows, files=files, gone_rows=gone_rows, complete=complete
        )

    def _earlier_failures(self) -> dict[Key, str]:
        """Those in the record that have got no row since. Past a limit, they were not tried again."""
        keys = self._folder.finished.keys
        return {
            entry["key"]: entry["reason"]
            for entry in self._folder.record.failed
            if keys.find(digests_of(key_array([entry["key"]])))[0] < 0
        }

    def _delete_files_of_ranks(self, deal: Deal | None) -> None:
        place = self._folder.place
        assert place is not None
        names = files_of_ranks(place.listing(), deal)
        deals = deal_names(names)
        with ThreadPoolExecutor(_THREADS) as threads:
            for some in deals, set(names) - set(deals):
                list(threads.map(place.delete, some))
