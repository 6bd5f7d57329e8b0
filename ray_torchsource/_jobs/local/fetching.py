"""Inside a DataLoader worker: samples become pieces, and a note says which sample is being fetched."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from ray_torchsource._core.errors import ProcessDied
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import RandomStream, in_turn
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.tree import copied
from ray_torchsource._jobs.local.messages import FirstLook, WorkerMessage
from ray_torchsource._jobs.local.shared_memory import SharedMemory
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.segments import Segment
from ray_torchsource._jobs.selected import Selected
from ray_torchsource._jobs.settings import FieldOrFunction
from ray_torchsource._jobs.sizing import chunk_rows, longer_chunk, rounded_up
from ray_torchsource._jobs.work import SHARD_STRIDE
from ray_torchsource._reading.basket import sample_bytes
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.indexed import BadSample, Failure
from ray_torchsource._reading.lazy_images import all_with_images_loaded, with_images_loaded
from ray_torchsource._reading.options import STREAM_SHUFFLE, TASK_DRAWS
from ray_torchsource._reading.reuse import ReuseWatch
from ray_torchsource._reading.sameness.beginnings import (
    BEGUN,
    WatchedShard,
    lost_samples,
    sample_digest,
)
from ray_torchsource._reading.streams import Shard
from ray_torchsource._reading.streams.disjoint import seeded_shard
from ray_torchsource._reading.streams.seeded import Draws, take_chunk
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
    """What the workers start from. They share `in_hand` and `memory` with the job's process."""

    preparer: Preparer
    key: FieldOrFunction
    in_hand: Any  # For each worker, the index that it is fetching.
    memory: SharedMemory
    fatal: set[int]  # The indices that end a process.
    fetch_singly_until: int = 0  # Up to this position, so that `in_hand` is exact.
    slot: int | None = None  # This worker's number. None in the job's own process.


class _NoRoom(Exception):
    """The sample was not fetched, since the chunk is full."""


def _was_refused(sample: Any) -> bool:
    return isinstance(sample, Failure) and isinstance(sample.error, _NoRoom)


class _Taker:
    """Takes samples from the user's code: it notes which, decodes lazy images, and copies reused buffers."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._watch = ReuseWatch()
        self._has_images = True
        self._needs_a_look = True
        self._rows = 1
        self._room: int | None = None
        self.has_refused = False

    @contextlib.contextmanager
    def within(self, room: int | None) -> Iterator[None]:
        """Once so many bytes are taken, it refuses to fetch more."""
        self._room = room
        self.has_refused = False
        try:
            yield
        finally:
            self._room = None

    def expect(self, rows: int) -> None:
        """So many samples are about to be held at once."""
        self._rows = rows
        self._needs_a_look = self._has_images or not self._watch.allows(rows)

    def take(self, index: int, fetch: Callable[[int], Any]) -> Any:
        shared = self._shared
        if index in shared.fatal:
            raise ProcessDied
        if self._room is not None and self._room <= 0:
            self.has_refused = True
            raise _NoRoom
        slot = shared.slot or 0
        shared.in_hand[slot] = index
        try:
            sample = fetch(index)
            if self._room is not None:
                self._room -= sample_bytes(sample)
            return self._own(sample) if self._needs_a_look else sample
        finally:
            shared.in_hand[slot] = NOWHERE

    def _own(self, sample: Any) -> Any:
        if sample is None or type(sample) is object:
            return sample
        sample, self._has_images = with_images_loaded(sample)
        if not isinstance(sample, Failure):
            sample = self._watch.kept(sample, self._rows)
        self.expect(self._rows)
        return sample


class _Noted:
    def __init__(self, dataset: Any, taker: _Taker) -> None:
        self.dataset = dataset
        self._take = taker.take

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self._take(index, self.dataset.__getitem__)

    def __getitems__(self, indices: list[int]) -> Any:
        samples = self.dataset.__getitems__(indices)
        # Anything else is a collated batch, which is fetched again sample by sample.
        return all_with_images_loaded(samples) if isinstance(samples, list | tuple) else samples


class _Source:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._preparer = shared.preparer
        self._options = shared.preparer.options

    def chunk_rows(self, row_bytes: float) -> int:
        rows = chunk_rows(self._preparer.batching, self._options.io_threads, row_bytes)
        return rounded_up(rows, self._preparer.rows_together)

    def _enough_rows(self, rows: int, nbytes: int) -> int:
        """Where a chunk may end that has so many samples so far."""
        return max(self.chunk_rows(nbytes / rows), rounded_up(rows, self._preparer.rows_together))

    def _message(self, pieces: Iterable[Segment], watch: Stopwatch, **fields: Any) -> WorkerMessage:
        return self._shared.memory.write(self._shared.slot, _with_seconds(pieces, watch), **fields)


def _with_seconds(pieces: Iterable[Segment], watch: Stopwatch) -> Iterator[Segment]:
    every = list(pieces)
    if every:
        every[0].with_seconds(watch)
    yield from every


class Indexed(_Source):
    """A DataLoader's dataset, whose index is a range of positions in the work."""

    def __init__(self, dataset: Any, shared: Shared) -> None:
        super().__init__(shared)
        self._dataset = dataset
        self._taker = _Taker(shared)
        self._early: list[Any] = []  # The first samples, if this process has fetched them already.
        self._draws = RandomStream(mix(self._options.seed or 0, TASK_DRAWS))

    @cached_property
    def _selected(self) -> Selected:
        noted = _Noted(self._dataset, self._taker)
        return Selected(self._dataset, self._preparer.work, self._options, self._shared.key, noted)

    @cached_property
    def _gather(self) -> Any:
        return self._preparer.gather_for(self._dataset)

    def __getitem__(self, positions: range) -> WorkerMessage:
        try:
            if positions == FIRST_LOOK:
                return WorkerMessage([], look=self.look_first())
            with self._own_draws():
                return self._gathered(positions) if self._gather else self._read(positions)
        except Exception as error:
            if self._shared.slot is None:
                raise
            return WorkerMessage.of_error(error)

    @contextlib.contextmanager
    def _own_draws(self) -> Iterator[None]:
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
        with self._own_draws():
            for position in range(min(_SAMPLES_TRIED_FIRST, len(self._preparer.work.indices))):
                (sample,) = self._fetched([position])
                if not self._preparer.is_bad(sample):
                    samples = [copied(sample), *(self._fetched([position]) if is_worker else ())]
                    self._early += [] if is_worker else samples
                    good = [sample for sample in samples if not isinstance(sample, Failure)]
                    return FirstLook(sample_bytes(sample), tuple(digests_of_samples(good).tolist()))
                self._early += [] if is_worker else [sample]
                failures.append(BadSample.of(position, sample))
        return FirstLook(None, reason=failures[0].reason, has_crashed=bool(self._shared.fatal))

    def forget_first_look(self) -> None:
        """Before workers are forked, each of which would take those samples for its own first."""
        self._early = []

    def _gathered(self, positions: range) -> WorkerMessage:
        watch = Stopwatch()
        with watch.phase("conversion"):
            fields = self._gather(self._preparer.work.indices[positions.start : positions.stop])
            piece = self._preparer.from_stacked(positions.start, fields)
        row_bytes = max(1, sum(field.nbytes for field in fields) / len(positions))
        rows = chunk_rows(None, 1, row_bytes, sliced=True)
        return self._message([piece], watch, asked=positions, end=positions.stop, rows=rows)

    def _read(self, positions: range) -> WorkerMessage:
        watch = Stopwatch()
        self._taker.expect(len(positions))
        with watch.phase("getitem"):
            samples, nbytes = self._fetched_within_room(positions)
            # Where they did not fit, the chunk ends once it is as long as suits these samples.
            least = self._enough_rows(len(samples), nbytes)
            if rest := positions[len(samples) : least]:
                more = self._fetched(list(rest))
                nbytes += sum(map(sample_bytes, more))
                samples += more
        row_bytes = nbytes / len(samples)
        rows = longer_chunk(self.chunk_rows(row_bytes), row_bytes, watch.seconds["getitem"] / len(samples))
        pieces = self._preparer.from_samples(0, positions.start, samples, nbytes, watch)
        return self._message(pieces, watch, asked=positions, end=positions.start + len(samples), rows=rows)

    def _fetched_within_room(self, positions: range) -> tuple[list[Any], int]:
        """The first samples, up to `_CHUNK_BYTES`, and their bytes."""
        samples = self._early[: len(positions)]
        del self._early[: len(positions)]
        nbytes = sum(map(sample_bytes, samples))
        # What is fetched one by one stops at any sample, and the others only between two steps.
        is_singly = self._options.io_threads == 1 and not self._selected.batched
        step = len(positions) if is_singly else max(_FETCHED_AT_ONCE, 2 * self._options.io_threads)
        while len(samples) < len(positions) and nbytes < _CHUNK_BYTES:
            wanted = list(positions[len(samples) :][:step])
            with self._taker.within(_CHUNK_BYTES - nbytes if is_singly else None):
                more = self._fetched_once(wanted)
            if self._taker.has_refused:
                more = list(takewhile(lambda sample: not _was_refused(sample), more))
            self._retry(wanted, more)
            nbytes += sum(map(sample_bytes, more))
            samples += more
        return samples, nbytes

    def _fetched(self, positions: list[int]) -> list[Any]:
        samples = self._fetched_once(positions)
        self._retry(positions, samples)
        return samples

    def _fetched_once(self, positions: list[int]) -> list[Any]:
        selected = self._selected
        if positions[0] < self._shared.fetch_singly_until:
            return [selected[position] for position in positions]
        if self._options.io_threads == 1:
            return selected.__getitems__(positions)
        with ThreadPoolExecutor(self._options.io_threads, thread_name_prefix="rts-io") as threads:
            return list(threads.map(selected.__getitem__, positions))

    def _retry(self, positions: list[int], samples: list[Any]) -> None:
        for _ in range(self._options.retries):
            for row, sample in enumerate(samples):
                if self._preparer.is_bad(sample):
                    samples[row] = self._selected[positions[row]]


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
        taker = _Taker(self._shared)
        samples = self._taken(watched, taker, index)
        position = 0
        while True:
            with watch.phase("getitem"), in_turn(), draws:
                chunk, nbytes = self._chunk(samples, taker, position, max(0, start.position - position))
            ends = not chunk or _ends_the_stream(chunk[-1])
            reached = Reached(position + len(chunk), 0 if ends else sample_digest(chunk[-1]))
            # Samples that were delivered before are passed over, which is right only if they come again.
            is_passed_over = position < start.position and not (chunk and ends)
            is_other = reached != start and (ends or reached.position == start.position)
            if watched.has_lost_samples or (is_passed_over and is_other):
                raise lost_samples(self._preparer.work.source.name, index)
            if not is_passed_over:
                pieces = self._preparer.from_samples(index, position, chunk, nbytes, watch) if chunk else ()
                end = NOWHERE if ends else reached.position
                beginning = watched.take_beginning()
                yield self._message(
                    pieces, watch, shard=index, end=end, last=reached.last, beginning=beginning
                )
                watch = Stopwatch()
            position = reached.position
            if ends:
                return

    def _chunk(
        self, samples: Iterator[Any], taker: _Taker, position: int, skipping: int
    ) -> tuple[list[Any], int]:
        """As many samples as suit the first, and their bytes. A slow stream gives fewer, to be saved soon.

        `skipping` is how many more an earlier worker has delivered already.
        """
        chunk = take_chunk(samples, position, 1).samples
        nbytes = sum(map(sample_bytes, chunk))
        size = self.chunk_rows(nbytes or 1)
        size = min(size, skipping) if skipping else size
        taker.expect(size)
        deadline = time.monotonic() + _CHUNK_SECONDS
        together = self._preparer.rows_together
        while chunk and len(chunk) < size and not _ends_the_stream(chunk[-1]):
            is_full = nbytes >= _CHUNK_BYTES and len(chunk) >= self._enough_rows(len(chunk), nbytes)
            if is_full or (time.monotonic() > deadline and not len(chunk) % together):
                break
            if not (more := take_chunk(samples, position + len(chunk), 1).samples):
                break
            chunk += more
            nbytes += sample_bytes(more[0])
        return chunk, nbytes

    def _taken(self, watched: WatchedShard, taker: _Taker, shard: int) -> Iterator[Any]:
        ended = object()
        index = shard * SHARD_STRIDE
        while (sample := taker.take(index, lambda _: next(watched.samples, ended))) is not ended:
            self._firsts[shard] = watched.first
            yield sample
            index += 1
        self._firsts[shard] = watched.first


def _ends_the_stream(sample: Any) -> bool:
    return isinstance(sample, Failure) and not sample.in_conversion
