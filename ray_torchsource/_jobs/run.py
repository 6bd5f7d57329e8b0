"""One job from its start to `_SUCCESS`, on any engine."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ray_torchsource._core.storage import StrPath, redact
from ray_torchsource._core.system import refuse_windows
from ray_torchsource._jobs.committing import Committer, JobStats
from ray_torchsource._jobs.engine import Engine
from ray_torchsource._jobs.failures import ALIKE_ROWS, AllFailing, Failures, are_alike
from ray_torchsource._jobs.identifying import IdentityCheck, ModelFacts
from ray_torchsource._jobs.planning import Plan, Planner, spread, stamp_kind, work_on
from ray_torchsource._jobs.result import Result
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.stages import Stages
from ray_torchsource._jobs.survey import Survey
from ray_torchsource._jobs.tables import check_is_not_read
from ray_torchsource._jobs.updating import DataMoved
from ray_torchsource._jobs.work import Work, is_expanded
from ray_torchsource._store.folder import SUCCESS, Folder, opened
from ray_torchsource._store.lock import FolderError
from ray_torchsource._store.stamps import StampKind, no_stamps


def run(
    job: Job,
    out: StrPath | None,
    start: Callable[[Job, Folder], Engine],
    *,
    overwrite: bool,
    quiet: bool = False,
) -> Result:
    refuse_windows(job.call)
    started = time.perf_counter()
    check_is_not_read(job.data, out)
    with opened(out, job.call, overwrite=overwrite) as folder:
        if job.options.seed is None and folder.record.seed:  # So that augmented samples keep their digests.
            job = replace(job, options=replace(job.options, seed=folder.record.seed))
        folder.record.seed = job.options.seed or 0
        with contextlib.closing(start(job, folder)) as engine:
            running = _Run(job, folder, engine)
            plan, failures = running.complete()

    gone = plan.update.gone_rows
    result = Result(
        out=None if out is None else redact(os.fspath(out)),
        rows=folder.rows,
        new_rows=running.stats.totals.rows,
        gone_rows=0 if job.prune else gone,
        failed=failures.reasons,
        files=len(folder.parts) if folder.place else 0,
        seconds=time.perf_counter() - started,
        pruned_rows=gone if job.prune else 0,
        notes=tuple(plan.notes),
        complete=folder.marker == SUCCESS,
    )
    report = running.stats.report(job, plan, failures, on_ray=engine.on_ray)
    result = result._holding(report, folder.place or folder.tables)
    if not quiet:
        print(result._summary(), file=sys.stderr)
    return result


class _Run:
    """Making one refuses a folder that was made in another way, before any sample is fetched."""

    def __init__(self, job: Job, folder: Folder, engine: Engine) -> None:
        self._job = job
        self._folder = folder
        self._engine = engine

        self._identity = IdentityCheck(job, folder)
        self._identity.check_version()
        facts = ModelFacts() if job.model is None else engine.describe_model(self._identity.describe)
        self._identity.check_call(facts)

        self._inventory = inventory = engine.survey(Survey.of(job, folder))
        self._agree("key_kind", inventory.source.key_kind, "has {old} as its key, but this call has {new}")
        if job.key is None:
            shards = inventory.source.shards
            self._agree("shards", shards, "has keys that count through {old} shards, but this call has {new}")
        self._check_expansion(is_expanded(job, inventory.source))
        if inventory.identity is not None:
            has_digests = stamp_kind(job, inventory) == StampKind.DIGEST
            self._identity.check_data(inventory.identity, has_digests=has_digests)
        self._stages = Stages(job, engine, facts, folder)
        self.stats = JobStats(inventory.seconds, facts.weights)

    def _agree(self, field: str, new: object, difference: str) -> None:
        old = getattr(self._folder.record, field)
        if old not in (None, new) and self._folder.samples:
            raise self._folder.refusal(difference.format(old=old, new=new))
        setattr(self._folder.record, field, new)

    def _check_expansion(self, expands: bool) -> None:
        """Not even `version=` can join folders whose rows mean different things."""
        if self._folder.samples and expands and not self._folder.record.is_expanded:
            raise self._folder.refusal("has one row for each sample, but this call expands its samples")
        if self._folder.samples and self._folder.record.is_expanded and not expands:
            raise self._folder.refusal("has a row for each chunk of a sample, but this call expands none")
        self._folder.record.is_expanded = expands

    def complete(self) -> tuple[Plan, Failures]:
        try:
            return self._make_passes()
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

    def _make_passes(self) -> tuple[Plan, Failures]:
        """Nearly every job goes through the loop once. Each reason to go on arises at most once."""
        job, folder, engine = self._job, self._folder, self._engine
        may_be_the_call = True
        missed = no_stamps(0)
        while True:
            plan = Planner(job, self._inventory, folder, self._stages.look).plan(missed)
            if plan.work.total and not (plan.is_rechecked or plan.work.batches) and plan.update.staying:
                self._identity.check_adding_unseen()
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
            committer.finish()
            return plan, failures

    def _try_across_the_data(self, work: Work, failures: Failures) -> None:
        """Ends the job if samples from all through the data fail as the first did. Nothing is stored."""
        untried = np.arange(failures.all[-1].position + 1, len(work.indices))
        trial = replace(work_on(self._inventory, work, spread(untried, ALIKE_ROWS)), batch_size=1)
        with contextlib.closing(self._stages.look(trial)) as segments:
            for segment in segments:
                if segment.rows or not are_alike([failures.all[0], *segment.failed]):
                    return
        tried = len(failures.all) + len(trial.indices)
        raise failures.the_calls_error(f"{tried} samples from across the data")
