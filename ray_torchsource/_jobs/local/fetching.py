"""Inside a job's DataLoader worker: reading a chunk of samples, and handing it to the collate stage."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import RandomStream, in_turn
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.tree import copied
from ray_torchsource._jobs.expanding.expander import Expander
from ray_torchsource._jobs.local.messages import FirstLook, WorkerMessage
from ray_torchsource._jobs.local.shared_memory import SharedMemory
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.segments import Segment
from ray_torchsource._jobs.selected import Selected
from ray_torchsource._jobs.settings import FieldOrFunction
from ray_torchsource._jobs.sizing import chunk_rows, longer_chunk, rounded_up
from ray_torchsource._jobs.work import SHARD_STRIDE
from ray_torchsource._reading.basket import sample_bytes
from ray_torchsource._reading.crashes import WorkersCrashLog
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.options import STREAM_SHUFFLE, TASK_DRAWS
from ray_torchsource._reading.reuse import ReuseGuard
from ray_torchsource._reading.sameness.beginnings import (
    BEGUN,
    WatchedShard,
    lost_samples,
    sample_digest,
)
from ray_torchsource._reading.samples import BadSample, Failure, ends_stream
from ray_torchsource._reading.stream_reader import safe_to_hold, take_chunk, with_crashes_noted
from ray_torchsource._reading.streams import Shard
from ray_torchsource._reading.streams.disjoint import seeded_shard
from ray_torchsource._reading.streams.seeded import Draws
from ray_torchsource._reading.threads import read_in_threads
from ray_torchsource._store.digests import digests_of_samples

NOWHERE = -1
FIRST_LOOK = range(0)  # A request for a `FirstLook`, in the place of a chunk.
_SAMPLES_TRIED_FIRST = 3
_CHUNK_SECONDS = 8
# A chunk is sized by the samples before it. If its own are far larger, it ends early, at this size.
_CHUNK_BYTES = 16 * 2**20
_FETCHED_AT_ONCE = 32


@dataclass
class Shared:
    """What the workers start from. They share `crashes` and `memory` with the job's process."""

    preparer: Preparer
    key: FieldOrFunction
    crashes: WorkersCrashLog
    memory: SharedMemory
    fetch_singly_until: int = 0  # Up to this position no threads are used, so that the notes are exact.
    attempt: int = 0  # How often the workers were started again in this pass.
    slot: int | None = None  # This worker's number. None in the job's own process.


class _Source:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._preparer = shared.preparer
        self._options = shared.preparer.options

    def chunk_rows(self, row_bytes: float) -> int:
        rows = chunk_rows(self._preparer.batching, self._options.io_threads, row_bytes)
        if self._preparer.work.source.own_expand is not None:  # Each sample may be a download of gigabytes.
            rows = self._options.io_threads
        return rounded_up(rows, self._preparer.rows_together)

    def _enough_rows(self, rows: int, nbytes: int) -> int:
        """Where a chunk may end that has so many samples so far."""
        return max(self.chunk_rows(nbytes / rows), rounded_up(rows, self._preparer.rows_together))

    def message(self, segments: Iterable[Segment], watch: Stopwatch, **fields: Any) -> WorkerMessage:
        return self._shared.memory.write(self._shared.slot, _with_seconds(segments, watch), **fields)


def _with_seconds(segments: Iterable[Segment], watch: Stopwatch) -> Iterator[Segment]:
    """It is lazy, since `SharedMemory.write` decides in what setting the segments are collated."""
    every = list(segments)
    if every:
        every[0].with_seconds(watch)
    yield from every


class Indexed(_Source):
    """A DataLoader's dataset, whose index is a range of positions in the work."""

    def __init__(self, dataset: Any, shared: Shared) -> None:
        super().__init__(shared)
        self._dataset = dataset
        self._guard = ReuseGuard()
        self._early: list[Any] = []  # The first samples, if this process has fetched them already.
        self._draws = RandomStream(mix(self._options.seed or 0, TASK_DRAWS))

    @property
    def users(self) -> Any:
        """The user's dataset."""
        return self._dataset

    @cached_property
    def _selected(self) -> Selected:
        return Selected(
            self._dataset,
            self._preparer.work,
            self._options,
            self._shared.key,
            retries=self._options.retries,
            guard=self._guard,
            crashes=self._shared.crashes,
        )

    @cached_property
    def _gather(self) -> Any:
        return self._preparer.gather_for(self._dataset)

    def __getitem__(self, positions: range) -> WorkerMessage:
        try:
            if positions == FIRST_LOOK:
                return WorkerMessage([], look=self.look_first())
            with self.own_draws():
                return self._gathered(positions) if self._gather else self._read(positions)
        except Exception as error:
            if self._shared.slot is None:
                raise
            return WorkerMessage.of_error(error)

    @contextlib.contextmanager
    def own_draws(self) -> Iterator[None]:
        """In the job's own process, seeding a sample must not move the user's generators."""
        if self._shared.slot is not None:
            yield
            return
        with in_turn(), self._draws:
            yield

    def look_first(self) -> FirstLook:
        """Fetches the first good sample. A worker fetches it twice, to see whether it is the same."""
        failures = []
        is_worker = self._shared.slot is not None
        with self.own_draws():
            for position in range(min(_SAMPLES_TRIED_FIRST, len(self._preparer.work.indices))):
                (sample,) = self._fetched([position])
                if not self._preparer.is_bad(sample):
                    samples = [copied(sample), *(self._fetched([position]) if is_worker else ())]
                    self._early += [] if is_worker else samples
                    good = [sample for sample in samples if not isinstance(sample, Failure)]
                    return FirstLook(sample_bytes(sample), tuple(digests_of_samples(good).tolist()))
                self._early += [] if is_worker else [sample]
                failures.append(BadSample.of(position, sample))
        return FirstLook(None, reason=failures[0].reason, has_crashed=bool(self._shared.crashes.fatal))

    def forget_first_look(self) -> None:
        """Before workers are forked, each of which would take those samples for its own first."""
        self._early = []

    def fetch(self, positions: range) -> list[Any]:
        """The first of these samples: one at least, and as many as fit."""
        self._guard.expect(len(positions))
        with self.own_draws():
            samples, _ = self._fetched_within_room(positions)
        return samples

    def _gathered(self, positions: range) -> WorkerMessage:
        watch = Stopwatch()
        with watch.phase("conversion"):
            fields = self._gather(self._preparer.work.indices[positions.start : positions.stop])
            segment = self._preparer.from_stacked(positions.start, fields)
        row_bytes = max(1, sum(field.nbytes for field in fields) / len(positions))
        rows = chunk_rows(None, 1, row_bytes, sliced=True)
        return self.message([segment], watch, asked=positions, end=positions.stop, rows=rows)

    def _read(self, positions: range) -> WorkerMessage:
        watch = Stopwatch()
        self._guard.expect(len(positions))
        with watch.phase("getitem"):
            samples, nbytes = self._fetched_within_room(positions)
            # Where they did not fit, the chunk ends once it is as long as suits these samples.
            least = self._enough_rows(len(samples), nbytes)
            if rest := positions[len(samples) : least]:
                more = self._fetched(list(rest))
                nbytes += sum(map(sample_bytes, more))
                samples += more
        row_bytes = nbytes / len(samples)
        rows = self.chunk_rows(row_bytes)
        if self._preparer.work.source.own_expand is None:
            rows = longer_chunk(rows, row_bytes, watch.seconds["getitem"] / len(samples))
        segments = self._preparer.from_samples(0, positions.start, samples, nbytes, watch)
        return self.message(segments, watch, asked=positions, end=positions.start + len(samples), rows=rows)

    def _fetched_within_room(self, positions: range) -> tuple[list[Any], int]:
        """The first samples, up to `_CHUNK_BYTES`, and their bytes."""
        self._selected.expect(positions)
        samples = self._early[: len(positions)]
        del self._early[: len(positions)]
        nbytes = sum(map(sample_bytes, samples))
        # What is fetched one by one stops at any sample, and the others only between two steps.
        is_singly = self._options.io_threads == 1 and not self._selected.batched
        step = len(positions) if is_singly else max(_FETCHED_AT_ONCE, 2 * self._options.io_threads)
        while len(samples) < len(positions) and nbytes < _CHUNK_BYTES:
            more = self._fetched(list(positions[len(samples) :][:step]), _CHUNK_BYTES - nbytes)
            if (room_left := self._selected.room_left) is None:
                nbytes += sum(map(sample_bytes, more))
            else:
                nbytes = _CHUNK_BYTES - room_left
            samples += more
        return samples, nbytes

    def _fetched(self, positions: list[int], room: int | None = None) -> list[Any]:
        threads = self._options.io_threads
        if threads == 1 or positions[0] < self._shared.fetch_singly_until:
            return self._selected.read(positions, room)
        (chunk,) = read_in_threads(self._selected.read, [positions], threads, turn=1)
        return chunk.samples


class Reached(NamedTuple):
    """How many samples of a shard have been delivered, and a digest of the last."""

    position: int = 0
    last: int = 0


class Streamed(_Source, IterableDataset[WorkerMessage]):
    """Each worker reads some of the shards.

    `reached` has where each is to go on from. `firsts`, in shared memory, has a note of each one's first
    sample, for a worker that takes over from one that died.
    """

    def __init__(
        self,
        dataset: Any,
        factory: Factory,
        draws: Draws | None,
        shared: Shared,
        reached: Mapping[int, Reached],
        firsts: Any,
    ) -> None:
        super().__init__(shared)
        self._unread = [dataset]
        self._factory = factory
        self._draws = draws
        self._reached = reached
        self._firsts = firsts

    def __iter__(self) -> Iterator[WorkerMessage]:
        shards = sorted(self._reached)
        if self._shared.slot is not None and (worker := get_worker_info()) is not None:
            shards = shards[worker.id :: worker.num_workers]
        try:
            for index in shards:
                yield from self._read(index, self._reached[index])
        except Exception as error:
            if self._shared.slot is None:
                raise
            yield WorkerMessage.of_error(error)

    def _read(self, index: int, start: Reached) -> Iterator[WorkerMessage]:
        options, factory, watch = self._options, self._factory, Stopwatch()
        seed = options.seed or 0, options.epoch or 0
        shard = Shard(
            index, self._preparer.work.source.shards or 1, mix(*seed, STREAM_SHUFFLE), options.epoch
        )
        with watch.phase("factory"), in_turn():
            earlier = factory.earlier_attempt(shard, self._firsts[index])
            self._firsts[index] = earlier.first or BEGUN
            is_built = self._unread and not factory.takes_shard
            dataset = self._unread.pop() if is_built else factory.build(shard)
        draws = RandomStream(sample_seed := mix(*seed, TASK_DRAWS, index))
        watched = seeded_shard(
            dataset,
            shard,
            options,
            self._draws,
            by_factory=factory.takes_shard,
            sample_seed=sample_seed,
            earlier=earlier,
        )
        guard = ReuseGuard()
        samples = safe_to_hold(self._with_first_noted(watched, index), guard)
        samples = with_crashes_noted(samples, self._shared.crashes, index * SHARD_STRIDE)
        position = 0
        delivered = start
        while True:
            with watch.phase("getitem"), in_turn(), draws:
                chunk, nbytes = self._chunk(samples, guard, position, max(0, start.position - position))
            ends = not chunk or ends_stream(chunk[-1])
            reached = Reached(position + len(chunk), 0 if ends else sample_digest(chunk[-1]))
            # Samples that were delivered before are passed over, which is right only if they come again.
            is_passed_over = position < start.position and not (chunk and ends)
            is_other = reached != start and (ends or reached.position == start.position)
            if watched.has_lost_samples or (is_passed_over and is_other):
                raise lost_samples(self._preparer.work.source.name, index)
            if not is_passed_over:
                segments: Iterable[Segment] = ()
                if self._preparer.expands:
                    yield from self._expanded(index, position, chunk, delivered, watch)
                elif chunk:
                    segments = self._preparer.from_samples(index, position, chunk, nbytes, watch)
                delivered = reached
                end = NOWHERE if ends else reached.position
                beginning = watched.take_beginning()
                yield self.message(
                    segments, watch, shard=index, end=end, last=reached.last, beginning=beginning
                )
                watch = Stopwatch()
            position = reached.position
            if ends:
                return

    def _expanded(
        self, shard: int, position: int, samples: list[Any], delivered: Reached, watch: Stopwatch
    ) -> Iterator[WorkerMessage]:
        """A message for each segment of these samples' chunks. None of them moves the shard on."""
        expander = Expander(self._preparer, watch, self._shared.crashes, self._shared.attempt)
        for filled in expander.filled(shard, [(position, samples)] if samples else []):
            segments = map(expander.collate, [filled])
            yield self.message(segments, watch, shard=shard, end=delivered.position, last=delivered.last)

    def _chunk(
        self, samples: Iterator[Any], guard: ReuseGuard, position: int, skipping: int
    ) -> tuple[list[Any], int]:
        """As many samples as suit the first, and their bytes. A slow stream gives fewer, to be saved soon.

        `skipping` is how many more an earlier worker has delivered already.
        """
        chunk = take_chunk(samples, position, 1).samples
        nbytes = sum(map(sample_bytes, chunk))
        size = self.chunk_rows(nbytes or 1)
        size = min(size, skipping) if skipping else size
        guard.expect(size)
        deadline = time.monotonic() + _CHUNK_SECONDS
        together = self._preparer.rows_together
        while chunk and len(chunk) < size and not ends_stream(chunk[-1]):
            is_full = nbytes >= _CHUNK_BYTES and len(chunk) >= self._enough_rows(len(chunk), nbytes)
            if is_full or (time.monotonic() > deadline and not len(chunk) % together):
                break
            if not (more := take_chunk(samples, position + len(chunk), 1).samples):
                break
            chunk += more
            nbytes += sample_bytes(more[0])
        return chunk, nbytes

    def _with_first_noted(self, watched: WatchedShard, shard: int) -> Iterator[Any]:
        for sample in watched.samples:
            self._firsts[shard] = watched.first
            yield sample
        self._firsts[shard] = watched.first
