"""Settling the calibration of a job in int8, which all its runs and workers then share."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from ray_torchsource._core.tree import copied
from ray_torchsource._jobs.engine import Engine
from ray_torchsource._jobs.segments import Segment
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.work import Source, Work
from ray_torchsource._scoring.backend.int8.arithmetic import Layers
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.quantizing import calibrated_layers, layers_without_rows
from ray_torchsource._store.folder import Folder

_ROWS = 32
_MOST_SEGMENTS = 256  # Where samples are expanded, each may give a million chunks.

Collate = Callable[[Work], Generator[Segment, None, None]]  # Makes a pass that scores nothing.


def calibrate(
    job: Job, source: Source, folder: Folder, engine: Engine, collate: Collate, weights: str | None
) -> None:
    """Fills `job.calling.calibration` with the folder's, which it first makes if there is none.

    Args:
        job, source, folder, engine: The run's.
        collate: Fetches the rows.
        weights: The model's digest. Under `version=`, a folder may go on with other weights.
    """
    if job.calling.precision is None or source.length == 0:
        return
    stored = folder.record.calibration
    if stored is None:
        stored = folder.agree("calibration", {"weights": weights, "layers": _layers(source, engine, collate)})
    elif job.version is not None and stored["weights"] != weights:
        stored = {"weights": weights, "layers": _layers(source, engine, collate)}
        folder.record.calibration = stored
    job.calling.calibration.update(stored)


def _layers(source: Source, engine: Engine, collate: Collate) -> Layers:
    if source.length is None:
        return engine.describe_model(layers_without_rows)
    batches = _batches_of_one(source, source.length, collate)
    return engine.describe_model(partial(calibrated_layers, batches))


def _batches_of_one(source: Source, length: int, collate: Collate) -> list[Batch]:
    """From all through the data, whatever this run's limit or share. Alone, a row has no padding."""
    generator = np.random.default_rng(0)
    # One from each stretch. Even steps could land on one kind of row, where kinds take turns.
    edges = np.linspace(0, length, min(_ROWS, length) + 1).astype(np.int64)
    indices = generator.permutation(generator.integers(edges[:-1], edges[1:]))
    work = Work(source=source, indices=indices, needs_stamps=False, batch_size=1)
    chosen: dict[int, Batch] = {}
    seen = 0
    cause = ""
    with closing(collate(work)) as segments:
        for segment in islice(segments, _MOST_SEGMENTS):
            for failure in segment.failed:
                cause = f" ({failure.reason})"
            for batch in _batches_in(segment):  # Reservoir sampling, since there may be many chunks.
                slot = seen if seen < _ROWS else int(generator.integers(seen + 1))
                seen += 1
                if slot < _ROWS:
                    chosen[slot] = replace(batch, value=copied(batch.value))
    if not chosen:
        raise ValueError(
            f"No row to calibrate int8 on came of {len(indices)} samples of {source.name}{cause}."
        )
    return list(chosen.values())


def _batches_in(segment: Segment) -> Iterator[Batch]:
    if segment.rows is not None:
        for (row,), batch in segment.rows.batches:
            if isinstance(batch, Batch):
                yield replace(batch, samples=segment.rows.samples[row : row + 1])
