"""One job from its start to `_SUCCESS`, on any engine."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from ray_torchsource._core.launchers import own_rank
from ray_torchsource._core.storage import StrPath, redact
from ray_torchsource._core.system import refuse_windows
from ray_torchsource._jobs.engine import Engine
from ray_torchsource._jobs.ranks.engine import RankEngine
from ray_torchsource._jobs.ranks.running import RankRun
from ray_torchsource._jobs.result import Result
from ray_torchsource._jobs.running import Run
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.tables import check_is_not_read
from ray_torchsource._store.folder import Folder, opened
from ray_torchsource._store.lock import FolderError
from ray_torchsource._store.shared_folder import opened_by_a_rank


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
    is_a_rank = start is RankEngine
    with _opened(job, out, overwrite=overwrite, is_a_rank=is_a_rank) as folder:
        if job.options.seed is None and folder.record.seed:  # So that augmented samples keep their digests.
            job = replace(job, options=replace(job.options, seed=folder.record.seed))
        folder.record.seed = job.options.seed or 0
        with contextlib.closing(start(job, folder)) as engine:
            running = (RankRun if is_a_rank else Run)(job, folder, engine)
            ending = running.complete()

    result = Result(
        out=None if out is None else redact(os.fspath(out)),
        rows=ending.rows,
        new_rows=running.stats.totals.rows,
        gone_rows=0 if job.prune else ending.gone_rows,
        failed=ending.failed,
        files=ending.files,
        seconds=time.perf_counter() - started,
        pruned_rows=ending.gone_rows if job.prune else 0,
        notes=tuple(ending.plan.notes),
        complete=ending.complete,
    )
    report = running.stats.report(job, ending.plan, ending.failures, on_ray=engine.on_ray)
    result = result._holding(report, folder.place or folder.tables)
    if not quiet:
        print(result._summary(), file=sys.stderr)
    return result


def _opened(
    job: Job, out: StrPath | None, *, overwrite: bool, is_a_rank: bool
) -> contextlib.AbstractContextManager[Folder]:
    if not is_a_rank:
        return opened(out, job.call, overwrite=overwrite)
    if out is None:
        raise ValueError('engine="ranks" needs out, a folder that all ranks can reach.')
    if overwrite:
        raise FolderError(
            'engine="ranks" refuses overwrite=True, since a late rank would wipe the rows of the others. '
            "Name a new folder, or delete this one before the ranks start."
        )
    return opened_by_a_rank(out, job.call, own_rank())
