"""A job's two steps inside Ray's workers. Between them, each segment travels pickled in a cell of a block."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.pickling import dumps
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._jobs.cutting import OUTPUT_BYTES
from ray_torchsource._jobs.identifying import module_of
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.preprocessing import as_samples
from ray_torchsource._jobs.scoring import FAILURES_WORTH_TELLING, SegmentScorer
from ray_torchsource._jobs.segments import SEGMENT, Segment, as_cells, segments_in
from ray_torchsource._jobs.settings import Job
from ray_torchsource._ray.blocks.ray_types import plain_column
from ray_torchsource._ray.predict.predictor import Predictor
from ray_torchsource._reading.basket import Samples, sample_bytes
from ray_torchsource._reading.lazy_images import all_with_images_loaded
from ray_torchsource._scoring.weights import weights_digest

_BATCHES_PER_BLOCK = 8


class PreparingStep:
    """From samples to segments: inside each read task, or on each block of a Ray dataset."""

    def __init__(self, preparer: Preparer) -> None:
        self.preparer = preparer
        self.is_scored = preparer.batching is not None
        self.rows_together = preparer.rows_together

    def __call__(self, task: int, blocks: Iterator[tuple[Samples, dict[str, float]]]) -> Iterator[pa.Table]:
        is_stream = self.preparer.work.source.length is None
        shard = task if is_stream else 0
        watch = Stopwatch()
        held: list[Any] = []  # The beginning of a batch that the next block ends.
        end = 0
        for block, seconds in blocks:
            watch.add(seconds)
            if block.stacked:
                fields = [torch.cat(f) if len(f) > 1 else f[0] for f in zip(*block.stacked, strict=True)]
                if not held and self.rows_together == 1:
                    yield from _as_blocks([self.preparer.from_stacked(block.start, fields)], watch)
                    continue
                block.values = list(zip(*fields, strict=True))
            start = block.start - len(held)
            end = block.start + block.num_rows
            samples = held + (all_with_images_loaded(block.values) if is_stream else block.values)
            ready = len(samples) - end % self.rows_together
            nbytes = block.nbytes * ready // block.num_rows
            held = samples[ready:]
            if ready:
                yield from _as_blocks(
                    self.preparer.from_samples(shard, start, samples[:ready], nbytes, watch), watch
                )
        if held:
            nbytes = sum(map(sample_bytes, held))
            yield from _as_blocks(
                self.preparer.from_samples(shard, end - len(held), held, nbytes, watch), watch
            )

    def of_block(self, block: pa.Table) -> Iterator[pa.Table]:
        """For a Ray dataset. No block knows how many rows came before it, so each counts from 0."""
        watch = Stopwatch()
        if not block.num_rows:
            return iter(())
        if self.is_scored:
            return _as_blocks(self.preparer.from_samples(0, 0, as_samples(block), block.nbytes, watch), watch)
        # In parts, since Ray would cut a large block, and with it a segment from its cells.
        rows = max(1, OUTPUT_BYTES * block.num_rows // max(1, block.nbytes))
        starts = range(0, block.num_rows, rows)
        return (
            made for at in starts for made in _as_blocks([self._exported(at, block.slice(at, rows))], watch)
        )

    def _exported(self, start: int, table: pa.Table) -> Segment:
        columns = {name: plain_column(table[name]) for name in table.column_names}
        values = [list(c) if isinstance(c, np.ndarray) else decode(c) for c in columns.values()]
        samples = [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
        return self.preparer.from_columns(start, columns, samples)


def _as_blocks(segments: Iterable[Segment], watch: Stopwatch) -> Iterator[pa.Table]:
    """Blocks of a few batches, so that several workers can share the scoring of one read task."""
    cells: list[pa.Array] = []
    batches = 0
    for segment in segments:
        segment.take_seconds(watch)
        cells.append(as_cells(dumps(segment), len(segment)))
        batches += len(segment.rows.batches) if segment.rows else 0
        if batches >= _BATCHES_PER_BLOCK:
            yield _block(cells)
            cells, batches = [], 0
    if cells:
        yield _block(cells)


def _block(cells: list[pa.Array]) -> pa.Table:
    return pa.table({SEGMENT: pa.chunked_array(cells)})


class ScoringStep(Predictor):
    """From segments with batches to segments with outputs, in the workers of a `BatchPredictor`."""

    def __init__(self, job: Job, checks_weights: bool) -> None:
        super().__init__()
        module = module_of(job)
        self._weights = weights_digest(module) if checks_weights else None
        self._scorer = SegmentScorer(job, module)

    @classmethod
    def from_checkpoint(cls, checkpoint: None, job: Job, checks_weights: bool) -> "ScoringStep":
        return cls(job, checks_weights)

    def _predict_numpy(self, data: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("It scores segments, in `_score_block`.")

    def _score_block(self, block: pa.Table) -> Iterator[pa.Table]:
        """Ray replays a failed task and expects the same blocks, so they are cut by bytes, never by time."""
        segments = (segment for _, segment in segments_in(block[SEGMENT]))
        cells: list[pa.Array] = []
        nbytes = failures = 0
        for segment in self._scorer.score(segments, by_the_clock=False):
            segment.weights = self._weights
            cells.append(as_cells(dumps(segment), len(segment)))
            nbytes += segment.nbytes
            failures += len(segment.failed)
            if nbytes >= OUTPUT_BYTES or failures >= FAILURES_WORTH_TELLING:
                yield _block(cells)
                cells, nbytes, failures = [], 0, 0
        if cells:
            yield _block(cells)
