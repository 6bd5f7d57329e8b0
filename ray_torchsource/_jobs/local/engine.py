"""The local engine's side of a job. It imports no Ray."""

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Any

from ray_torchsource._core.cores import cores
from ray_torchsource._core.device import has_streams
from ray_torchsource._core.seeding import generators_restored, in_turn
from ray_torchsource._datasets.kinds import is_factory
from ray_torchsource._jobs.engine import SegmentRef, T, is_urgent
from ray_torchsource._jobs.identifying import scorer_of
from ray_torchsource._jobs.local.passes import IndexedPasses, stream_segments
from ray_torchsource._jobs.local.replicas import replicated
from ray_torchsource._jobs.local.threads import ThreadShare, threads_within_quota
from ray_torchsource._jobs.local.workers import WorkerPlan
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.scoring import SegmentScorer
from ray_torchsource._jobs.segments import Recheck, Segment
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import StagedPart, Staging
from ray_torchsource._jobs.survey import Inventory, Survey
from ray_torchsource._jobs.writing import in_a_thread
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.streams import Shard
from ray_torchsource._reading.streams.disjoint import (
    Heads,
    compare_shards,
    giving_up_harmful_looks,
    split_without_a_look,
)
from ray_torchsource._reading.streams.seeded import Draws
from ray_torchsource._scoring.process import keep_freed_memory
from ray_torchsource._scoring.scorer import Scorer
from ray_torchsource._store.folder import Folder

_MOST_WORKERS = 32


class LocalEngine:
    """`DataLoader` workers fetch, and this process scores and writes."""

    on_ray = False
    writers = 2

    def __init__(self, job: Job, folder: Folder) -> None:
        self._job = job
        self._folder = folder
        self._factory = Factory(job.data if is_factory(job.data) else lambda: job.data)
        self._draws: Draws | None = None
        self._segment_scorer: SegmentScorer | None = None
        self._rows_in_the_pass: int | None = None
        self._to_close = contextlib.ExitStack()
        count = min(cores(), _MOST_WORKERS) if job.num_workers is None else job.num_workers
        self._workers = WorkerPlan(count, job.worker_init_fn)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return scorer_of(self._job)

    def describe_model(self, describe: Callable[[Scorer], T]) -> T:
        return describe(self._scorer)

    def survey(self, survey: Survey) -> Inventory:
        with in_turn():
            inventory, self._dataset = survey(self._factory)
            source = inventory.source
            self._to_close.enter_context(generators_restored(self._job.expand))
            # Samples may come to be drawn in this process, even in a job that begins with workers.
            self._to_close.enter_context(generators_restored(self._dataset))
            collate_fn = self._job.batching and self._job.batching.collate_fn
            self._workers.fit_to(self._dataset, [collate_fn, self._job.expand])
            if source.length is not None:
                self._indexed = IndexedPasses(source.readable(self._dataset), self._job, self._workers)
            elif (source.shards or 1) > 1 and is_read_once(self._job.data):
                inventory = _in_one_shard(inventory)
            elif (source.shards or 1) > 1 and self._job.options.verify:
                inventory = self._with_shards_compared(inventory)
        return inventory

    def _with_shards_compared(self, inventory: Inventory) -> Inventory:
        source, options = inventory.source, self._job.options
        assert inventory.split is not None
        split, by_factory = inventory.split, self._factory.takes_shard
        heads = Heads(self._factory.for_a_look().build, options.sharding, by_factory=by_factory)
        first = Shard(0, source.shards or 1, epoch=options.epoch)
        with giving_up_harmful_looks(source.name):
            split, _, self._draws = compare_shards(heads, source.name, split, first)
        if self._draws is None:
            split = split_without_a_look(self._dataset, split, options.sharding, by_factory=by_factory)
        return _in_one_shard(inventory) if split.max_shards == 1 else inventory

    def start_scoring(self) -> bool:
        if self._segment_scorer is None:
            self._segment_scorer = self._to_close.enter_context(
                closing(SegmentScorer(self._job, self._scorer))
            )
        return self._scorer.adapter.device.type != "cpu"

    def read(self, preparer: Preparer) -> Generator[Segment, None, None]:
        self._rows_in_the_pass = None if preparer.expands else preparer.work.total
        pinned = preparer.batching is not None and has_streams(self._scorer.adapter.device)
        if preparer.work.source.length is not None:
            return self._indexed.segments(preparer, pinned=pinned)
        parts = self._dataset, self._factory, self._draws
        return stream_segments(*parts, self._job, preparer, self._workers, pinned=pinned)

    def score(self, pipeline: Generator[Segment, None, None]) -> Generator[Segment, None, None]:
        assert self._segment_scorer is not None
        if self._job.calling.precision is None:
            self._scorer.adapter.backend.expected_rows = self._rows_in_the_pass or 0
        with closing(pipeline), contextlib.ExitStack() as stack:
            fed = pipeline
            if _may_tune_the_process():
                share = stack.enter_context(closing(ThreadShare()))
                stack.enter_context(replicated(self._scorer, share, self._rows_in_the_pass))
                fed = stack.enter_context(closing(share.beside(self._workers, pipeline)))
            yield from self._segment_scorer.score(fed, by_the_clock=True)

    def run(self, pipeline: Generator[Segment, None, None]) -> Generator[SegmentRef, None, None]:
        failures = 0
        with closing(pipeline), contextlib.ExitStack() as stack:
            if _may_tune_the_process():
                keep_freed_memory()
                stack.callback(keep_freed_memory, False)
                stack.enter_context(threads_within_quota())
            for segment in pipeline:
                failures += len(segment.failed)
                urgent = is_urgent(segment, failures, self._job, self._folder)
                refs = [SegmentRef(segment, len(segment), segment.nbytes, urgent)]
                del segment  # Its rows would be held while the next are made.
                yield refs.pop()

    def fetch(self, ref: SegmentRef) -> list[Segment]:
        return [ref.value]

    def score_again(self, recheck: Recheck) -> Recheck:
        """The pass is not scoring just now, since a segment with a recheck is urgent."""
        return recheck if self._segment_scorer is None else self._segment_scorer.rechecked(recheck)

    def finish_scoring(self) -> Scorer | None:
        if self._segment_scorer is None:
            return None
        self._segment_scorer.close()
        return self._scorer if self._scorer.adapter.model is self._job.model else None

    def submit(self, function: Any, *arguments: Any) -> Future[Any]:
        return in_a_thread(function, arguments)

    def stage(self, staging: Staging, values: list[Any], nbytes: int) -> Future[StagedPart]:
        return in_a_thread(staging, values)

    def close(self) -> None:
        self._to_close.close()


def _may_tune_the_process() -> bool:
    """Torch's threads and the allocator's settings are the whole process's, so only one thread sets them."""
    return threading.current_thread() is threading.main_thread()


def _in_one_shard(inventory: Inventory) -> Inventory:
    return replace(inventory, source=replace(inventory.source, shards=1))


def is_read_once(data: object) -> bool:
    """Whether this is a stream object around an iterator, which its first shard would use up for the next."""
    if is_factory(data):
        return False
    return any(isinstance(value, Iterator) for value in getattr(data, "__dict__", {}).values())
