"""The Ray engine's side of a job: a read, a `BatchPredictor`, and tasks that write."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.basket import Samples
from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.layout import Carry
from ray_torchsource._columns.pickling import dumps
from ray_torchsource._core.timing import Stopwatch, queued_per_cpu_second
from ray_torchsource._datasets.factory import Factory
from ray_torchsource._datasets.indexed import BadSample
from ray_torchsource._datasets.kinds import is_factory
from ray_torchsource._datasets.options import POSITION
from ray_torchsource._datasets.streams import Split
from ray_torchsource._jobs.folder.folder import Folder
from ray_torchsource._jobs.keys import Indices
from ray_torchsource._jobs.pieces import PIECE, Piece, as_cells, pieces_in
from ray_torchsource._jobs.preparing import Preparer, preparer_for, stamped
from ray_torchsource._jobs.preprocessing import as_samples
from ray_torchsource._jobs.scoring import PieceScorer
from ray_torchsource._jobs.selected import selecting
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import Receipt, Staging
from ray_torchsource._jobs.work import BY_POSITION, Survey, Work, survey_of
from ray_torchsource._jobs.writing import Payload, in_a_thread
from ray_torchsource._ray import whole
from ray_torchsource._ray.blocks.ray_types import plain_column
from ray_torchsource._ray.checkpoint.torch_checkpoint import TorchCheckpoint
from ray_torchsource._ray.predict.batch_predictor import BatchPredictor
from ray_torchsource._ray.predict.predictor import Predictor
from ray_torchsource._ray.read.shipping import ShippedDataset
from ray_torchsource._ray.session import cluster_cpus

_BATCHES_PER_BLOCK = 8
_CPUS_PER_WRITER = 8
_DRIVERS_BYTES = 2**20  # A part this small is not worth a writer's process, which takes a second to start.


class RayEngine:
    on_ray = True

    def __init__(self, job: Job, folder: Folder) -> None:
        self._folder, self.writers = folder, 2 + cluster_cpus() // _CPUS_PER_WRITER
        self._pool = dict(job.pool)
        if job.batching is not None:
            device = torch.device("cuda" if job.calling.device == "auto" else job.calling.device or "cpu")
            wants_gpu = device.type == "cuda" and (job.calling.device != "auto" or whole.has_gpus())
            on_gpu = bool(self._pool.setdefault("num_gpus_per_worker", int(wants_gpu)))
            # A copy, since the user's model may be on a device that the workers lack.
            model = (
                TorchCheckpoint.from_model(job.model).get_model
                if isinstance(job.model, torch.nn.Module)
                else job.model
            )
            calling, batching = (
                replace(job.calling, device="auto" if on_gpu else "cpu"),
                replace(job.batching, on_gpu=on_gpu),
            )
            job = replace(job, model=model, calling=calling, batching=batching)
        self._job = job

    def survey(self) -> Work:
        job = self._job
        if whole.is_dataset(job.data):
            kind = f"the column {job.key!r}" if job.key else BY_POSITION
            return Work(
                name="Ray dataset", key_kind=kind, split=Split("Ray dataset", None), is_replayed=not job.key
            )
        if is_factory(job.data):  # Its files may be where the workers are, and not here.
            self._factory = Factory(job.data)
            return whole.call(partial(_work_of, survey_of(job, self._factory, self._folder)))
        self._factory = Factory(ShippedDataset(job.data))
        return _work_of(survey_of(job, Factory(lambda: job.data), self._folder))

    def submit(self, function: Any, *arguments: Any) -> Future[Any]:
        # A local path means this machine's disk, which other nodes need not share.
        return whole.submit(
            function, *arguments, here=self._folder.place is None or self._folder.place.is_local
        )

    def stage(self, staging: Staging, values: list[Any], nbytes: int) -> Future[Receipt]:
        if nbytes <= _DRIVERS_BYTES:
            return in_a_thread(staging, whole.fetched(values))
        return self.submit(staging, *values)

    def payloads(self, work: Work) -> Generator[Payload, None, None]:
        job = self._job
        if work.length is not None and not len(work.indices):
            return
        step = _Preparing(preparer_for(job, work, self._folder.finished.keys))
        if whole.is_dataset(job.data):
            data = whole.mapped(job.data, step.of_rows, at_once=job.batching is not None)
        else:
            data = self._read(work, step)
        if job.batching is not None:
            predictor = BatchPredictor(None, _Scoring, job=replace(job, data=None, key=None))
            data = predictor.predict(data, batch_size=job.batching.batch_size, **self._pool)
        for reference, rows, nbytes in whole.blocks(data):
            yield Payload(reference, rows, nbytes)

    def _read(self, work: Work, step: "_Preparing") -> Any:
        job, options = self._job, replace(self._job.options, index_column=POSITION, shuffle=False)
        if job.batching is not None:
            options = replace(options, unpack=Carry.AS_PICKLES, column_names=None)  # type: ignore[arg-type]
        if work.length is None:
            source = job.data
            options = replace(options, seed=options.seed or 0, num_shards=work.shards)
        else:
            source, options = (
                selecting(self._factory, work, job.options, job.key),
                replace(options, seed=None),
            )
        return whole.read(source, options, step, tasks=job.read_tasks, at_once=job.num_workers)


def _work_of(survey: Survey) -> Work:
    return survey()[0]


@dataclass
class _Preparing:
    preparer: Preparer

    @property
    def takes_samples(self) -> bool:
        """A `collate_fn` may write to its samples, and with them to the dataset, which a worker keeps."""
        return self.preparer.batching is not None and self.preparer.batching.collate_fn is None

    def __call__(
        self, task: int, block: pa.Table | Samples | None, bad: list[BadSample], seconds: dict[str, float]
    ) -> Iterator[pa.Table]:
        preparer, watch = self.preparer, Stopwatch()
        shard = task if preparer.work.length is None else 0
        watch.seconds.update(seconds, getitem_queued=seconds.get("getitem_cpu", 0) * queued_per_cpu_second())

        def pieces() -> Iterator[Piece]:
            if isinstance(block, pa.Table) and preparer.batching is None:
                columns = {name: plain_column(block[name]) for name in block.column_names if name != POSITION}
                yield preparer.from_columns(shard, block[POSITION].to_numpy(), columns)
            elif block is not None:
                at, samples = _unpacked(block)
                bad.extend(BadSample.of(int(at[row]), None) for row, s in enumerate(samples) if s is None)
                rows = [row for row, sample in enumerate(samples) if sample is not None]
                yield from preparer.from_samples(shard, at[rows], [samples[row] for row in rows], watch)
            yield from [preparer.failures(shard, bad)] if bad else ()

        return _as_blocks(pieces(), watch)

    def of_rows(self, block: pa.Table) -> Iterator[pa.Table]:
        """For a Ray dataset. No block knows its place, so none passes for the first."""
        at, watch = np.arange(block.num_rows), Stopwatch()
        if not len(at):
            return iter(())
        if self.preparer.batching is None:
            columns = {name: plain_column(block[name]) for name in block.column_names}
            return _as_blocks(iter([self.preparer.from_columns(1, at, columns)]), watch)
        return _as_blocks(self.preparer.from_samples(1, at, as_samples(block), watch), watch)


def _unpacked(block: pa.Table | Samples) -> tuple[Indices, list[Any]]:
    if isinstance(block, Samples):
        return np.array(block.indices, np.int64), block.values
    return block[POSITION].to_numpy(), decode(plain_column(block.column(0)))


def _as_blocks(pieces: Iterator[Piece], watch: Stopwatch) -> Iterator[pa.Table]:
    chunks: list[pa.Array] = []
    batches = 0
    for piece in pieces:
        stamped(piece, watch.seconds)
        watch.seconds.clear()
        chunks.append(as_cells(dumps(piece), max(len(piece), 1)))
        if (batches := batches + len(piece.rows.batches if piece.rows else ())) >= _BATCHES_PER_BLOCK:
            yield pa.table({PIECE: pa.chunked_array(chunks)})
            chunks, batches = [], 0
    if chunks:
        yield pa.table({PIECE: pa.chunked_array(chunks)})


class _Scoring(Predictor):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._scorer = PieceScorer(job)

    @classmethod
    def from_checkpoint(cls, checkpoint: None, job: Job) -> "_Scoring":
        return cls(job)

    def _predict_numpy(self, data: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("It scores pieces, in `_score`.")

    def _score(self, tables: Iterable[pa.Table], watch: Stopwatch, **kwargs: Any) -> Iterator[pa.Table]:
        columns = [table[PIECE] for table in tables]
        pieces = (piece for column in columns for _, piece in pieces_in(column))
        scored = self._scorer.score(pieces, whole=True)
        for column in columns:
            pickles = (dumps(piece) for piece in islice(scored, len(column) - column.null_count))
            cells = [next(pickles) if valid else None for valid in column.is_valid().to_pylist()]
            yield pa.table({PIECE: pa.array(cells, pa.large_binary())})
