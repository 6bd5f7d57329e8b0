"""A job's passes over its data, once its folder is open and its engine has started."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from ray_torchsource._jobs.calibrating import calibrate
from ray_torchsource._jobs.committing import Committer, JobStats
from ray_torchsource._jobs.engine import Engine
from ray_torchsource._jobs.failures import ALIKE_ROWS, AllFailing, Failures, are_alike
from ray_torchsource._jobs.identifying import IdentityCheck, ModelFacts
from ray_torchsource._jobs.planning import Plan, Planner, spread, stamp_kind, work_on
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.stages import Stages
from ray_torchsource._jobs.survey import Inventory, Survey
from ray_torchsource._jobs.updating import DataMoved
from ray_torchsource._jobs.work import Work, is_expanded
from ray_torchsource._store.folder import SUCCESS, Folder
from ray_torchsource._store.keys import Key
from ray_torchsource._store.lock import FolderError
from ray_torchsource._store.stamps import StampKind, Stamps, no_stamps


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How a run has ended. `plan` and `failures` are its last pass's, and the others are as in `Result`."""

    plan: Plan
    failures: Failures
    failed: dict[Key, str]
    rows: int
    files: int
    gone_rows: int
    complete: bool


class Run:
    """Making one refuses a folder that was made in another way, before any sample is fetched."""

    def __init__(self, job: Job, folder: Folder, engine: Engine) -> None:
        self._job = job
        self._folder = folder
        self._engine = engine

        self._identity = IdentityCheck(job, folder)
        self._identity.check_version()
        self._facts = ModelFacts() if job.model is None else engine.describe_model(self._identity.describe)
        self._identity.check_call(self._facts)

        self._inventory = engine.survey(Survey.of(job, folder))
        self._check_data()
        self._stages = Stages(job, engine, self._facts, folder)
        self.stats = JobStats(self._inventory.seconds, self._facts.weights)

    def _check_data(self) -> None:
        job = self._job
        inventory = self._inventory
        self._agree("key_kind", inventory.source.key_kind, "has {old} as its key, but this call has {new}")
        if job.key is None:
            shards = inventory.source.shards
            self._agree("shards", shards, "has keys that count through {old} shards, but this call has {new}")
        self._check_expansion(is_expanded(job, inventory.source))
        if inventory.identity is not None:
            has_digests = stamp_kind(job, inventory) == StampKind.DIGEST
            self._identity.check_data(inventory.identity, has_digests=has_digests)

    def _agree(self, field: str, new: object, difference: str) -> None:
        old = getattr(self._folder.record, field)
        if old not in (None, new) and self._folder.is_bound:
            raise self._folder.refusal(difference.format(old=old, new=new))
        setattr(self._folder.record, field, new)

    def _check_expansion(self, expands: bool) -> None:
        """Not even `version=` can join folders whose rows mean different things."""
        if self._folder.is_bound and expands and not self._folder.record.is_expanded:
            raise self._folder.refusal("has one row for each sample, but this call expands its samples")
        if self._folder.is_bound and self._folder.record.is_expanded and not expands:
            raise self._folder.refusal("has a row for each chunk of a sample, but this call expands none")
        self._folder.record.is_expanded = expands

    def complete(self) -> Ending:
        try:
            return self._complete()
        except FolderError:
            with contextlib.suppress(OSError, FolderError):
                self._folder.take_back()
            raise
        except BaseException as error:
            if self.stats.totals.rows and self._folder.place is not None:
                with contextlib.suppress(Exception):
                    self._folder.settle(self._engine.submit)
                error.add_note(f"{self._folder.rows:,} rows are saved. The same call goes on from there.")
            raise

    def _complete(self) -> Ending:
        self._calibrate()
        plan, failures, committer = self._make_passes(self._inventory)
        committer.finish()
        folder = self._folder
        return Ending(
            plan=plan,
            failures=failures,
            failed=failures.reasons,
            rows=folder.rows,
            files=len(folder.parts) if folder.place else 0,
            gone_rows=plan.update.gone_rows,
            complete=folder.marker == SUCCESS,
        )

    def _calibrate(self) -> None:
        source = self._inventory.source
        calibrate(self._job, source, self._folder, self._engine, self._stages.collate, self._facts.weights)

    def _plan(self, inventory: Inventory, missed: Stamps) -> Plan:
        plan = Planner(self._job, inventory, self._folder, self._stages.look).plan(missed)
        if plan.work.total and not (plan.is_rechecked or plan.work.batches) and plan.update.staying:
            self._identity.check_adding_unseen()
        return plan

    def _make_passes(self, inventory: Inventory) -> tuple[Plan, Failures, Committer]:
        """Nearly every job goes through the loop once. Each reason to go on arises at most once."""
        job, folder, engine = self._job, self._folder, self._engine
        may_be_the_call = True
        missed = no_stamps(0)
        while True:
            plan = self._plan(inventory, missed)
            # A killed update has to compare again, since it may not have replaced all that has changed.
            folder.record.resumable_length = plan.work.source.length if plan.is_resumable else None
            failures = Failures(plan.work.source, job.options.max_errors, may_be_the_call=may_be_the_call)
            committer = Committer(job, plan, folder, engine, self._identity, self.stats, failures)
            try:
                self._stages.store(plan.work, committer)
            except AllFailing:
                self._try_across_the_data(plan.work, failures)
                may_be_the_call = False
                folder.clear_staged()
                continue
            except DataMoved:
                folder.record.resumable_length = None
                folder.reload(engine.submit)
                continue
            if len(plan.update.missed):
                missed = np.union1d(missed, plan.update.missed)
                folder.reload(engine.submit)
                continue
            committer.end_pass()
            return plan, failures, committer

    def _try_across_the_data(self, work: Work, failures: Failures) -> None:
        """Ends the job if samples from all through the data fail as the first did. Nothing is stored."""
        tried_already = work.indices[: failures.all[-1].position + 1]
        untried = np.flatnonzero(~np.isin(self._inventory.indices, tried_already))
        trial = replace(work_on(self._inventory, work, spread(untried, ALIKE_ROWS)), batch_size=1)
        with contextlib.closing(self._stages.look(trial)) as segments:
            for segment in segments:
                if segment.rows or not are_alike([failures.all[0], *segment.failed]):
                    return
        tried = len(failures.all) + len(trial.indices)
        raise failures.the_calls_error(f"{tried} samples from across the data")
