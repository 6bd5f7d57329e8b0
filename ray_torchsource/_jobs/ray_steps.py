"""A job's collate and score stages, as Ray's workers run them: from blocks to blocks."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.decode import decode
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._jobs.blocks import segments_in, to_blocks
from ray_torchsource._jobs.cutting import OUTPUT_BYTES
from ray_torchsource._jobs.expanding.expander import Expander
from ray_torchsource._jobs.identifying import scorer_of, weights_in
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.preprocessing import as_samples
from ray_torchsource._jobs.scoring import SegmentScorer, share_of_the_most
from ray_torchsource._jobs.segments import Segment
from ray_torchsource._jobs.settings import Job
from ray_torchsource._ray import compat
from ray_torchsource._ray.blocks.ray_types import plain_column
from ray_torchsource._ray.predict.mapping import GPU_BATCHES_PER_CALL
from ray_torchsource._ray.read.crashes import ExpansionsCrashLog
from ray_torchsource._reading.basket import Samples, sample_bytes
from ray_torchsource._store.identity import of_model

# For a model on CPUs. A block has a fixed cost, so tiny batches share one.
_BATCHES_PER_BLOCK = 8
_LEAST_SAMPLES_PER_BLOCK = 64


class Collate:
    """From samples to blocks of segments: inside each read task, or on each block of a Ray dataset."""

    def __init__(self, preparer: Preparer) -> None:
        self.preparer = preparer
        self.is_scored = preparer.batching is not None
        self.rows_together = preparer.rows_together
        self._on_gpu = preparer.batching is not None and preparer.batching.on_gpu

    def __call__(self, task: int, blocks: Iterator[tuple[Samples, dict[str, float]]]) -> Iterator[pa.Table]:
        watch = Stopwatch()
        if self.preparer.expands:
            shard = task if self.preparer.work.source.length is None else 0
            yield from self._expanded(shard, _fetched(blocks, watch), watch)
            return
        groups = self._segments(task, blocks, watch)
        # A GPU is worth waiting for whole blocks. Other segments go on as soon as they are read.
        for segments in [chain.from_iterable(groups)] if self._on_gpu else groups:
            yield from self._to_blocks(segments, watch)

    def _segments(
        self, task: int, blocks: Iterator[tuple[Samples, dict[str, float]]], watch: Stopwatch
    ) -> Iterator[Iterable[Segment]]:
        """The segments of each block that was read."""
        is_stream = self.preparer.work.source.length is None
        shard = task if is_stream else 0
        held: list[Any] = []  # The beginning of a batch that the next block ends.
        end = 0
        for block, seconds in blocks:
            watch.add(seconds)
            if block.stacked:
                fields = [torch.cat(f) if len(f) > 1 else f[0] for f in zip(*block.stacked, strict=True)]
                if not held and self.rows_together == 1:
                    yield [self.preparer.from_stacked(block.start, fields)]
                    continue
                block.values = list(zip(*fields, strict=True))
            start = block.start - len(held)
            end = block.start + block.num_rows
            samples = held + block.values
            ready = len(samples) - end % self.rows_together
            nbytes = block.nbytes * ready // block.num_rows
            held = samples[ready:]
            if ready:
                yield self.preparer.from_samples(shard, start, samples[:ready], nbytes, watch)
        if held:
            nbytes = sum(map(sample_bytes, held))
            yield self.preparer.from_samples(shard, end - len(held), held, nbytes, watch)

    def of_block(self, block: pa.Table) -> Iterator[pa.Table]:
        """For a Ray dataset. No block knows how many rows came before it, so each counts from 0."""
        if not block.num_rows:
            return
        watch = Stopwatch()
        if self.preparer.expands:
            yield from _replays_checked(self._expanded(0, [(0, as_samples(block))], watch))
            return
        if self.is_scored:
            segments = self.preparer.from_samples(0, 0, as_samples(block), block.nbytes, watch)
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
        if self._on_gpu:
            return batches / GPU_BATCHES_PER_CALL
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
    """From blocks with batches to blocks with outputs. Each scoring worker makes one.

    Args:
        job: Without its data.
        checks_weights: Each segment says which weights this worker has built.
        checks_replays: The data is a Ray dataset. See `_replays_checked`.
    """

    def __init__(self, job: Job, *, checks_weights: bool, checks_replays: bool) -> None:
        self._checks_replays = checks_replays
        scorer = scorer_of(job)
        self._weights = weights_in(of_model(scorer.identity())) if checks_weights else None
        self._scorer = SegmentScorer(job, scorer)

    def __call__(self, block: pa.Table, _watch: Stopwatch) -> Iterator[pa.Table]:
        scored = self._scorer.score(segments_in(block), by_the_clock=False)
        segments = map(self._with_weights, scored)
        blocks = to_blocks(segments, lambda segment: share_of_the_most(segment.nbytes, len(segment.failed)))
        return _replays_checked(blocks) if self._checks_replays else blocks

    def _with_weights(self, segment: Segment) -> Segment:
        segment.weights = self._weights
        return segment


def _replays_checked(blocks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Has a retried task fail unless its blocks have as many samples as before.

    For other data, the commit stage sees that by the positions. A Ray dataset's start at 0 in each block.
    """
    for block in blocks:
        compat.count_output(block.select(["position"]))
        yield block
