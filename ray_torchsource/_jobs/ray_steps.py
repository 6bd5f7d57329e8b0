"""A job's collate and score stages, as Ray's workers run them: from blocks to blocks."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.decode import decode
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._jobs import sizing
from ray_torchsource._jobs.blocks import segments_in, to_blocks
from ray_torchsource._jobs.cutting import OUTPUT_BYTES
from ray_torchsource._jobs.expanding.expander import Expander
from ray_torchsource._jobs.identifying import scorer_of, weights_in
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.preprocessing import as_samples
from ray_torchsource._jobs.scoring import SegmentScorer, share_of_the_most
from ray_torchsource._jobs.segments import Segment
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.work import Purpose
from ray_torchsource._ray import compat
from ray_torchsource._ray.blocks.ray_types import plain_column
from ray_torchsource._ray.predict.calls import GPU_BATCHES_PER_CALL, GPU_CALL_BYTES
from ray_torchsource._ray.read.crashes import ExpansionsCrashLog
from ray_torchsource._reading.basket import Samples, sample_bytes
from ray_torchsource._store.identity import of_model

# For a model on CPUs. A block has a fixed cost, so tiny batches share one.
_BATCHES_PER_BLOCK = 8
_LEAST_SAMPLES_PER_BLOCK = 64


class Collate:
    """From samples to blocks of segments: inside each read task, or on each block of a Ray dataset.

    Args:
        preparer: Makes the segments.
        gpus: How many GPU actors share the blocks, or 0.
    """

    def __init__(self, preparer: Preparer, gpus: int) -> None:
        self.preparer = preparer
        self.is_scored = preparer.batching is not None
        self._gpus = gpus

    @property
    def rows_held(self) -> int:
        return self._unit(row_bytes=1)

    @property
    def gpu_batch(self) -> compat.Enough | None:
        """What fills a batch, if GPUs score the samples as they are."""
        batching = self.preparer.batching
        if batching is None or not self._gpus:
            return None
        nbytes = math.inf if batching.batch_size else GPU_CALL_BYTES / 2
        return compat.Enough(sizing.batch_size(batching, 1), nbytes)

    def task_unit(self, task_rows: int, row_bytes: float) -> int:
        """Tasks end with whole batches for a GPU too, unless some would then have no samples."""
        unit = self._unit(row_bytes)
        if self.preparer.rows_together == 1 and unit <= task_rows:
            return unit
        return self.preparer.rows_together

    def _unit(self, row_bytes: float) -> int:
        """Segments end at multiples of this. A GPU is worth waiting for a whole batch."""
        preparer = self.preparer
        if preparer.batching is None or preparer.expands or preparer.work.purpose is not Purpose.STORE:
            return preparer.rows_together
        if self._gpus or preparer.rows_together > 1:
            return sizing.batch_size(preparer.batching, row_bytes)
        return 1

    def __call__(self, task: int, blocks: Iterator[tuple[Samples, dict[str, float]]]) -> Iterator[pa.Table]:
        watch = Stopwatch()
        if self.preparer.expands:
            shard = task if self.preparer.work.source.length is None else 0
            yield from self._expanded(shard, _fetched(blocks, watch), watch)
            return
        for segments in self._segments(task, blocks, watch):
            yield from self._to_blocks(segments, watch)

    def _segments(
        self, task: int, blocks: Iterator[tuple[Samples, dict[str, float]]], watch: Stopwatch
    ) -> Iterator[Iterable[Segment]]:
        """Groups of segments. Each goes on as soon as it is read."""
        is_stream = self.preparer.work.source.length is None
        shard = task if is_stream else 0
        held: list[Any] = []  # The beginning of a batch that the next block ends.
        end = 0
        for block, seconds in blocks:
            watch.add(seconds)
            if block.stacked:
                fields = [torch.cat(f) if len(f) > 1 else f[0] for f in zip(*block.stacked, strict=True)]
                if not held and self.rows_held == 1:
                    yield [self.preparer.from_stacked(block.start, fields)]
                    continue
                block.values = list(zip(*fields, strict=True))
            start = block.start - len(held)
            end = block.start + block.num_rows
            samples = held + block.values
            row_bytes = max(1.0, block.nbytes / block.num_rows)
            ready = max(0, len(samples) - end % self._unit(row_bytes))
            held = samples[ready:]
            yield from self._groups(shard, start, samples[:ready], row_bytes, watch)
        if held:
            row_bytes = max(1.0, sum(map(sample_bytes, held)) / len(held))
            yield from self._groups(shard, end - len(held), held, row_bytes, watch)

    def _groups(
        self, shard: int, start: int, samples: list[Any], row_bytes: float, watch: Stopwatch
    ) -> Iterator[Iterable[Segment]]:
        """The segments of these samples. For GPUs, each group is one call."""
        at = 0
        while at < len(samples):
            rows = self._rows_of_a_call(start + at, row_bytes) or len(samples)
            some = samples[at : at + rows]
            yield self.preparer.from_samples(shard, start + at, some, int(row_bytes * len(some)), watch)
            at += rows

    def _rows_of_a_call(self, position: int, row_bytes: float) -> int | None:
        """For the call of a GPU actor that begins here. None if the samples must not be cut.

        Calls are short at the start of a pass and at its end, so that all GPUs begin and end together.
        """
        batching = self.preparer.batching
        work = self.preparer.work
        if batching is None or batching.stages or not self._gpus or work.purpose is not Purpose.STORE:
            return None
        size = sizing.batch_size(batching, row_bytes)
        rows = max(GPU_BATCHES_PER_CALL * size, sizing.segment_rows(batching, row_bytes))
        rows = min(rows, int(GPU_CALL_BYTES / row_bytes))
        if self._gpus > 1:
            to_an_end = position if work.total is None else min(position, work.total - position)
            rows = min(rows, to_an_end // (self._gpus * compat.CALLS_PER_GPU_ACTOR))
        return max(1, rows // size) * size - position % size

    def of_block(self, block: pa.Table) -> Iterator[pa.Table]:
        """For a Ray dataset. No block knows how many rows came before it, so each counts from 0."""
        if not block.num_rows:
            return
        watch = Stopwatch()
        if self.preparer.expands:
            yield from _replays_checked(self._expanded(0, [(0, as_samples(block))], watch))
            return
        if self.is_scored:
            row_bytes = max(1.0, block.nbytes / block.num_rows)
            for segments in self._groups(0, 0, as_samples(block), row_bytes, watch):
                yield from _replays_checked(self._to_blocks(segments, watch))
            return
        rows = max(1, OUTPUT_BYTES * block.num_rows // max(1, block.nbytes))  # So that no part is too large.
        for start in range(0, block.num_rows, rows):
            segment = self._exported(start, block.slice(start, rows))
            yield from _replays_checked(self._to_blocks([segment], watch))

    def _expanded(
        self, shard: int, fetched: Iterable[tuple[int, list[Any]]], watch: Stopwatch
    ) -> Iterator[pa.Table]:
        expander = Expander(self.preparer, watch, ExpansionsCrashLog(), by_the_clock=False)
        return self._to_blocks(map(expander.collate, expander.filled(shard, fetched)), watch)

    def _exported(self, start: int, table: pa.Table) -> Segment:
        columns = {name: plain_column(table[name]) for name in table.column_names}
        values = [list(c) if isinstance(c, np.ndarray) else decode(c) for c in columns.values()]
        samples = [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
        return self.preparer.from_columns(start, columns, samples)

    def _to_blocks(self, segments: Iterable[Segment], watch: Stopwatch) -> Iterator[pa.Table]:
        return to_blocks((segment.with_seconds(watch) for segment in segments), self._share)

    def _share(self, segment: Segment) -> float:
        """A block has a few batches, so that several workers can share the scoring of one read task."""
        if segment.expansion is not None and not self.is_scored:
            return 1
        batches = max(1, len(segment.rows.batches) if segment.rows else 0)
        if self._gpus and segment.expansion is not None:
            return 1  # Nothing says how large its chunks are, but that a segment is bounded.
        if self._gpus:
            return 0  # Its group is one call.
        return min(batches / _BATCHES_PER_BLOCK, len(segment) / _LEAST_SAMPLES_PER_BLOCK)


def _fetched(
    blocks: Iterable[tuple[Samples, dict[str, float]]], watch: Stopwatch
) -> Iterator[tuple[int, list[Any]]]:
    """Each block's first position, and its samples."""
    for block, seconds in blocks:
        watch.add(seconds)
        stacked = [sample for fields in block.stacked for sample in zip(*fields, strict=True)]
        yield block.start, stacked or block.values


class Score:
    """From blocks with batches to blocks with outputs. It is each scoring worker's `LoadedModel`.

    Args:
        job: Without its data.
        checks_weights: Each segment says which weights this worker has built.
        of_ray_dataset: The data is a Ray dataset, whose positions start at 0 in each block.
    """

    def __init__(self, job: Job, *, checks_weights: bool, of_ray_dataset: bool) -> None:
        self._of_ray_dataset = of_ray_dataset
        # The scorer tells by its position that a chunk is of a bad sample.
        self._keeps_blocks_apart = of_ray_dataset and job.expand is not None
        scorer = scorer_of(job)
        self._weights = weights_in(of_model(scorer.identity())) if checks_weights else None
        self._scorer = SegmentScorer(job, scorer)

    def __call__(self, blocks: Iterator[pa.Table], watch: Stopwatch) -> Iterator[pa.Table | None]:
        if self._keeps_blocks_apart:
            for block in blocks:
                yield from self._as_one_stream([block])
        else:
            yield from self._as_one_stream(blocks)

    def note_sent(self, table: pa.Table) -> None:
        if self._of_ray_dataset:
            _count_samples(table)

    def _as_one_stream(self, blocks: Iterable[pa.Table]) -> Iterator[pa.Table | None]:
        lengths: deque[int] = deque()  # Of the blocks that are under way.

        def segments() -> Iterator[Segment]:
            for block in blocks:
                lengths.append(block.num_rows)
                yield from segments_in(block)

        scored = map(self._with_weights, self._scorer.score(segments(), by_the_clock=False))
        for first in scored:
            of_a_block = _up_to(lengths.popleft(), chain([first], scored))
            yield from to_blocks(of_a_block, lambda each: share_of_the_most(each.nbytes, len(each.failed)))
            yield None

    def _with_weights(self, segment: Segment) -> Segment:
        segment.weights = self._weights
        return segment


def _up_to(length: int, segments: Iterator[Segment]) -> Iterator[Segment]:
    """The next segments, which have this length together."""
    while length > 0:
        segment = next(segments)
        length -= len(segment)
        yield segment


def _replays_checked(blocks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Has a retried task fail unless its blocks have as many samples as before.

    For other data, the commit stage sees that by the positions. A Ray dataset's start at 0 in each block.
    """
    for block in blocks:
        _count_samples(block)
        yield block


def _count_samples(block: pa.Table) -> None:
    compat.count_output(block.select(["position"]))
