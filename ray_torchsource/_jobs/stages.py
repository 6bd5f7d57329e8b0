"""A job's stages, from top to bottom. An engine only says where each of them runs.

    read      samples from the dataset                       `_reading/`
    collate   their keys, stamps, kept fields and batches    `preparing.py`
    score     the batches' outputs                           `scoring.py`
    stage     a Parquet part, under a hidden name            `staging.py`
    commit    checks that part, and publishes it             `committing.py`

An export makes no batches and scores nothing. With `expand`, the collate stage makes each sample's chunks
first, and they are gathered again before they are staged: see `expanding/`.
"""

import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from tqdm.auto import tqdm

from ray_torchsource._jobs.committing import Committer
from ray_torchsource._jobs.engine import Engine, SegmentRef
from ray_torchsource._jobs.expanding.gathering import Gatherer
from ray_torchsource._jobs.expanding.staging import stage_gathered
from ray_torchsource._jobs.identifying import ModelFacts
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.segments import Segment
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.work import Purpose, Work, is_expanded
from ray_torchsource._jobs.writing import Writer
from ray_torchsource._store.folder import Folder


class Stages:
    """Makes a job's passes. `facts` are its model's, which decide how samples are batched."""

    def __init__(self, job: Job, engine: Engine, facts: ModelFacts, folder: Folder) -> None:
        self._folder = folder
        self._job = job
        self._engine = engine
        self._facts = facts

    def store(self, work: Work, committer: Committer) -> None:
        """Runs all five stages. Whatever ends it, the rows that have arrived are committed."""
        limit = self._job.limit if work.total is None else None  # Other data was cut as it was listed.
        stage = stage_gathered if self._expands(work) else self._engine.stage
        writer = Writer(committer, self._engine, stage)  # Stages and commits, on a thread of its own.
        samples = 0
        with (
            closing(writer),
            _bar(self._job.call, work.total or limit) as bar,
            closing(self._read_collate_score(work)) as refs,
        ):
            for ref in refs:
                writer.add(ref)
                samples += ref.samples
                del ref  # Its rows would be held while the next are made.
                bar.update(min(samples, limit or samples) - bar.n)
                if limit and samples >= limit:
                    break

    def look(self, work: Work) -> Generator[Segment, None, None]:
        """Runs the first three stages, for a pass that only compares, and yields its segments."""
        with closing(self._read_collate_score(work)) as refs:
            for ref in refs:
                yield from [ref.value.samples] if self._expands(work) else self._engine.fetch(ref)

    def collate(self, work: Work) -> Generator[Segment, None, None]:
        """Runs the first two stages, and yields segments with their batches. Their keys mean nothing."""
        job = self._job
        assert job.batching is not None
        batching = replace(job.batching, model_collates=self._facts.collates)
        job = replace(job, batching=batching, stamp=None, key=job.key if job.preprocesses_samples else None)
        with closing(self._engine.run(self._engine.read(Preparer(job, work)))) as refs:
            for ref in refs:
                yield from self._engine.fetch(ref)

    def _expands(self, work: Work) -> bool:
        return work.purpose is Purpose.STORE and is_expanded(self._job, work.source)

    def _read_collate_score(self, work: Work) -> Generator[SegmentRef, None, None]:
        if work.total == 0 or work.shards == []:
            return
        job = self._job
        engine = self._engine
        if job.batching is None or work.purpose is Purpose.LIST:
            pipeline = engine.read(Preparer(job, work))
        else:
            batching = replace(
                job.batching,
                on_gpu=engine.start_scoring(),
                takes_mask=self._facts.takes_mask,
                model_collates=self._facts.collates,
                model_sorts=self._facts.sorts,
                model_generates=self._facts.generates,
            )
            pipeline = engine.read(Preparer(replace(job, batching=batching), work))
            pipeline = engine.score(pipeline)
        refs = engine.run(pipeline)
        if self._expands(work):
            refs = Gatherer(job, self._folder).gathered(refs, engine.fetch)
        yield from refs


class _Bar(tqdm):
    monitor_interval = 0  # Its thread would be in the process when the workers are forked.


def _bar(name: str, total: int | None) -> tqdm:
    is_shown = sys.stderr.isatty() or "ipykernel" in sys.modules
    # A log file gets a line now and then, and none from a short job.
    pace = {"mininterval": 0.2} if is_shown else {"mininterval": 30, "delay": 30}
    return _Bar(total=total, unit="row", desc=name, smoothing=0.05, leave=False, miniters=1, **pace)
