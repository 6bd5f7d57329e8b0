"""Inside a DataLoader worker: samples become pieces, and a note says which sample is being fetched."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._columns.layout import is_structured
from ray_torchsource._columns.tensors import is_image_class
from ray_torchsource._core.errors import ProcessDied
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.reuse import ReuseWatch
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._core.timing import Stopwatch, queued_per_cpu_second
from ray_torchsource._core.tree import leaves
from ray_torchsource._datasets.factory import Factory
from ray_torchsource._datasets.indexed import BadSample, Failure, has_getitems
from ray_torchsource._datasets.options import STREAM_SHUFFLE, TASK_DRAWS
from ray_torchsource._datasets.stacked import find_gather
from ray_torchsource._datasets.streams import Shard
from ray_torchsource._datasets.streams.disjoint import seeded_shard
from ray_torchsource._datasets.streams.seeded import Draws, take_chunk
from ray_torchsource._jobs.batching import chunk_rows
from ray_torchsource._jobs.keys import SHARD_STRIDE, Indices
from ray_torchsource._jobs.local.parcel import Parcel, Trays
from ray_torchsource._jobs.pieces import Piece
from ray_torchsource._jobs.preparing import Preparer, stamped
from ray_torchsource._jobs.selected import Selected

NOWHERE = -1
_CHUNK_SECONDS = 8


@dataclass
class Shared:
    """What the workers start from. `in_hand`, `sorts` and `trays` are in shared memory."""

    preparer: Preparer
    in_hand: Any  # For each worker, the index that it is fetching.
    sorts: Any
    trays: Trays
    fatal: set[int] = field(default_factory=set)  # The indices that end a process.
    careful_until: int = 0  # Up to this position, samples are fetched one by one, so that `in_hand` is exact.

    @cached_property
    def slot(self) -> int:
        worker = get_worker_info()
        return 0 if worker is None else worker.id

    def pack(self, pieces: Iterator[Piece], shard: int, end: int, rows: int) -> Parcel:
        return self.trays.pack(self.slot, pieces, shard, end, rows)


class _Taker:
    """Takes samples from the user's code: it notes which, decodes lazy images, and copies reused buffers."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._watch, self._has_images = ReuseWatch(), True
        self.rows = 1  # Of the parcel that is being filled.

    def take(self, index: int, fetch: Callable[[int], Any]) -> Any:
        shared = self._shared
        if index in shared.fatal:
            raise ProcessDied
        shared.in_hand[shared.slot] = index
        try:
            sample = fetch(index)
            return self._own(sample) if self._has_images or not self._watch.allows(self.rows) else sample
        finally:
            shared.in_hand[shared.slot] = NOWHERE

    def _own(self, sample: Any) -> Any:
        if sample is None or type(sample) is object:
            return sample
        images = [leaf for leaf in leaves(sample) if is_image_class(type(leaf))]
        self._has_images = bool(images)
        for image in images:
            try:
                image.load()
            except OSError as error:
                return Failure(error, in_conversion=True)
        return self._watch.kept(sample, self.rows)


class _Noted:
    def __init__(self, dataset: Any, taker: _Taker) -> None:
        self.dataset, self._take = dataset, taker.take

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self._take(index, self.dataset.__getitem__)

    def __getitems__(self, indices: list[int]) -> Any:
        return self.dataset.__getitems__(indices)


class _Source:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._preparer, self._options = shared, shared.preparer, shared.preparer.options
        self._chunk_rows = partial(chunk_rows, shared.preparer.batching, self._options.io_threads)
        self._structured: bool | None = True if shared.preparer.batching else None

    def _parcel(self, shard: int, at: Indices, samples: list[Any], watch: Stopwatch, end: int) -> Parcel:
        preparer, is_stream = self._preparer, self._preparer.work.length is None
        first = next((s for s in samples if s is not None and not isinstance(s, Failure)), None)
        if self._structured is None and first is not None:
            self._structured = is_structured(first)
        is_bad = np.array([self._is_bad(sample) for sample in samples], bool)
        bad = [
            BadSample.of(int(at[row]), samples[row], in_stream=is_stream) for row in np.flatnonzero(is_bad)
        ]
        if bad:
            at, samples = at[~is_bad], [sample for sample in samples if not self._is_bad(sample)]
        preparer.sorts = bool(self._shared.sorts.value)

        def pieces() -> Iterator[Piece]:
            if samples and preparer.batching:
                yield from preparer.from_samples(shard, at, samples, watch)
            elif samples:
                with watch.phase("conversion"):
                    (builder := self._builder()).add(samples, at if is_stream else preparer.work.indices[at])
                    piece = preparer.from_columns(shard, at, builder.finish())
                yield piece
            yield from [preparer.failures(shard, bad)] if bad else ()

        return self._shared.pack(
            _with_seconds(pieces(), watch), shard, end, first is not None and self._chunk_rows(first)
        )

    def _is_bad(self, sample: Any) -> bool:
        return isinstance(sample, Failure) or (sample is None and self._structured is not False)

    def _builder(self) -> BlockBuilder:
        return BlockBuilder(column_names=self._options.column_names, unpack=self._options.unpack)


def _with_seconds(pieces: Iterable[Piece], watch: Stopwatch) -> Iterator[Piece]:
    every, cpu = list(pieces) or [Piece()], watch.cpu_seconds["getitem"]
    stamped(every[0], {**watch.seconds, "getitem_cpu": cpu, "getitem_queued": cpu * queued_per_cpu_second()})
    yield from every


class Indexed(_Source):
    """A DataLoader's dataset, whose index is a range of positions in the work."""

    def __init__(self, dataset: Any, shared: Shared) -> None:
        super().__init__(shared)
        self._dataset, self._taker = dataset, _Taker(shared)

    @cached_property
    def _selected(self) -> Selected:
        return Selected(_Noted(self._dataset, self._taker), self._preparer.work, self._options)

    @cached_property
    def _gather(self) -> Any:
        return None if self._preparer.batching else find_gather(self._dataset)

    def __getitem__(self, positions: range) -> Parcel:
        try:
            return self._read(positions)
        except Exception as error:
            return Parcel.of_error(error)

    def _read(self, positions: range) -> Parcel:
        at, watch, preparer = np.arange(positions.start, positions.stop), Stopwatch(), self._preparer
        if self._gather:
            with watch.phase("conversion"):
                fields = self._gather(indices := preparer.work.indices[at])
                (builder := self._builder()).add_stacked(fields, indices)
                piece = preparer.from_columns(0, at, builder.finish())
            rows = self._chunk_rows([field[0] for field in fields], sliced=True)
            return self._shared.pack(_with_seconds([piece], watch), 0, positions.stop, rows)
        with watch.phase("getitem"):
            samples = self._fetched(list(positions))
            for row, position in enumerate(positions if self._options.retries else ()):
                for _ in range(self._options.retries):
                    if self._is_bad(samples[row]):
                        (samples[row],) = self._selected.__getitems__([position])
        return self._parcel(0, at, samples, watch, positions.stop)

    def _fetched(self, positions: list[int]) -> list[Any]:
        selected, is_careful = self._selected, positions[0] < self._shared.careful_until
        self._taker.rows = len(positions)
        selected.batched = not is_careful and has_getitems(self._dataset)
        if is_careful or self._options.io_threads == 1:
            return selected.__getitems__(positions)
        with ThreadPoolExecutor(self._options.io_threads, thread_name_prefix="rts-io") as threads:
            return [sample for (sample,) in threads.map(selected.__getitems__, ([at] for at in positions))]


class Streamed(_Source, IterableDataset[Parcel]):
    """Each worker reads some of the shards. `reached` has the position that each is to go on from."""

    def __init__(
        self, dataset: Any, factory: Factory, draws: Draws, shared: Shared, reached: Mapping[int, int]
    ) -> None:
        super().__init__(shared)
        self._unread, self._factory, self._draws, self._reached = [dataset], factory, draws, reached

    def __iter__(self) -> Iterator[Parcel]:
        worker, shards = get_worker_info(), sorted(self._reached)
        try:
            for index in shards if worker is None else shards[worker.id :: worker.num_workers]:
                yield from self._read(index, self._reached[index])
        except Exception as error:
            yield Parcel.of_error(error)

    def _read(self, index: int, start: int) -> Iterator[Parcel]:
        options, factory, watch = self._options, self._factory, Stopwatch()
        seed = options.seed or 0, options.epoch or 0
        shard = Shard(index, self._preparer.work.shards or 1, mix(*seed, STREAM_SHUFFLE), options.epoch)
        with watch.phase("factory"):
            is_built = self._unread and not factory.takes_shard
            dataset = self._unread.pop() if is_built else factory.build(shard)
        draws = RandomStream(sample_seed := mix(*seed, TASK_DRAWS, index))
        stream = seeded_shard(
            dataset, shard, options, self._draws, by_factory=factory.takes_shard, sample_seed=sample_seed
        )
        taker = _Taker(self._shared)
        samples, position = self._taken(stream, taker, index), 0
        while True:
            with watch.phase("getitem"), draws:
                chunk = self._chunk(samples, taker, position, min(max(0, start - position), 1024))
            position += len(chunk)
            ends = not chunk or (isinstance(chunk[-1], Failure) and not chunk[-1].in_conversion)
            if position > start or ends:
                at = np.arange(position - len(chunk), position)
                yield self._parcel(index, at, chunk, watch, NOWHERE if ends else position)
                watch = Stopwatch()
            if ends:
                return

    def _chunk(self, samples: Iterator[Any], taker: _Taker, position: int, skipping: int) -> list[Any]:
        """As many samples as suit the first, or fewer from a slow stream, whose rows are then saved soon."""
        chunk = take_chunk(samples, position, 1).samples
        size = skipping or (self._chunk_rows(chunk[0]) if chunk else 0)
        taker.rows, deadline = size, time.monotonic() + _CHUNK_SECONDS
        while chunk and len(chunk) < size and time.monotonic() < deadline:
            if isinstance(chunk[-1], Failure) and not chunk[-1].in_conversion:
                break
            if not (more := take_chunk(samples, position + len(chunk), 1).samples):
                break
            chunk += more
        return chunk

    def _taken(self, stream: Iterator[Any], taker: _Taker, shard: int) -> Iterator[Any]:
        ended, index = object(), shard * SHARD_STRIDE
        while (sample := taker.take(index, lambda _: next(stream, ended))) is not ended:
            yield sample
            index += 1
