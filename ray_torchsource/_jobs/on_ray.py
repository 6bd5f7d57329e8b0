"""The Ray engine: a `TorchDatasource` reads and collates, `map_batches` scores, and tasks stage."""

import contextlib
import logging
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ray_torchsource._columns.layout import Carry
from ray_torchsource._columns.pickling import pickle_with_buffers
from ray_torchsource._core.device import GPU_TYPES
from ray_torchsource._datasets.kinds import is_factory
from ray_torchsource._jobs.blocks import segments_in
from ray_torchsource._jobs.engine import Pipeline, SegmentRef, T
from ray_torchsource._jobs.failures import ALIKE_ROWS
from ray_torchsource._jobs.identifying import scorer_of
from ray_torchsource._jobs.listing import BY_POSITION, by_column
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.ray_steps import Collate, Score
from ray_torchsource._jobs.scoring import SegmentScorer
from ray_torchsource._jobs.segments import Recheck, Segment
from ray_torchsource._jobs.selected import selecting
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import StagedPart, Staging
from ray_torchsource._jobs.survey import Inventory, Survey
from ray_torchsource._jobs.work import Purpose, Source
from ray_torchsource._jobs.writing import PART_BYTES, in_a_thread
from ray_torchsource._ray import compat, whole
from ray_torchsource._ray.pools import Pool
from ray_torchsource._ray.predict.mapping import asked_pool, gpu_actors
from ray_torchsource._ray.predict.shipping import ShippedModel
from ray_torchsource._ray.read.shipping import ShippedDataset, UnpicklableError
from ray_torchsource._ray.session import cluster_cpus
from ray_torchsource._reading.factory import Factory
from ray_torchsource._scoring.adapters import kind_of
from ray_torchsource._scoring.borrowing import gpus_of
from ray_torchsource._scoring.scorer import Scorer
from ray_torchsource._store.folder import Folder

logger = logging.getLogger(__name__)

_LOOK_FOR_GPUS_SECONDS = 5
_CPUS_PER_WRITER = 8
_EXPANDED_IN_A_TASK = 256
_TASKS_PER_CPU = 4
_MOST_TASKS = 1000
# A part this small was cut by the clock, so such parts are few. A writer's task would start a process, and
# Ray would then end a surplus worker, often one that holds the model.
_DRIVERS_BYTES = PART_BYTES // 2


class RayEngine:
    """Making one raises UnpicklableError if the data, the model or a function cannot be sent away."""

    on_ray = True

    def __init__(self, job: Job, folder: Folder) -> None:
        self.writers = 2 + cluster_cpus() // _CPUS_PER_WRITER
        self._folder = folder
        self._users_job = job
        self._job = replace(job, data=None, worker_init_fn=None)  # What goes to the workers.
        _check_functions_can_be_sent(job)
        # As in a DataLoader, it does not run where there are to be no workers.
        self._worker_init_fn = None if job.num_workers == 0 else job.worker_init_fn
        if is_factory(job.data):
            self._factory = Factory(job.data)
        elif not job.is_ray_dataset:
            self._factory = Factory(ShippedDataset(job.data, self._worker_init_fn))
        self._awaits_gpus = False
        self._shipped: ShippedModel | None = None
        if job.model is not None:
            self._pool = _pool_for(job)
            self._awaits_gpus = (
                job.calling.device == "auto" and not self._pool.gpus and "num_gpus_per_worker" not in job.pool
            )
            self._is_built_by_workers = kind_of(job.model, job.calling) is None
            if not self._is_built_by_workers:
                self._shipped = ShippedModel(job.model)
            self._job = self._scoring_on("auto" if self._pool.gpus else "cpu")

    def _scoring_on(self, device: str) -> Job:
        """The job for a worker that scores."""
        job = replace(self._job, calling=replace(self._job.calling, device=device))
        if self._shipped is None:
            return job
        model = self._users_job.model
        is_spread = len(gpus_of(model)) > 1
        # A function may send its batches to the GPU on which it has its weights.
        stays = is_spread if device == "auto" else not isinstance(model, torch.nn.Module)
        return replace(job, model=self._shipped.factory(None if stays else device))

    def describe_model(self, describe: Callable[[Scorer], T]) -> T:
        if self._is_built_by_workers:  # Its files may be where the workers are, and not here.
            return whole.call(partial(_described, describe, self._job), num_gpus=self._pool.gpus)
        return describe(scorer_of(self._users_job))

    def survey(self, survey: Survey) -> Inventory:
        job = self._users_job
        if job.is_ray_dataset:
            kind = by_column(job.key) if job.key else BY_POSITION
            return Inventory(source=Source(name="Ray dataset", key_kind=kind, is_counted=not job.key))
        if is_factory(job.data):  # Its files may be where the workers are, and not here.
            return whole.call(partial(_inventory_of, survey, self._factory))
        return _inventory_of(survey, Factory(lambda: job.data))

    def start_scoring(self) -> bool:
        return self._pool.gpus > 0

    def read(self, preparer: Preparer) -> Pipeline:
        job = self._job
        work = preparer.work
        source = self._users_job.data
        on_gpu = preparer.batching is not None and preparer.batching.on_gpu
        collate = Collate(preparer, gpu_actors(self._pool) if on_gpu else 0)
        if self._users_job.is_ray_dataset:
            return whole.mapped(
                source, collate.of_block, at_once=collate.is_scored, gpu_batch=collate.gpu_batch
            )
        options = replace(job.options, unpack=Carry.AS_THEY_ARE, shuffle=False)  # type: ignore[arg-type]
        options = replace(options, column_names=None, index_column=None)
        if work.source.length is None:
            options = replace(options, seed=options.seed or 0, num_shards=work.source.shards)
        else:
            as_a_worker = self._worker_init_fn is not None
            source = selecting(
                self._factory, work, job.options, job.key, preparer.gather_for, as_a_worker=as_a_worker
            )
            options = replace(options, seed=None)
        if work.source.is_parquet:  # It is no longer a stream.
            options = replace(options, num_shards=None, sharding="auto")
        tasks = 1 if work.purpose is Purpose.RECHECK else job.read_tasks
        if preparer.expands and work.total is not None:
            tasks = tasks or _tasks_that_expand(work.total, work.source)
        # A task that waited for its turn would hold a long sample's chunks. A limit takes the first rows.
        in_order = not preparer.expands or (work.total is None and job.limit is not None)
        data, goes_by_turn = whole.read(
            source, options, collate, tasks=tasks, at_once=job.num_workers, in_order=in_order
        )
        if on_gpu and work.total is None and job.limit is None:  # Each shard of a stream is one task.
            compat.interleave_read_tasks(data.context)
        if goes_by_turn and job.options.verify:
            work.check_begins_at_the_start()
        return data

    def score(self, pipeline: Pipeline) -> Pipeline:
        build = partial(
            Score,
            replace(self._job, key=None, stamp=None),
            checks_weights=self._is_built_by_workers,  # Copies of one model object need no check.
            of_ray_dataset=self._users_job.is_ray_dataset,
        )
        # Any worker may take a task, and then holds the model for a while. So a count asks for actors.
        on_actors = not self._job.pool.keys().isdisjoint(["min_scoring_workers", "max_scoring_workers"])
        return whole.scored(pipeline, build, self._pool, on_actors=on_actors)

    def run(self, pipeline: Pipeline) -> Generator[SegmentRef, None, None]:
        next_look = 0.0
        for reference, rows, nbytes in whole.blocks(pipeline):
            if time.monotonic() >= next_look:
                self._tell_of_late_gpus()
                next_look = time.monotonic() + _LOOK_FOR_GPUS_SECONDS
            # Until a row is good, the call itself may be wrong, and then the pass should end at once.
            is_in_doubt = self._job.options.max_errors >= ALIKE_ROWS and not self._folder.rows
            yield SegmentRef(reference, rows, nbytes, urgent=is_in_doubt)

    def _tell_of_late_gpus(self) -> None:
        if self._awaits_gpus and whole.has_gpus():
            self._awaits_gpus = False
            logger.warning(
                "GPUs have joined the cluster since this job began, and it goes on scoring on CPUs. To use "
                'them, stop it and call again, which keeps the finished rows. With device="cuda", a job '
                "waits for GPUs."
            )

    def fetch(self, ref: SegmentRef) -> Iterator[Segment]:
        (block,) = whole.fetched([ref.value])
        return segments_in(block)

    def score_again(self, recheck: Recheck) -> Recheck:
        if recheck.samples is None:
            return recheck
        # The pass may hold every CPU and GPU until this has answered.
        return whole.call(partial(_scored_again, self._scoring_on("cpu"), recheck), num_cpus=0)

    def submit(self, function: Any, *arguments: Any) -> Future[Any]:
        if self._is_in_memory():
            return in_a_thread(function, arguments)
        # A local path means this machine's disk, which other nodes need not share.
        is_here = self._folder.place is None or self._folder.place.is_local
        return whole.submit(function, *arguments, here=is_here)

    def stage(self, staging: Staging, values: list[Any], nbytes: int) -> Future[StagedPart]:
        if nbytes <= _DRIVERS_BYTES or self._is_in_memory():
            return in_a_thread(staging, whole.fetched(values))
        return self.submit(staging, *values)

    def _is_in_memory(self) -> bool:
        """Whether the folder is one that only this process sees."""
        return self._folder.place is not None and self._folder.place.store.is_in_memory

    def finish_scoring(self) -> None:
        self._tell_of_late_gpus()

    def close(self) -> None:
        """The workers had only copies."""


def _tasks_that_expand(samples: int, source: Source) -> int:
    """Many, since an expansion may take any time, and rows are saved only in the dataset's order."""
    if source.own_expand is not None:
        return min(samples, _MOST_TASKS)
    wanted = max(_TASKS_PER_CPU * cluster_cpus(), min(samples // _EXPANDED_IN_A_TASK, _MOST_TASKS))
    return min(samples, wanted)


def _pool_for(job: Job) -> Pool:
    """The scoring workers. Each has a GPU if the job's device asks for one, unless the user has chosen."""
    if job.calling.device == "auto":
        gpus = int(whole.has_gpus())
    else:
        device = torch.device(job.calling.device or "cpu")
        gpus = int(device.type in GPU_TYPES)
        if gpus and device.index is not None:
            logger.warning(
                "Ray gives each worker a GPU of its own choice, so this job is not kept to %s.", device
            )
    if gpus and len(own := gpus_of(job.model)) > 1:  # Each copy lies on its worker's GPUs as the model does.
        gpus = 1 + max(device.index for device in own)
    return asked_pool(
        job.pool.get("min_scoring_workers"),
        job.pool.get("max_scoring_workers"),
        job.pool.get("num_cpus_per_worker"),
        job.pool.get("num_gpus_per_worker", gpus),
    )


def _check_functions_can_be_sent(job: Job) -> None:
    functions = {"key": job.key, "stamp": job.stamp, "expand": job.expand}
    functions |= {"call": job.calling.call, "postprocess": job.calling.postprocess}
    if job.batching is not None:
        functions["collate_fn"] = job.batching.collate_fn
    if job.model is not None and kind_of(job.model, job.calling) is None:
        functions["model"] = job.model
    if is_factory(job.data):
        functions["data"] = job.data
    for name, function in functions.items():
        try:
            pickle_with_buffers(function)
        except Exception as error:
            raise UnpicklableError(
                f"This function cannot be sent to Ray's workers: {name} ({error}). To run it there, have it "
                "open its files, locks and connections itself."
            ) from error


def _described(describe: Callable[[Scorer], T], job: Job) -> T:
    return describe(scorer_of(job))


def _inventory_of(survey: Survey, factory: Factory) -> Inventory:
    inventory, _ = survey(factory)
    return inventory


def _scored_again(job: Job, recheck: Recheck) -> Recheck:
    with contextlib.closing(SegmentScorer(job, scorer_of(job))) as scorer:
        return scorer.rechecked(recheck)
