"""One read task: its share of the samples, as blocks."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._core.permutation import contiguous_share, mix, permute
from ray_torchsource._core.seeding import GENERATORS, RandomStream, seed_all
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._datasets.ahead import announcing, reads_ahead
from ray_torchsource._ray import compat
from ray_torchsource._ray.attempts import Attempt
from ray_torchsource._ray.blocks.digests import digest
from ray_torchsource._ray.monitor.host import Client
from ray_torchsource._ray.monitor.reads import Agree
from ray_torchsource._ray.monitor.totals import Reporter
from ray_torchsource._ray.read import sizing
from ray_torchsource._ray.read.building import Build, build, cached
from ray_torchsource._ray.read.crashes import fatal_samples, noted_chunks, noted_stream
from ray_torchsource._ray.read.filling import Filled, Filler, Stack
from ray_torchsource._ray.read.indexed import checked_build, take_probes
from ray_torchsource._ray.read.ledger import Ledger, replay_may_differ
from ray_torchsource._ray.read.plan import Plan
from ray_torchsource._ray.read.streams import check_worker
from ray_torchsource._ray.read.unseen import UnseenRows
from ray_torchsource._reading.basket import Basket, Samples
from ray_torchsource._reading.crashes import CrashLog
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.file_names import file_of
from ray_torchsource._reading.options import ORDER, SAMPLE_DRAWS, STREAM_SHUFFLE, TASK_DRAWS, ReadOptions
from ray_torchsource._reading.reader import SampleReader
from ray_torchsource._reading.reuse import ReuseGuard
from ray_torchsource._reading.samples import Chunk, Failure
from ray_torchsource._reading.seeder import Seeder
from ray_torchsource._reading.stream_reader import safe_to_hold, stream_chunks
from ray_torchsource._reading.streams import Shard
from ray_torchsource._reading.streams.disjoint import seeded_shard
from ray_torchsource._reading.threads import chunks_in_flight, read_in_threads
from ray_torchsource._store.digests import digests_of_samples

_LATER_STAGE = "Lower its batch size, or run its function alone on those rows."
_PERMUTED_AT_ONCE = 16384


class CollateStage(Protocol):
    """A job's collate stage, inside each task. It gets the samples as they are, the bad ones too."""

    @property
    def is_scored(self) -> bool:
        """Whether a model follows, whose outputs may be of any size."""

    @property
    def rows_held(self) -> int:
        """The most samples that it keeps from one block for the next."""

    def task_unit(self, task_rows: int, row_bytes: float) -> int:
        """Each task, of about so many rows, begins at a multiple of this."""

    def __call__(self, task: int, blocks: Iterator[tuple[Samples, dict[str, float]]]) -> Iterator[pa.Table]:
        """From all of a task's blocks, each with the seconds that it took, to the task's output."""


def _content(block: pa.Table | Samples) -> bytes:
    if isinstance(block, Samples):
        good = [None if isinstance(sample, Failure) else sample for sample in block.values]
        return xxh3_128_digest(digests_of_samples(good).tobytes())
    return digest(block)


@dataclass(frozen=True, kw_only=True)
class ReadPass:
    """One pass over a dataset. With a task's number, it fixes all that the task yields."""

    factory: Factory
    plan: Plan
    options: ReadOptions
    pass_id: str
    seed: int
    epoch: int
    tasks: int
    awaited_tasks: int = 0  # A consumer waits for the first blocks of this many.
    columns: Sequence[str] | None = None
    limit: int | None = None
    server: Client | None = None
    reporter: Reporter | None = None
    collate: CollateStage | None = None
    unseen: UnseenRows | None = None  # What is left of the epoch, if a trainer follows the rows.

    def share(self, task: int) -> range:
        length = self.plan.length or 0
        unit = self.collate.task_unit(length // self.tasks, self.plan.bytes_per_row) if self.collate else 1
        if self.unseen:
            length = self.unseen.count
        units = contiguous_share(-(-length // unit), task, self.tasks)
        return range(length)[units.start * unit : units.stop * unit]

    def blocks(self, task: int) -> Iterator[pa.Table]:
        attempt, blocks = Attempt.current(), self._recorded(task)
        with closing(blocks):
            yield from self.collate(task, blocks) if self.collate else (block for block, _ in blocks)
        # Ray holds blocks back, so later stages may get to them only now.
        attempt.enter(f"A stage after the read, on the last blocks of task {task},", _LATER_STAGE)

    def _recorded(self, task: int) -> Generator[tuple[Any, dict[str, float]], None, None]:
        """Each block with its seconds, once it is known to be the one that an earlier attempt gave."""
        ledger = Ledger(self.plan, self.options, self.server, self.pass_id, task, self.factory.id)
        recorded, attempt = replay_may_differ(self.plan, self.options), Attempt.current()
        number = 0
        filled = self._filled(task, ledger)
        if self.unseen:
            filled = self.unseen.numbered(filled, self.share(task), self._indices_at, ledger.skipped)
        for block, extent, seconds in filled:
            if recorded:
                # Ray cuts by bytes and rows alone, and a map-style extent names its samples.
                content = _content(block) if self.plan.length is None else extent
                ledger.record(number, (block.num_rows, 0 if self.plan.live else block.nbytes, content))
            if self.reporter:
                self.reporter.send(block.num_rows, seconds, key=(self.pass_id, task, number))
            with attempt.doing(f"A stage after the read, on block {number} of task {task},", _LATER_STAGE):
                yield block, seconds
            number += 1
        if recorded:
            ledger.record(number, "end")
        if self.reporter:
            self.reporter.flush()

    def _builder(self) -> BlockBuilder | Basket:
        options, plan = self.options, self.plan
        if self.collate is None:
            return BlockBuilder(
                column_names=options.column_names,
                unpack=options.unpack,
                index_column=options.index_column,
                select=self.columns,
                layout=plan.layout,
            )
        return Basket()

    def _guard(self) -> ReuseGuard | None:
        """For a job, which holds a whole block of samples. A read copies each chunk into its columns."""
        if self.collate is None:
            return None
        plan = self.plan
        guard = ReuseGuard(plan.steady_rows, reuses=plan.length is None or plan.reuses_samples)
        block_and_chunk = sizing.block_rows(plan, self.options) + sizing.chunk_rows(plan, self.options)
        guard.expect(block_and_chunk + self.collate.rows_held)
        return guard

    def _filled(self, task: int, ledger: Ledger) -> Iterator[Filled]:
        options, plan, builder = self.options, self.plan, self._builder()
        size = self._limited(sizing.chunk_rows(plan, options))
        planned = sizing.rows_of_blocks(plan, options, is_awaited=task < self.awaited_tasks)
        live = sizing.LiveSizes(builder, self.limit) if plan.live else None

        def is_full(rows: int, builder: BlockBuilder | Basket) -> bool:
            return builder.rows >= rows or builder.nbytes >= sizing.BLOCK_BYTES

        draws, watch = RandomStream(self._key(TASK_DRAWS, task)), Stopwatch()
        with watch.phase("factory"), draws:
            if plan.length is not None:
                filler = self._open_indexed(task, size, builder, ledger)
            else:
                chunks = self._stream(task, ledger, live.next_chunk if live else lambda: size)
                filler = Filler(builder, ledger, map(live.watched, chunks) if live else chunks)
        with closing(filler):
            for number, rows in enumerate(map(self._limited, planned)):
                # A block ends with a whole chunk, and one that outgrew its room would be copied again.
                left = rows + size if plan.length is None else len(self.share(task)) - filler.fetched
                if live:
                    live.begin_block(ledger.cut(number))
                # Left before each yield, so that a fused stage neither sees nor moves the task's draws.
                with draws:
                    is_done = live.is_full if live else partial(is_full, rows)
                    filled = filler.fill(is_done, min(rows + size, left), watch)
                if filled is None:
                    return
                if live:
                    ledger.cut(number, filler.fetched)
                yield filled
                watch = Stopwatch()

    def _limited(self, rows: int) -> int:
        return min(rows, self.limit or rows)

    def _key(self, purpose: int, *more: int) -> int:
        epoch = self._order_epoch if purpose in (ORDER, STREAM_SHUFFLE) else self.epoch
        return mix(self.seed, epoch, purpose, *more)

    @property
    def _order_epoch(self) -> int:
        return self.options.epoch or 0 if compat.is_split_by_position() else self.epoch

    def _shard(self, index: int = 0, count: int = 1) -> Shard:
        # Epoch 0 leaves alone whatever epoch the factory set.
        return Shard(index, count, self._key(STREAM_SHUFFLE), self._order_epoch or self.options.epoch)

    def _stream(self, task: int, ledger: Ledger, size: Callable[[], int]) -> Iterator[Chunk]:
        shard, factory, options = self._shard(task, self.tasks), self.factory, self.options
        check_worker(self.plan, factory, options.sharding)
        attempt = Attempt.current()
        earlier = factory.earlier_attempt(shard, ledger.begin_shard(is_retry=attempt.number > 0))
        dataset = build(factory, shard).dataset
        watched = seeded_shard(
            dataset,
            shard,
            options,
            self.plan.stream_draws,
            by_factory=factory.takes_shard,
            sample_seed=self._key(TASK_DRAWS, task),
            earlier=earlier,
        )
        samples: Iterator[Any] = watched.samples
        if guard := self._guard():
            samples = safe_to_hold(samples, guard)
        if attempt.number:
            samples = noted_stream(attempt, samples)
        return ledger.checked_chunks(stream_chunks(samples, size), watched)

    def _open_indexed(self, task: int, size: int, builder: BlockBuilder | Basket, ledger: Ledger) -> Filler:
        plan, attempt, built = self.plan, Attempt.current(), self._build()
        if self.options.verify and self.tasks > 1 and not self.factory.is_snapshot:
            ledger.settle_entries(built.entries)
        if plan.sliced and (gather := built.gather):
            return Filler(builder, ledger, (Stack(at, gather(at)) for at in self._indices(task, size)))
        ledger.file_of = partial(file_of, built.dataset)
        chunks: Iterable[list[int]] = (at.tolist() for at in self._indices(task, size))
        if reads_ahead(built.dataset):
            chunks = announcing(built.dataset, chunks)
        threads = 1 if plan.in_turn else self.options.io_threads
        turn = sizing.turn_rows(plan, self.options)
        crashes = None
        if attempt.number:
            crashes = CrashLog(fatal_samples(attempt, plan.name, partial(self._unread, built)))
            chunks = noted_chunks(
                attempt, chunks, chunks_in_flight(size, threads, turn) if threads > 1 else 1
            )

        seed_all(self._key(TASK_DRAWS, task), GENERATORS | built.own_generators)
        reader = self._reader(built, crashes)
        if threads > 1:
            return Filler(builder, ledger, read_in_threads(reader.read, chunks, threads, turn))
        seeded = (Chunk(indices, reader.read(indices, partial(self._seeds, indices))) for indices in chunks)
        return Filler(builder, ledger, seeded)

    def _build(self) -> Build:
        """This worker's dataset for the pass, checked against the plan."""
        plan, shard, verify = self.plan, self._shard(), self.options.verify
        rebuild = partial(build, self.factory, shard)
        if plan.in_turn:
            return rebuild()

        def make() -> Build:
            if not (self.factory.takes_epoch and verify and self.server):
                return checked_build(plan, rebuild, verify=verify)
            # The plan's samples are of another epoch, so the first worker's stand in for them.
            ours = take_probes(plan, rebuild()).probes
            probes = self.server.ask(Agree(self.pass_id, (self.factory.id, "probes"), ours))
            return checked_build(replace(plan, probes=probes), rebuild, verify=True)

        return cached(self.factory, self.pass_id, make)

    def _reader(self, built: Build, crashes: CrashLog | None) -> SampleReader:
        options = self.options

        def begin_again() -> Any:
            reader.dataset = self._unread(built)
            return reader.dataset

        seeder = None
        # Threads share the generators, and a dataset that goes by turn must not be asked for a sample twice.
        if options.seed is not None and options.io_threads == 1 and not self.plan.in_turn:
            seeder = Seeder(
                built.dataset, self.plan.draws, own=built.own_generators, before_again=begin_again
            )
        reader = SampleReader(
            built.dataset,
            batched=self.plan.batched,
            seeder=seeder,
            retries=options.retries,
            guard=self._guard(),
            crashes=crashes,
        )
        return reader

    def _seeds(self, indices: list[int]) -> list[int]:
        key = self._key(SAMPLE_DRAWS)
        return [mix(key, index) for index in indices]

    def _unread(self, built: Build) -> Any:
        """The dataset as if nothing had been fetched from it. Most are not changed by a fetch."""
        return built.dataset if self.plan.repeatable else build(self.factory, self._shard()).dataset

    def _indices(self, task: int, size: int) -> Iterator[NDArray[np.int64]]:
        share, step = self.share(task), size * max(1, _PERMUTED_AT_ONCE // size)
        for start in share[::step]:
            positions = np.arange(start, min(start + step, share.stop))
            if self.unseen:
                positions = self.unseen.positions(positions)
            indices = self._indices_at(positions)
            yield from (indices[at : at + size] for at in range(0, len(indices), size))

    def _indices_at(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if not self.options.shuffle:
            return positions
        return permute(positions, self.plan.length or 0, self._key(ORDER))
