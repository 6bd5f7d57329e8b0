"""One job from its start to `_SUCCESS`, on either engine."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Protocol

from tqdm.auto import tqdm

from ray_torchsource._core.storage import StrPath, redact
from ray_torchsource._jobs.folder.folder import Folder, opened
from ray_torchsource._jobs.progress import Progress
from ray_torchsource._jobs.result import Result
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import Receipt, Staging
from ray_torchsource._jobs.work import Work
from ray_torchsource._jobs.writing import Payload, Writer


class Engine(Protocol):
    on_ray: bool
    writers: int  # How many parts are staged at once.

    def survey(self) -> Work:
        """Builds the dataset, and finds what is left to do."""

    def payloads(self, work: Work) -> Generator[Payload, None, None]:
        """The finished pieces, in the order of the work."""

    def submit(self, function: Any, *arguments: Any) -> Future[Any]:
        """Runs a function that rewrites a part."""

    def stage(self, staging: Staging, values: list[Any], nbytes: int) -> Future[Receipt]:
        """Runs `staging` on the pieces that these payloads' values stand for."""


class _Bar(tqdm):
    monitor_interval = 0  # Its thread would be in the process when the workers are forked.


def run(
    job: Job,
    out: StrPath | None,
    start: Callable[[Job, Folder], Engine],
    *,
    overwrite: bool,
    quiet: bool = False,
) -> Result:
    started = time.perf_counter()
    with opened(out, job.call, overwrite=overwrite) as folder:
        engine = start(job, folder)
        work = engine.survey()
        progress = Progress(job, work, folder, engine.submit)
        try:
            _pump(job, work, engine, Writer(progress, engine.stage, engine.writers))
        except BaseException as error:
            with contextlib.suppress(Exception):
                folder.settle(engine.submit)
            if progress.new_rows and out is not None:
                error.add_note(f"{folder.rows:,} rows are saved. The same call goes on from there.")
            raise
        progress.finish()
    result = Result(
        out=None if out is None else redact(os.fspath(out)),
        rows=folder.rows,
        new_rows=progress.new_rows,
        gone_rows=0 if job.limit else folder.rows - progress.new_rows - progress.kept_rows,
        failed={failure.key: failure.reason for failure in progress.failed},
        files=len(folder.parts) if folder.place else 0,
        seconds=time.perf_counter() - started,
    )._holding(progress.report(on_ray=engine.on_ray), folder.place or folder.tables)
    if not quiet:
        print(result._summary(), file=sys.stderr)
    return result


def _pump(job: Job, work: Work, engine: Engine, writer: Writer) -> None:
    total = job.limit if work.total is None else work.total
    is_shown = sys.stderr.isatty() or "ipykernel" in sys.modules
    # A log file gets a line now and then, and none from a short job.
    pace = {"mininterval": 0.2} if is_shown else {"mininterval": 30, "delay": 30}
    try:
        with (
            _Bar(
                total=total, unit="row", desc=job.call, smoothing=0.05, leave=False, miniters=1, **pace
            ) as bar,
            contextlib.closing(engine.payloads(work)) as payloads,
        ):
            samples = 0
            for payload in payloads:
                writer.add(payload)
                bar.update(payload.samples if total is None else min(payload.samples, total - bar.n))
                samples += payload.samples
                if work.total is None and job.limit and samples >= job.limit:
                    break
    finally:
        writer.close()
