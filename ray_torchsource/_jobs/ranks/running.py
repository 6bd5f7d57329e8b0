"""One rank's run: its share, and then the folder's completion if it is the last."""

import contextlib
import logging
from itertools import islice

import numpy as np

from ray_torchsource._jobs.failures import Failures
from ray_torchsource._jobs.identifying import IdentityCheck
from ray_torchsource._jobs.planning import Plan, Planner, spread, work_on
from ray_torchsource._jobs.ranks.completing import Completion, Tally, still_holds
from ray_torchsource._jobs.ranks.dealing import is_left, new_deal, share_of
from ray_torchsource._jobs.ranks.engine import RankEngine
from ray_torchsource._jobs.ranks.joining import Joiner, has_same_data
from ray_torchsource._jobs.running import Ending, Run
from ray_torchsource._jobs.survey import Inventory
from ray_torchsource._jobs.work import Purpose, Work
from ray_torchsource._store.folder import Folder
from ray_torchsource._store.keys import Indices
from ray_torchsource._store.shared_folder import SharedFolder
from ray_torchsource._store.shares import Deal, Report, deals_in, done_reports, files_of_ranks, read_reports
from ray_torchsource._store.stamps import Stamps, no_stamps

logger = logging.getLogger(__name__)

_PROBES = 3
_BATCHES_TO_TRY = 3


class RankRun(Run):
    _folder: SharedFolder
    _engine: RankEngine
    _deal: Deal  # The one that it follows.
    _own_deal: Deal  # The one that it would have made, which describes its data.

    def _complete(self) -> Ending:
        folder = self._folder
        self._join()
        self._calibrate()
        earlier_failures = len(folder.record.failed)
        plan, failures, report = self._do_share(self._deal, [folder.rank.index])
        self._identity.note_called(self._engine.finish_scoring())
        # With listed keys, each rank knows whether any has work.
        left = 0 if self._inventory.numbers is None else sum(self._own_deal.left or ())
        if left > earlier_failures or len(plan.update.outdated):
            folder.clear_marker()
        folder.hand_in(report)

        ending = Ending(
            plan=plan,
            failures=failures,
            failed=failures.reasons,
            rows=folder.current_rows,
            files=len(folder.parts),
            gone_rows=0,
            complete=False,
        )
        # Each rank looks only after it has left, so of two that end together at least one finds no other.
        if self._fully_reported() and folder.claim_to_complete() and (found := self._fully_reported()):
            return self._complete_the_folder(*found, ending)
        plan.notes.append(f"The share of {folder.rank} is done. The last rank to end completes the folder.")
        return ending

    def _join(self) -> None:
        inventory = self._inventory
        tar_shards = None if inventory.source.length is None else self._engine.shards_of(inventory.indices)
        own = new_deal(self._job, inventory, self._folder, tar_shards, self._probe())
        joiner = Joiner(self._folder, own, self._check_record, self._probe)
        self._deal = joiner.join()
        self._own_deal = joiner.own
        if self._folder.rank.index == 0:
            self._warn_of_idle_ranks(tar_shards)

    def _warn_of_idle_ranks(self, tar_shards: Indices | None) -> None:
        source = self._inventory.source
        split = self._inventory.split
        shards = source.shards if tar_shards is None else len(np.unique(tar_shards))
        if shards is not None and shards < self._deal.ranks:
            reason = f" It is not split, since {split.reason}" if split and split.reason else ""
            logger.warning(
                "This %s has %d shard(s), and each is read by one rank, so the others of the %d stay idle.%s",
                source.name,
                shards,
                self._deal.ranks,
                reason,
            )

    def _check_record(self) -> None:
        self._folder.record.seed = self._job.options.seed or 0
        self._identity = IdentityCheck(self._job, self._folder)
        self._identity.check_version()
        self._identity.check_call(self._facts)
        self._check_data()

    def _probe(self) -> list[int]:
        """Digests of a few samples, where no listing shows what it holds."""
        inventory = self._inventory
        is_needed = inventory.stamps is None and self._folder.rank.count > 1 and self._job.options.verify
        if not is_needed:
            return []
        if inventory.source.length is None:
            return [self._engine.probe_of_stream()]
        chosen = spread(np.arange(len(inventory.indices)), _PROBES)
        work = work_on(inventory, Work(source=inventory.source, purpose=Purpose.LIST), chosen)
        stamps = no_stamps(len(chosen))
        with contextlib.closing(self._stages.look(work)) as segments:
            for segment in segments:
                if segment.skipped:
                    stamps[segment.skipped.positions] = segment.skipped.entries.stamps
        return stamps.tolist()

    def _do_share(self, deal: Deal, ranks: list[int]) -> tuple[Plan, Failures, Report]:
        folder = self._folder
        earlier = {part.name for part in folder.parts}
        plan, failures, committer = self._make_passes(share_of(self._inventory, deal, ranks))
        added = [part for part in folder.own_parts() if part.name not in earlier]
        update = plan.update
        report = Report(
            launch=folder.rank.launch,
            progress=committer.progress,
            failed=[{"key": key, "reason": reason} for key, reason in failures.reasons.items()],
            has_seen_all=update.has_seen_all,
            is_rechecked=plan.is_rechecked,
            keeps_rows=len(update.kept) > 0,
            parts=folder.findings(update.kept, update.outdated, added),
        )
        return plan, failures, report

    def _plan(self, inventory: Inventory, missed: Stamps) -> Plan:
        planner = Planner(self._job, inventory, self._folder, self._stages.look)
        plan = planner.plan(missed)
        if plan.work.total and self._deal.has_earlier_rows and not (plan.is_rechecked or plan.work.batches):
            plan.is_rechecked = self._recheck_in_any_share(planner)
            if not plan.is_rechecked and len(plan.update.kept):
                self._identity.check_adding_unseen()
        return plan

    def _recheck_in_any_share(self, planner: Planner) -> bool:
        """For a share that holds no finished batch whole. Returns whether one was made again."""
        inventory = self._inventory
        folder = self._folder
        batches = [batch for part in islice(planner.checked_batches(), _BATCHES_TO_TRY) for batch in part]
        if not batches:
            return False
        if inventory.numbers is None:
            numbers = np.full(inventory.source.length or 0, -1)
            stored = folder.finished.indices()
            is_there = (stored >= 0) & (stored < len(numbers))
            numbers[stored[is_there]] = np.flatnonzero(is_there)
            numbers = numbers[inventory.indices]
        else:
            numbers = np.where(is_left(inventory, folder), -1, inventory.numbers)
        is_present = np.isin(np.arange(len(folder.finished)), numbers)
        for batch in islice((batch for batch in batches if is_present[batch].all()), _BATCHES_TO_TRY):
            samples = inventory.only(np.flatnonzero(np.isin(numbers, batch)))
            if Planner(self._job, samples, folder, self._stages.look).plan(no_stamps(0)).is_rechecked:
                return True
        return False

    def _fully_reported(self) -> tuple[Deal, set[str]] | None:
        """A deal of this data whose ranks are all done, of whichever launch, with the folder's files."""
        names = set(self._folder.place.listing())
        try:
            deals = deals_in(self._folder.place, names)
        except OSError:
            if files_of_ranks(names) == files_of_ranks(self._folder.place.listing()):
                raise
            return self._fully_reported()
        for deal in sorted(deals, key=lambda deal: deal.id != self._deal.id):
            if has_same_data(deal, self._own_deal) and len(done_reports(deal, names)) == deal.ranks:
                return deal, names
        return None

    def _may_trust(self, report: Report, name: str, deal: Deal, folder: Folder) -> bool:
        """One that is older than this rank may be from an earlier launch, and the data changed since."""
        launch = self._folder.rank.launch
        if name not in self._folder.names_at_start or (launch is not None and launch == report.launch):
            return True
        if report.failed:  # Every launch tries those again.
            return False
        if self._inventory.is_listed:  # The deal has a digest of every stamp.
            return True
        # As on any engine, a first run goes on without comparing, unless a rank has come upon a change.
        is_first_run = not (deal.is_update or self._folder.was_complete)
        return is_first_run and folder.record.resumable_length == self._inventory.source.length

    def _compare_all(self) -> Report:
        """For keys that only the samples hold, where two ranks have had the same one.

        Either samples have moved since an earlier launch, or two have one key, and then this raises.
        """
        self._folder.read()
        self._folder.record.resumable_length = None
        return self._do_share(self._deal, list(range(self._deal.ranks)))[2]

    def _read_again(self) -> Folder:
        folder = Folder(self._job.call, self._folder.lease)
        folder.load(overwrite=False)
        folder.files_of_ranks = []  # If this rank is killed, the next one needs them.
        if not folder.is_bound:
            folder.record = self._folder.record
        if folder.was_complete:  # A killed update has to compare again.
            folder.record.resumable_length = None
        return folder

    def _complete_the_folder(self, deal: Deal, names: set[str], ending: Ending) -> Ending:
        folder = self._read_again()
        done = done_reports(deal, names)
        reports = {
            rank: report
            for rank, report in read_reports(self._folder.place, done).items()
            if still_holds(report, folder) and self._may_trust(report, done[rank], deal, folder)
        }
        in_doubt = sorted(set(range(deal.ranks)) - set(reports))
        if in_doubt and len(deal.owners) != len(self._deal.owners):  # That launch had other shards.
            return ending
        if in_doubt:
            reports[in_doubt[0]] = self._do_share(deal, in_doubt)[2]
            folder = self._read_again()
            ending.plan.notes.append(
                f"It also went through the shares of {len(in_doubt):,} rank(s) that had ended before it "
                "began, since the data may have changed in between."
            )
        if not all(still_holds(report, folder) for report in reports.values()):
            ending.plan.notes.append("Another job has changed the folder. The same call completes it.")
            return ending
        if self._inventory.keys is None and len(Tally(folder, list(reports.values())).repeated):
            reports = {0: self._compare_all()}
            folder = self._read_again()
        self._engine.finish_scoring()

        # Listed keys show which samples are finished, wherever they are.
        resumable_length = self._inventory.source.length
        if self._inventory.keys is None:
            resumable_length = folder.record.resumable_length
        completion = Completion(self._job, folder, deal, reports)
        completion.check(self._identity)
        return completion.finish(ending, resumable_length, self._engine.submit)
