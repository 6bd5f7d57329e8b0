"""What one run finds out about the rows that were finished before it: which stay, and which have to go."""

import logging
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from ray_torchsource._jobs.listing import BY_INDEX
from ray_torchsource._jobs.rechecking import equal_to_stored
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.work import Source
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.folder import Folder
from ray_torchsource._store.keys import Indices, Key, digests_of, key_array, repeated_key
from ray_torchsource._store.lock import FolderError
from ray_torchsource._store.stamps import StampKind, Stamps, Verdict, Verdicts, judge, kinds_of, no_stamps

logger = logging.getLogger(__name__)


class DataMoved(Exception):
    """A killed job's samples are no longer at their indices, so the run has to compare them all."""


class Update:
    """Finished samples are named by their numbers in the folder, and -1 stands for one that is not there."""

    def __init__(self, job: Job, folder: Folder, source: Source) -> None:
        self._job = job
        self._folder = folder
        self._source = source
        self._finished = folder.finished
        self._is_seen = np.zeros(len(self._finished), bool)  # Today's data has its key.
        self._is_seen[self._finished.keys.repeats] = True
        self._is_kept = np.zeros(len(self._finished), bool)
        self._outdated = np.zeros(len(self._finished), bool)  # It goes, even if nothing replaces it.
        self._replaced = len(self._finished.keys.repeats)
        self.has_seen_all = True  # Not if the run has ended at its limit.
        self.trusts_indices = False  # The finished rows' keys were taken to be where they were.
        self.missed = no_stamps(0)  # Of samples that were skipped because an equal one is finished.

    def numbers_of(self, keys: pa.Array | None) -> Indices:
        assert keys is not None
        return self._finished.keys.find(digests_of(keys))

    def verdicts(self, numbers: Indices, stamps: Stamps, digests: Stamps | None) -> Verdicts:
        verdicts = judge(self._finished.stamps[numbers], stamps, digests, verify=self._job.options.verify)
        verdicts[numbers < 0] = Verdict.NEW
        return verdicts

    def keep(self, numbers: Indices, stamps: Stamps) -> None:
        """These rows stay. One whose stamp is of another kind takes today's."""
        self._is_seen[numbers] = True
        self._is_kept[numbers] = True
        kinds = kinds_of(stamps)
        is_other = (kinds != StampKind.NONE) & (kinds != kinds_of(self._finished.stamps[numbers]))
        self._folder.restamp(numbers[is_other], stamps[is_other])

    def outdate(self, numbers: Indices) -> None:
        self._outdated[numbers] = True

    def refuse_changed(self, key: Key) -> FolderError:
        """Where keys are indices or positions."""
        kind = "indices" if self._source.key_kind == BY_INDEX else "positions"
        fix = "With a key= that names each sample, a changed one is replaced."
        if self._job.options.verify and self._job.stamp is None:
            fix += " If the data draws in a way that cannot be seeded, pass stamp= or verify=False."
        return self._folder.refusal(
            f"has {kind} as its keys, and the data has changed: sample {key} is not the one that its row "
            "was made from",
            fix,
        )

    def note_skipped(self, entries: Entries) -> None:
        """For samples that a worker found finished."""
        numbers = self.numbers_of(entries.keys)
        verdicts = self._checked(entries, numbers)
        is_same = verdicts == Verdict.SAME
        self.keep(numbers[is_same], entries.stamps[is_same])
        self.missed = np.union1d(self.missed, entries.stamps[~is_same])

    def note_rows(
        self, entries: Entries, tables: Iterable[pa.Table], tolerance: float
    ) -> tuple[Indices, int]:
        """For a part that is about to be added: the finished samples that it replaces, and its new rows.

        Rows that nothing vouched for are not new if they equal the stored ones. Only then are `tables` read.
        """
        if not len(self._finished):
            return np.empty(0, np.int64), entries.rows
        numbers = self.numbers_of(entries.keys)
        verdicts = self._checked(entries, numbers)
        unknown = np.flatnonzero(verdicts == Verdict.UNKNOWN)
        if len(unknown):
            tolerance = max(tolerance, self._folder.record.tolerance)
            is_equal = self._equal_among(unknown, entries, numbers, tables, tolerance)
            verdicts[unknown] = np.where(is_equal[unknown], Verdict.SAME, Verdict.CHANGED)
            self._refuse_any_change(entries, verdicts)
        return numbers[numbers >= 0], int(np.diff(entries.row_starts())[verdicts != Verdict.SAME].sum())

    def _equal_among(
        self, some: Indices, entries: Entries, numbers: Indices, tables: Iterable[pa.Table], tolerance: float
    ) -> np.ndarray:
        """For each entry, whether it is one of `some` and has the very rows that the folder has for it."""
        is_equal = np.zeros(len(entries), bool)
        is_equal[some] = np.diff(entries.row_starts())[some] == self._finished.row_counts(numbers[some])
        first = 0
        for table in tables:
            samples, chunks = entries.owners(first, table.num_rows)
            first += table.num_rows
            rows = np.flatnonzero(is_equal[samples])
            which = None if entries.counts is None else chunks[rows]
            equal = equal_to_stored(self._folder, numbers[samples[rows]], which, table.take(rows), tolerance)
            for flags in equal.values():
                is_equal[samples[rows[~flags]]] = False
        return is_equal

    def replace(self, numbers: Indices) -> None:
        """Once the rows that replace these are in the folder."""
        self._is_seen[numbers] = True
        self._outdated[numbers] = False
        self._replaced += len(numbers)
        self._folder.drop(numbers)

    def _checked(self, entries: Entries, numbers: Indices) -> Verdicts:
        again = np.flatnonzero((numbers >= 0) & self._is_seen[numbers])
        if len(again):
            raise DataMoved if self.trusts_indices else repeated_key(entries.keys[again[0]].as_py())  # type: ignore[index]
        verdicts = self.verdicts(numbers, entries.stamps, entries.digests)
        self._refuse_any_change(entries, verdicts)
        return verdicts

    def _refuse_any_change(self, entries: Entries, verdicts: Verdicts) -> None:
        changed = np.flatnonzero(verdicts == Verdict.CHANGED)
        if len(changed) and not self._source.has_names:
            raise self.refuse_changed(entries.keys[changed[0]].as_py())  # type: ignore[index]

    def note_failures(self, keys: list[Key]) -> None:
        """A sample that fails today has no row, whatever it gave before."""
        if keys and len(self._finished):
            numbers = self.numbers_of(key_array(keys))
            numbers = numbers[numbers >= 0]
            self.outdate(numbers[~self._is_seen[numbers]])

    @property
    def kept(self) -> Indices:
        return np.flatnonzero(self._is_kept)

    @property
    def outdated(self) -> Indices:
        return np.flatnonzero(self._outdated)

    @property
    def gone(self) -> Indices:
        """The samples whose key the data has not shown. A job with a limit sees only some."""
        return np.flatnonzero(~self._is_seen & ~self._outdated & self.has_seen_all)

    @property
    def gone_rows(self) -> int:
        return int(self._finished.row_counts(self.gone).sum())

    @property
    def staying(self) -> int:
        """How many finished samples will be left."""
        pruned = len(self.gone) if self._job.prune else 0
        return len(self._finished) - self._replaced - int(self._outdated.sum()) - pruned

    def finish(self) -> int:
        """Returns how many rows go because their samples have failed."""
        self._folder.drop(self.outdated)
        if self._job.prune:
            self._folder.drop(self.gone)
        return int(self._finished.row_counts(self.outdated).sum())

    def say_what_is_unvouched(self, kind: StampKind) -> None:
        kinds = kinds_of(self._finished.stamps)
        unvouched = np.flatnonzero((kinds != kind) & (kinds != StampKind.DIGEST))
        count = int(self._finished.row_counts(unvouched).sum())
        if count and self._job.options.verify:
            logger.warning(
                "Nothing shows what %s finished rows were made from: they are from an earlier release, or "
                "have stamps of another kind. They are made again and compared. To take them as they are, "
                "pass verify=False.",
                f"{count:,}",
            )
