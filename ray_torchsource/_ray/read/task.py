"""One read task: its share of the samples, as blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._core.permutation import contiguous_share, mix, permute
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._datasets.factory import Factory
from ray_torchsource._datasets.indexed import Fetcher, SeededFetcher, ThreadedFetcher, stream_chunks
from ray_torchsource._datasets.options import ReadOptions
from ray_torchsource._datasets.streams import Shard, read_shard
from ray_torchsource._ray.blocks.digests import digest
from ray_torchsource._ray.monitor.host import Client
from ray_torchsource._ray.monitor.totals import Reporter
from ray_torchsource._ray.read import sizing
from ray_torchsource._ray.read.cache import get_build
from ray_torchsource._ray.read.filling import Filled, Filler, Stack
from ray_torchsource._ray.read.ledger import Ledger, replay_may_differ
from ray_torchsource._ray.read.planning import Plan, whole_stream

_ORDER, _TASK_DRAWS, _SAMPLE_DRAWS, _STREAM_SHUFFLE = range(4)
_PERMUTED_AT_ONCE = 16384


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
    columns: Sequence[str] | None = None
    limit: int | None = None
    server: Client | None = None
    reporter: Reporter | None = None

    def share(self, task: int) -> range:
        return contiguous_share(self.plan.length or 0, task, self.tasks)

    def blocks(self, task: int) -> Iterator[pa.Table]:
        ledger = Ledger(self.plan, self.options, self.server, self.pass_id, task)
        recorded = replay_may_differ(self.plan, self.options)
        number = 0
        for block, extent, seconds in self._filled(task, ledger):
            if recorded:
                # Ray cuts by bytes and rows alone, and a map-style extent names its samples.
                content = digest(block) if self.plan.length is None else extent
                ledger.record(number, (block.num_rows, block.nbytes, content))
            if self.reporter:
                self.reporter.send(block.num_rows, seconds, key=(self.pass_id, task, number))
            yield block
            number += 1
        if recorded:
            ledger.record(number, "end")
        if self.reporter:
            self.reporter.flush()

    def _filled(self, task: int, ledger: Ledger) -> Iterator[Filled]:
        rows = self._limited(sizing.block_rows(self.plan, self.options))
        # A block ends with a whole chunk, and one that outgrew its room would be copied again.
        room = rows + self._limited(sizing.chunk_rows(self.plan, self.options))
        draws = RandomStream(self._key(_TASK_DRAWS, task))
        watch = Stopwatch()
        with watch.phase("factory"), draws:  # A stream may draw as soon as its iterator is made.
            filler = self._open(task, ledger)
        with closing(filler):
            while True:
                left = room if self.plan.length is None else len(self.share(task)) - filler.fetched
                # Left before each yield, so that a fused stage neither sees nor moves the task's draws.
                with draws:
                    filled = filler.fill(rows, sizing.BLOCK_BYTES, min(room, left), watch)
                if filled is None:
                    return
                yield filled
                watch = Stopwatch()

    def _limited(self, rows: int) -> int:
        return min(rows, self.limit or rows)

    def _key(self, purpose: int, *more: int) -> int:
        return mix(self.seed, self.epoch, purpose, *more)

    def _open(self, task: int, ledger: Ledger) -> Filler:
        options, plan = self.options, self.plan
        builder = BlockBuilder(
            column_names=options.column_names,
            unpack=options.unpack,
            index_column=options.index_column,
            select=self.columns,
            layout=plan.layout,
        )
        size = self._limited(sizing.chunk_rows(plan, options))
        if plan.length is None:
            return Filler(builder, ledger, stream_chunks(self._stream(task), size))
        build = get_build(self.factory, plan, self.pass_id, verify=options.verify)
        if plan.sliced and (gather := build.gather):
            return Filler(builder, ledger, (Stack(at, gather(at)) for at in self._indices(task, size)))
        fetcher = self._fetcher(build.dataset)
        chunks = fetcher.chunks(at.tolist() for at in self._indices(task, size))
        return Filler(builder, ledger, chunks, fetch_again=fetcher.one)

    def _stream(self, task: int) -> Iterator[Any]:
        # Epoch 0 leaves alone whatever epoch the factory set.
        shard = Shard(task, self.tasks, self._key(_STREAM_SHUFFLE), self.epoch or self.options.epoch)
        dataset = self.factory.build(shard)
        if self.factory.takes_shard:
            return whole_stream(dataset, replace(shard, index=0, count=1))
        return read_shard(dataset, shard, self.options.sharding)

    def _fetcher(self, dataset: Any) -> Fetcher:
        plan = self.plan
        if self.options.io_threads > 1:
            threads, turn = self.options.io_threads, sizing.turn_rows(plan, self.options)
            return ThreadedFetcher(dataset, batched=plan.batched, threads=threads, turn=turn)
        if self.options.seed is None:
            return Fetcher(dataset, batched=plan.batched)
        unread: Callable[[], Any] = (lambda: dataset) if plan.repeatable else self.factory.build
        key = self._key(_SAMPLE_DRAWS)
        return SeededFetcher(dataset, batched=plan.batched, key=key, draws=plan.draws, unread=unread)

    def _indices(self, task: int, size: int) -> Iterator[NDArray[np.int64]]:
        share, step = self.share(task), size * max(1, _PERMUTED_AT_ONCE // size)
        for start in share[::step]:
            indices = np.arange(start, min(start + step, share.stop))
            if self.options.shuffle:
                indices = permute(indices, self.plan.length or 0, self._key(_ORDER))
            yield from (indices[at : at + size] for at in range(0, len(indices), size))
