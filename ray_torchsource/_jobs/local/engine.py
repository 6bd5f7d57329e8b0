"""The local engine's side of a job. It imports no Ray."""

import contextlib
import multiprocessing
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Any

from ray_torchsource._core.seeding import generators_restored, in_turn
from ray_torchsource._datasets.kinds import is_factory
from ray_torchsource._jobs.engine import SegmentRef
from ray_torchsource._jobs.identifying import ModelFacts, facts_of, module_of
from ray_torchsource._jobs.local.passes import IndexedPasses, stream_segments
from ray_torchsource._jobs.local.threads import sharing_cores
from ray_torchsource._jobs.local.workers import cores
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.scoring import SegmentScorer
from ray_torchsource._jobs.segments import Recheck, Segment
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import StagedPart, Staging
from ray_torchsource._jobs.survey import Inventory, Survey
from ray_torchsource._jobs.work import Purpose, Work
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
        self._scorer: SegmentScorer | None = None
        self._to_close = contextlib.ExitStack()
        self._workers = min(cores(), _MOST_WORKERS) if job.num_workers is None else job.num_workers
        if multiprocessing.current_process().daemon:  # Such a process can have no children.
            self._workers = 0

    def describe_model(self) -> ModelFacts:
        self._module = module_of(self._job)
        facts = facts_of(self._job, self._module, is_stored=self._folder.place is not None)
        self._set_batching(takes_mask=facts.takes_mask)
        return facts

    def describe_called_model(self) -> ModelFacts | None:
        if self._scorer is None or self._folder.place is None or self._module is not self._job.model:
            return None
        self._scorer.close()
        return facts_of(self._job, self._module, is_stored=True)

    def _set_batching(self, **facts: Any) -> None:
        assert self._job.batching is not None
        self._job = replace(self._job, batching=replace(self._job.batching, **facts))

    def survey(self, survey: Survey) -> Inventory:
        with in_turn():
            inventory, self._dataset = survey(self._factory)
            source = inventory.source
            if not self._workers or source.length is None:  # Then samples are drawn in this process.
                self._to_close.enter_context(generators_restored(self._dataset))
            if source.length is not None:
                self._indexed = IndexedPasses(source.readable(self._dataset), self._job, self._workers)
            elif (source.shards or 1) > 1 and _is_read_once(self._job.data):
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

    def refs(self, work: Work) -> Generator[SegmentRef, None, None]:
        failures = 0
        with closing(self.segments(work)) as segments:
            for segment in segments:
                failures += len(segment.failed)
                is_fatal = failures > self._job.options.max_errors or any(
                    f.ends_stream for f in segment.failed
                )
                is_in_doubt = bool(segment.failed) and not self._folder.rows
                is_urgent = is_fatal or is_in_doubt or segment.has_changes or segment.recheck is not None
                refs = [SegmentRef(segment, len(segment), segment.nbytes, is_urgent)]
                del segment  # Its rows would be held while the next are made.
                yield refs.pop()

    def segments(self, work: Work) -> Generator[Segment, None, None]:
        if work.total == 0:
            return
        scorer = (
            None if self._job.batching is None or work.purpose is Purpose.LIST else self._started_scorer()
        )
        pinned = scorer is not None and scorer.device.type == "cuda"
        preparer = Preparer(self._job, work)
        with contextlib.ExitStack() as stack:
            segments: Iterator[Segment]
            if work.source.length is None:
                parts = self._dataset, self._factory, self._draws
                segments = stream_segments(*parts, self._job, preparer, self._workers, pinned=pinned)
            else:
                segments = self._indexed.segments(preparer, pinned=pinned)
            stack.enter_context(closing(segments))
            # These settings are the whole process's, so only one thread may change them.
            if threading.current_thread() is threading.main_thread():
                keep_freed_memory()
                stack.callback(keep_freed_memory, False)
                if scorer is not None and self._workers:
                    segments = stack.enter_context(closing(sharing_cores(segments)))
            yield from segments if scorer is None else scorer.score(segments, by_the_clock=True)

    def _started_scorer(self) -> SegmentScorer:
        if self._scorer is None:
            self._scorer = self._to_close.enter_context(closing(SegmentScorer(self._job, self._module)))
            self._set_batching(on_gpu=self._scorer.device.type != "cpu")
        return self._scorer

    def score_again(self, recheck: Recheck) -> Recheck:
        """The pass is not scoring just now, since a segment with a recheck is urgent."""
        return recheck if self._scorer is None else self._scorer.rechecked(recheck)

    def submit(self, function: Any, *arguments: Any) -> Future[Any]:
        return in_a_thread(function, arguments)

    def stage(self, staging: Staging, values: list[Any], nbytes: int) -> Future[StagedPart]:
        return in_a_thread(staging, values)

    def close(self) -> None:
        self._to_close.close()


def _in_one_shard(inventory: Inventory) -> Inventory:
    return replace(inventory, source=replace(inventory.source, shards=1))


def _is_read_once(data: object) -> bool:
    """Whether this is a stream object around an iterator, which its first shard would use up for the next."""
    if is_factory(data):
        return False
    return any(isinstance(value, Iterator) for value in getattr(data, "__dict__", {}).values())
