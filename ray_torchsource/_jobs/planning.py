"""What is left to do: today's samples, set against the rows that the folder has.

A map-style dataset is compared before anything is scored, in up to three short passes and one long one:

1. A few finished samples, which is all that a killed job needs to go on.
2. Every finished sample, unless its stamp can be had without fetching it.
3. Each sample whose digest differs, once more, to tell a change from noise.
4. One finished batch, which is scored again.

A stream can be read only from its start, so its workers compare the samples as they go by.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import pyarrow as pa

from ray_torchsource._jobs.rechecking import check_batch
from ray_torchsource._jobs.segments import Recheck, Segment
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.skipping import by_stamp
from ray_torchsource._jobs.survey import Inventory
from ray_torchsource._jobs.updating import Update
from ray_torchsource._jobs.work import Purpose, Work, is_expanded
from ray_torchsource._store.folder import Folder
from ray_torchsource._store.keys import Indices, SeenKeys, digests_of, repeated_key
from ray_torchsource._store.stamps import StampKind, Stamps, Verdict, judge, kinds_of, no_stamps

Look = Callable[[Work], Generator[Segment, None, None]]  # Makes a pass that stores nothing.
_FEW = 3
_WORTH_A_FIRST_LOOK = 20_000  # With more samples to fetch, a refusal should not have to wait for all.
_PARTS_TO_RECHECK = 16
_BATCHES_PER_PART = 4


@dataclass
class Plan:
    """The pass that makes rows, and what is known before it.

    Args:
        work: The pass.
        update: What becomes of the finished rows.
        is_rechecked: A finished batch has been made again, and was equal.
        is_resumable: If the run is killed, the next can go on without comparing.
        notes: For the summary.
    """

    work: Work
    update: Update
    is_rechecked: bool = False
    is_resumable: bool = False
    notes: list[str] = field(default_factory=list)


def stamp_kind(job: Job, inventory: Inventory) -> StampKind:
    if job.stamp is not None:
        return StampKind.GIVEN
    return StampKind.DIGEST if inventory.stamps is None else StampKind.FILE


def spread(entries: Indices, count: int) -> Indices:
    """So many of them, from the first to the last."""
    return entries[np.unique(np.linspace(0, len(entries) - 1, min(count, len(entries))).astype(np.int64))]


def work_on(inventory: Inventory, work: Work, chosen: Indices) -> Work:
    """`work`, for these entries of the inventory."""
    stamps = None if inventory.stamps is None else inventory.stamps[chosen]
    return replace(work, indices=inventory.indices[chosen], keys=inventory.keys_of(chosen), stamps=stamps)


class Planner:
    """Arrays here have an entry for each sample of the inventory, and *chosen* are some of those entries."""

    # `_plan_by_index` makes these. A first run and a stream need none.
    _numbers: Indices  # The number of the finished row with the sample's key, or -1.
    _stamps: Stamps  # Today's, or 0 where none has been taken.
    _digests: Stamps | None  # Only where rows that have digests are about to take another kind of stamp.
    _is_noise: np.ndarray  # The sample is another each time that it is fetched.

    def __init__(self, job: Job, inventory: Inventory, folder: Folder, look: Look) -> None:
        self._job = job
        self._inventory = inventory
        self._folder = folder
        self._look = look
        self._finished = folder.finished
        self._update = Update(job, folder, inventory.source)
        self._kind = stamp_kind(job, inventory)
        self._stored_kinds = kinds_of(self._finished.stamps)
        has_digests = bool(np.any(self._stored_kinds == StampKind.DIGEST))
        self._work = Work(
            source=inventory.source,
            shards=inventory.shards,
            needs_stamps=folder.place is not None,
            needs_digests=has_digests and self._kind != StampKind.DIGEST and job.options.verify,
        )

    def plan(self, missed: Stamps) -> Plan:
        """`missed` are the stamps of samples that a worker must not take for finished."""
        inventory = self._inventory
        everything = np.arange(len(inventory.indices))
        if not len(self._finished):
            return Plan(work_on(inventory, self._work, everything), self._update, is_resumable=True)
        self._update.say_what_is_unvouched(self._kind)
        # A preprocessor that makes the keys may also move the rows, and then no key leads to an index.
        makes_keys = inventory.keys is None and self._job.preprocesses_samples
        if inventory.source.length is not None and not makes_keys:
            return self._plan_by_index()

        finished = self._finished.stamped_keys
        if inventory.source.is_counted:  # Only a model's time is worth skipping on the strength of a stamp.
            finished = by_stamp(finished, missed) if self._job.model is not None else None  # type: ignore[assignment]
        # A sample that is found by its stamp may be taken for another, unless that is its digest.
        is_ambiguous = inventory.source.is_counted and self._kind != StampKind.DIGEST
        parts = () if is_ambiguous else islice(self.checked_batches(), _PARTS_TO_RECHECK)
        batches = [batch for part in parts for batch in sorted(part, key=len)[-_BATCHES_PER_PART:]]
        work = replace(work_on(inventory, self._work, everything), finished=finished, batches=batches)
        return Plan(replace(work, batched_chunks=self._finished.batched_chunks(batches)), self._update)

    def checked_batches(self) -> Iterator[list[Indices]]:
        """For each part, the batches that a recheck may take."""
        stores_the_samples = self._job.model is None and not is_expanded(self._job, self._inventory.source)
        is_compared_already = stores_the_samples and self._kind == StampKind.DIGEST
        if is_compared_already or not self._job.options.verify:
            return iter(())
        return self._finished.batches(before=self._folder.record.unchecked_from)

    def _plan_by_index(self) -> Plan:
        inventory = self._inventory
        count = len(inventory.indices)
        self._numbers = np.full(count, -1) if inventory.numbers is None else inventory.numbers
        self._stamps = no_stamps(count) if inventory.stamps is None else inventory.stamps
        self._digests = no_stamps(count) if self._work.needs_digests else None
        self._is_noise = np.zeros(count, bool)
        plan = Plan(self._work, self._update)

        verdicts, batch = self._resumed(plan) or self._compared(plan)
        is_same = verdicts == Verdict.SAME
        self._update.keep(self._numbers[is_same], self._stamps[is_same])
        self._update.outdate(self._numbers[~is_same & (self._numbers >= 0)])
        if batch is not None:
            plan.is_rechecked = self._recheck(batch)
        plan.work = work_on(inventory, self._work, np.flatnonzero(~is_same))
        return plan

    def _resumed(self, plan: Plan) -> tuple[np.ndarray, Indices | None] | None:
        """For a killed job: the verdicts and a batch to recheck, if a few samples are as they were."""
        inventory = self._inventory
        is_unfinished = not self._folder.was_complete
        if not (is_unfinished and self._folder.record.resumable_length == inventory.source.length):
            return None
        if np.any(self._stored_kinds != self._kind) or inventory.is_listed:
            return None
        if inventory.keys is None:
            number_at = np.full(inventory.source.length or 0, -1)
            indices = self._finished.indices()
            has_repeats = len(self._finished.keys.repeats) > 0
            if has_repeats and np.any(indices != indices[self._finished.keys.last_places()]):
                return None  # Two ranks have each had a sample with one key.
            number_at[indices] = np.arange(len(self._finished))
            self._numbers = number_at[inventory.indices]
        assumed = self._numbers.copy()
        verdicts = np.where(assumed < 0, Verdict.NEW, Verdict.SAME)
        if inventory.stamps is not None:
            verdicts = self._verdicts(slice(None))
            if np.any(verdicts == Verdict.CHANGED):  # It may be another sample, under another key.
                return None
        batch = self._batch_among(verdicts)
        few = spread(np.flatnonzero(assumed >= 0), _FEW)
        few = few if batch is None else np.union1d(few, batch)
        self._look_at(few)
        if np.any(self._numbers != assumed) or np.any(self._verdicts(few) != Verdict.SAME):
            return None
        self._update.trusts_indices = inventory.keys is None
        plan.is_resumable = True
        if inventory.stamps is None and self._job.options.verify and len(few) < np.sum(assumed >= 0):
            plan.notes.append(
                "It went on from an unfinished run, and took that run's rows as they were. If their samples "
                "may have changed since, call it once more, which compares them all."
            )
        return verdicts, batch

    def _compared(self, plan: Plan) -> tuple[np.ndarray, Indices | None]:
        """Each sample's verdict, and a batch to recheck."""
        chosen = self._worth_fetching()
        if len(chosen) > _WORTH_A_FIRST_LOOK:
            self._look_at(spread(chosen, _FEW))
        self._look_at(chosen)
        verdicts = self._verdicts(slice(None))
        if len(chosen) and self._kind == StampKind.DIGEST and self._job.options.verify:
            plan.notes.append(
                f"Comparing the finished rows took a read of {len(chosen):,} samples. To spare that, pass "
                "stamp= and key= as functions of (dataset, index)."
            )
        self._refuse_any_change(np.flatnonzero(verdicts == Verdict.CHANGED))
        return verdicts, self._batch_among(verdicts)

    def _worth_fetching(self) -> Indices:
        """The samples that have to be fetched to tell whether they are finished."""
        if self._inventory.keys is None:
            return np.arange(len(self._numbers))
        stored = self._stored_kinds[self._numbers]
        verify = self._job.options.verify
        if self._inventory.stamps is not None:
            is_needed = (stored == StampKind.DIGEST) & verify
        elif verify:  # The others are made again anyway.
            is_needed = (stored == self._kind) | (stored == StampKind.DIGEST)
        else:  # Only for a stamp that the user gave, or for the one that a row is to take.
            is_needed = (stored != StampKind.DIGEST) | (self._kind != StampKind.DIGEST)
        return np.flatnonzero(is_needed & (self._numbers >= 0))

    def _verdicts(self, chosen: Indices | slice) -> np.ndarray:
        digests = None if self._digests is None else self._digests[chosen]
        verdicts = self._update.verdicts(self._numbers[chosen], self._stamps[chosen], digests)
        verdicts[self._is_noise[chosen]] = Verdict.SAME
        return verdicts

    def _look_at(self, chosen: Indices) -> None:
        """Takes these samples' keys and stamps, and fetches once more each one whose digest differs."""
        self._fetch(chosen)
        has_digest = self._stored_kinds[self._numbers[chosen]] == StampKind.DIGEST
        changed = chosen[(self._verdicts(chosen) == Verdict.CHANGED) & has_digest]
        digests = self._stamps if self._digests is None else self._digests
        first = digests[changed]
        self._fetch(changed)
        noisy = changed[(digests[changed] != first) & (digests[changed] != 0)]
        if len(noisy) and self._kind == StampKind.DIGEST:
            raise self._unseedable(int(self._inventory.indices[noisy[0]]))
        self._is_noise[noisy] = True  # From now on the user's stamp vouches for it.
        self._refuse_any_change(chosen[self._verdicts(chosen) == Verdict.CHANGED])

    def _fetch(self, chosen: Indices) -> None:
        """A sample that fails gets no stamp. It is tried again with those that are left to do."""
        if not len(chosen):
            return
        work = replace(work_on(self._inventory, self._work, chosen), purpose=Purpose.LIST)
        seen = SeenKeys()
        if work.keys is None:
            self._numbers[chosen] = -1
        if work.stamps is None:
            self._stamps[chosen] = 0
        if self._digests is not None:
            self._digests[chosen] = 0
        with contextlib.closing(self._look(work)) as segments:
            for segment in segments:
                if not segment.skipped:
                    continue
                entries = segment.skipped.entries
                good = chosen[segment.skipped.positions]
                self._stamps[good] = entries.stamps
                if self._digests is not None and entries.digests is not None:
                    self._digests[good] = entries.digests
                if work.keys is None:
                    if (repeat := seen.add(digests_of(entries.keys))) is not None:
                        raise repeated_key(entries.keys[repeat].as_py())  # type: ignore[index]
                    self._numbers[good] = self._update.numbers_of(entries.keys)

    def _refuse_any_change(self, changed: Indices) -> None:
        if len(changed) and not self._inventory.source.has_names:
            raise self._update.refuse_changed(int(self._inventory.indices[changed[0]]))

    def _unseedable(self, index: int) -> Exception:
        return self._folder.refusal(
            f"cannot be compared with this data: sample {index} of {self._inventory.source.name} is another "
            "each time that it is fetched, so it draws in a way that cannot be seeded, or ignores its index",
            "Pass stamp= to say what shows a change, or verify=False, which compares no digests.",
        )

    def _batch_among(self, verdicts: np.ndarray) -> Indices | None:
        """The entries of one of the oldest batches whose samples are all as they were.

        A large one shows more. A killed job takes the first, which is often small, to go on sooner.
        """
        same = np.flatnonzero((verdicts == Verdict.SAME) & ~self._is_noise)
        entry_of = np.full(len(self._finished), -1)
        entry_of[self._numbers[same]] = same
        for batches in self.checked_batches():
            if whole := [batch for batch in batches if entry_of[batch].min() >= 0]:
                return entry_of[max(whole, key=len) if self._folder.was_complete else whole[0]]
        return None

    def _recheck(self, batch: Indices) -> bool:
        inventory = self._inventory
        numbers = self._numbers[batch]
        keys = None if inventory.keys is None else pa.chunked_array([self._finished.keys_of(numbers)])
        work = replace(
            self._work,
            purpose=Purpose.RECHECK,
            indices=inventory.indices[batch],
            keys=keys,
            stamps=None if inventory.stamps is None else inventory.stamps[batch],
            batches=[numbers],
            batched_chunks=self._finished.batched_chunks([numbers]),
        )
        tolerance = 0.0

        def made_again() -> Recheck | None:
            nonlocal tolerance
            segments = [segment for segment in self._look(work) if segment.recheck is not None]
            tolerance = max([tolerance, *(segment.tolerance for segment in segments)])
            return segments[0].recheck if segments else None

        if (recheck := made_again()) is None:
            return False
        today = recheck.entries
        verdicts = judge(self._finished.stamps[recheck.numbers], today.stamps, today.digests, verify=True)
        if np.all(verdicts == Verdict.SAME):
            return check_batch(self._folder, recheck, tolerance, made_again)
        if self._kind == StampKind.DIGEST:  # A moment ago they were the same.
            raise self._unseedable(int(today.indices[np.argmax(verdicts != Verdict.SAME)]))
        return False
