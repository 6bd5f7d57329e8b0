"""In the job's own process: which samples each worker is asked for, and their segments in order."""

import subprocess
from collections.abc import Generator, Iterator
from multiprocessing import RawArray
from typing import Any

import numpy as np

from ray_torchsource._core.held import held
from ray_torchsource._jobs.local.expanding import Claims, ExpandingIndexed
from ray_torchsource._jobs.local.fetching import FIRST_LOOK, NOWHERE, Indexed, Reached, Shared, Streamed
from ray_torchsource._jobs.local.messages import FirstLook
from ray_torchsource._jobs.local.shared_memory import SharedMemory
from ray_torchsource._jobs.local.workers import PREFETCHED, WorkerPlan, Workers
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.segments import Segment
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.sizing import rounded_up
from ray_torchsource._reading.crashes import WorkersCrashLog
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.sameness.overlaps import Overlaps, repeated_rows
from ray_torchsource._reading.streams.seeded import Draws


def _shared(preparer: Preparer, job: Job, workers: int, crashes: WorkersCrashLog) -> Shared:
    return Shared(preparer, job.key, crashes, SharedMemory(workers, PREFETCHED + 1))


class Chunks(Iterator[range]):
    """A sampler of the positions that each worker fetches at once. Its owner moves and resizes it."""

    def __init__(self, end: int, rows: int) -> None:
        self.start = 0
        self.rows = rows
        self._end = end

    def __next__(self) -> range:
        if self.start >= self._end:
            raise StopIteration
        chunk = range(self.start, min(self.start + self.rows, self._end))
        self.start = chunk.stop
        return chunk


class IndexedPasses:
    """The passes over one map-style dataset. The first finds out whether workers can fetch from it."""

    def __init__(self, dataset: Any, job: Job, plan: WorkerPlan) -> None:
        self._dataset = dataset
        self._job = job
        self._plan = plan
        self._crashes = WorkersCrashLog(plan.count)
        self._row_bytes: float | None = None
        self._goes_by_turn = False

    def segments(self, preparer: Preparer, *, pinned: bool) -> Generator[Segment, None, None]:
        shared = _shared(preparer, self._job, self._plan.count, self._crashes)
        workers = Workers(shared, self._plan)
        source = Indexed(self._dataset, shared)
        if self._row_bytes is None:
            self._row_bytes = self._look_first(workers, source)
        if self._goes_by_turn and self._job.options.verify:
            preparer.work.check_begins_at_the_start()
        if preparer.expands:
            yield from self._expanded(workers, source, shared, pinned=pinned)
            return

        end = len(preparer.work.indices)
        chunks = Chunks(end, source.chunk_rows(self._row_bytes))
        reached = 0

        def rest(is_restart: bool) -> tuple[Indexed, Chunks]:
            if is_restart:  # One of the samples in flight killed a worker, so fetch those one at a time.
                shared.fetch_singly_until = max(shared.fetch_singly_until, chunks.start)
            chunks.start = reached
            return source, chunks

        while reached < end:
            count = rounded_up(end - reached, chunks.rows) // chunks.rows
            for message in workers.messages(count, rest):
                segments = shared.memory.read(message, pinned=pinned)
                if message.asked.start != reached:
                    continue  # It was asked for before an earlier chunk came back short.
                reached = message.end
                chunks.rows = message.rows
                if reached < message.asked.stop:
                    chunks.start = reached
                while segments:
                    yield segments.pop(0)

    def _expanded(
        self, workers: Workers, source: Indexed, shared: Shared, *, pinned: bool
    ) -> Iterator[Segment]:
        """The segments of chunks, as they come. After a worker's death, unfinished samples begin again."""
        is_left = np.ones(len(shared.preparer.work.indices), bool)
        count = min(self._plan.count, len(is_left))

        def rest(is_restart: bool) -> tuple[ExpandingIndexed, None]:
            if is_restart:
                shared.attempt += 1
                shared.fetch_singly_until = max(shared.fetch_singly_until, claims[-1].reached)
            claims.append(Claims(np.flatnonzero(is_left), self._plan.context.Value("q"), count))
            return ExpandingIndexed(source, shared, claims[-1]), None

        claims: list[Claims] = []
        for message in workers.messages(count, rest):
            (segment,) = shared.memory.read(message, pinned=pinned)
            assert segment.expansion is not None
            for run in segment.expansion.runs:
                is_left[run.start.position : run.stop.position] = False
            yield segment

    def _look_first(self, workers: Workers, source: Indexed) -> float:
        """Returns a sample's size. It gives up the workers if they cannot get this process's samples."""
        plan = self._plan
        if plan.count and any(isinstance(value, subprocess.Popen) for _, value, _ in held(self._dataset)):
            plan.without_workers("talks to a program through a pipe, which workers cannot share")
        if not plan.count:
            return source.look_first().row_bytes or 1
        look = self._looked_at_by_a_worker(workers, source)
        if not plan.count:  # No worker could, so this process has.
            return look.row_bytes or 1
        if look.row_bytes is None and not look.has_crashed:
            if row_bytes := source.look_first().row_bytes:
                kind = "forked" if plan.forks else "spawned"
                plan.without_workers(f"works in this process, but not in a {kind} worker ({look.reason})")
                return row_bytes
            source.forget_first_look()
        elif (
            len(set(look.digests)) > 1
            and self._looked_at_by_a_worker(workers, source).digests == look.digests
        ):
            # Noise would differ between the two workers. This is state, of which each has its own.
            plan.without_workers("gives a sample that depends on those fetched before it")
            self._goes_by_turn = True
        return look.row_bytes or 1

    def _looked_at_by_a_worker(self, workers: Workers, source: Indexed) -> FirstLook:
        (message,) = workers.messages(1, lambda _: (source, [FIRST_LOOK]))
        assert message.look is not None
        return message.look


def stream_segments(
    dataset: Any,
    factory: Factory,
    draws: Draws | None,
    job: Job,
    preparer: Preparer,
    plan: WorkerPlan,
    *,
    pinned: bool,
) -> Generator[Segment, None, None]:
    """Each worker reads some of the shards."""
    source = preparer.work.source
    reached = dict.fromkeys(preparer.work.shards or range(source.shards or 1), Reached())
    count = min(plan.count, 1 if job.limit else len(reached))  # A limit takes the first rows.
    shared = _shared(preparer, job, count, WorkersCrashLog(count))
    firsts = RawArray("q", source.shards or 1)
    overlaps = Overlaps()
    # One reader alone may go on with a connection that this process has opened.
    workers = Workers(shared, plan, keeps_connections=count == 1)

    def rest(is_restart: bool) -> tuple[Streamed, None]:
        if is_restart:
            shared.attempt += 1
        return Streamed(dataset, factory, draws, shared, dict(reached), firsts), None

    for message in workers.messages(count, rest):
        if message.beginning and (other := overlaps.add(message.beginning)) is not None:
            raise repeated_rows(source.name, message.shard, other)
        reached[message.shard] = Reached(message.end, message.last)
        if message.end == NOWHERE:
            del reached[message.shard]
        yield from shared.memory.read(message, pinned=pinned)
