"""The Ray engine's side of a job: a read, a `BatchPredictor`, and tasks that write."""

import contextlib
import io
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ray_torchsource._columns.layout import Carry
from ray_torchsource._datasets.kinds import is_factory
from ray_torchsource._jobs.engine import SegmentRef
from ray_torchsource._jobs.failures import ALIKE_ROWS
from ray_torchsource._jobs.identifying import ModelFacts, facts_of, module_of
from ray_torchsource._jobs.listing import BY_POSITION, by_column
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.ray_steps import PreparingStep, ScoringStep
from ray_torchsource._jobs.scoring import SegmentScorer
from ray_torchsource._jobs.segments import SEGMENT, Recheck, Segment, segments_in
from ray_torchsource._jobs.selected import selecting
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import StagedPart, Staging
from ray_torchsource._jobs.survey import Inventory, Survey
from ray_torchsource._jobs.work import Purpose, Source, Work
from ray_torchsource._jobs.writing import in_a_thread
from ray_torchsource._ray import whole
from ray_torchsource._ray.checkpoint.torch_checkpoint import TorchCheckpoint
from ray_torchsource._ray.predict.batch_predictor import BatchPredictor
from ray_torchsource._ray.read.shipping import ShippedDataset, UnpicklableError
from ray_torchsource._ray.session import cluster_cpus
from ray_torchsource._reading.factory import Factory
from ray_torchsource._store.folder import Folder

_CPUS_PER_WRITER = 8
_DRIVERS_BYTES = 2**20  # A part this small is not worth a writer's process, which takes a second to start.


class RayEngine:
    """Making one raises UnpicklableError if the dataset or the model cannot leave this process."""

    on_ray = True

    def __init__(self, job: Job, folder: Folder) -> None:
        self.writers = 2 + cluster_cpus() // _CPUS_PER_WRITER
        self._folder = folder
        self._users_job = job
        self._pool = dict(job.pool)
        self._job = replace(job, data=None)  # What goes to the workers.
        if not whole.is_dataset(job.data):
            self._factory = Factory(job.data if is_factory(job.data) else ShippedDataset(job.data))
        if job.batching is not None:
            device = torch.device("cuda" if job.calling.device == "auto" else job.calling.device or "cpu")
            wants_gpu = device.type == "cuda" and (job.calling.device != "auto" or whole.has_gpus())
            on_gpu = bool(self._pool.setdefault("num_gpus_per_worker", int(wants_gpu)))
            self._job = replace(
                self._job,
                model=_as_factory(job.model) if isinstance(job.model, nn.Module) else job.model,
                calling=replace(job.calling, device="auto" if on_gpu else "cpu"),
                batching=replace(job.batching, on_gpu=on_gpu),
            )

    def describe_model(self) -> ModelFacts:
        job, is_stored = self._users_job, self._folder.place is not None
        assert self._job.batching is not None
        if isinstance(job.model, nn.Module):  # Its copies need no check of their weights.
            facts = facts_of(job, job.model, is_stored=is_stored)
        elif is_stored or self._job.batching.collate_fn:  # Its files may be where the workers are.
            gpus = self._pool["num_gpus_per_worker"]
            facts = whole.call(partial(_built_and_described, self._job, is_stored), num_gpus=gpus)
        else:
            facts = ModelFacts()
        self._job = replace(self._job, batching=replace(self._job.batching, takes_mask=facts.takes_mask))
        return facts

    def describe_called_model(self) -> None:
        """The workers had only copies."""

    def survey(self, survey: Survey) -> Inventory:
        job = self._users_job
        if whole.is_dataset(job.data):
            kind = by_column(job.key) if job.key else BY_POSITION
            return Inventory(source=Source(name="Ray dataset", key_kind=kind, is_counted=not job.key))
        if is_factory(job.data):  # Its files may be where the workers are, and not here.
            return whole.call(partial(_inventory_of, survey, self._factory))
        return _inventory_of(survey, Factory(lambda: job.data))

    def refs(self, work: Work) -> Generator[SegmentRef, None, None]:
        if work.total == 0:
            return
        job, given = self._job, self._users_job.data
        step = PreparingStep(Preparer(job, work))
        if whole.is_dataset(given):
            data = whole.mapped(given, step.of_block, at_once=step.is_scored)
        else:
            data = self._read(work, step)
        if job.batching is not None and step.is_scored:
            checks_weights = not isinstance(self._users_job.model, nn.Module)
            scoring = replace(job, key=None, stamp=None)
            predictor = BatchPredictor(None, ScoringStep, job=scoring, checks_weights=checks_weights)
            data = predictor.predict(data, batch_size=job.batching.batch_size, **self._pool)
        for reference, rows, nbytes in whole.blocks(data):
            # Until a row is good, the call itself may be wrong, and then the pass should end at once.
            is_in_doubt = job.options.max_errors >= ALIKE_ROWS and not self._folder.rows
            yield SegmentRef(reference, rows, nbytes, urgent=is_in_doubt)

    def _read(self, work: Work, step: PreparingStep) -> Any:
        job = self._job
        options = replace(job.options, unpack=Carry.AS_THEY_ARE, shuffle=False)  # type: ignore[arg-type]
        options = replace(options, column_names=None, index_column=None)
        if work.source.length is None:
            source = self._users_job.data
            options = replace(options, seed=options.seed or 0, num_shards=work.source.shards)
        else:
            source = selecting(self._factory, work, job.options, job.key, step.preparer.gather_for)
            options = replace(options, seed=None)
        if work.source.is_parquet:  # It is no longer a stream.
            options = replace(options, num_shards=None, sharding="auto")
        tasks = 1 if work.purpose is Purpose.RECHECK else job.read_tasks
        data, goes_by_turn = whole.read(source, options, step, tasks=tasks, at_once=job.num_workers)
        if goes_by_turn and job.options.verify:
            work.check_begins_at_the_start()
        return data

    def segments(self, work: Work) -> Generator[Segment, None, None]:
        with contextlib.closing(self.refs(work)) as refs:
            for ref in refs:
                for block in whole.fetched([ref.value]) if ref.samples else ():
                    yield from (segment for _, segment in segments_in(block[SEGMENT]))

    def score_again(self, recheck: Recheck) -> Recheck:
        if recheck.samples is None:
            return recheck
        # The pass may hold every CPU and GPU until this has answered.
        job = replace(self._job, calling=replace(self._job.calling, device="cpu"))
        return whole.call(partial(_scored_again, job, recheck), num_cpus=0)

    def submit(self, function: Any, *arguments: Any) -> Future[Any]:
        # A local path means this machine's disk, which other nodes need not share.
        is_here = self._folder.place is None or self._folder.place.is_local
        return whole.submit(function, *arguments, here=is_here)

    def stage(self, staging: Staging, values: list[Any], nbytes: int) -> Future[StagedPart]:
        if nbytes <= _DRIVERS_BYTES:
            return in_a_thread(staging, whole.fetched(values))
        return self.submit(staging, *values)

    def close(self) -> None:
        """The workers had only copies."""


def _as_factory(module: nn.Module) -> Callable[[], nn.Module]:
    """It gives a copy, since the user's model may be on a device that the workers lack."""
    file = io.BytesIO()
    try:
        if isinstance(module, torch.jit.ScriptModule):
            torch.jit.save(module, file)
            return partial(_load_script, file.getvalue())
        factory = TorchCheckpoint.from_model(module).get_model
        if any(isinstance(layer, torch.fx.GraphModule) for layer in module.modules()):
            factory()  # A graph is traced anew as it is loaded, and that is what may fail.
        return factory
    except Exception as error:
        raise UnpicklableError(
            f"This {type(module).__name__} cannot be sent to Ray's workers ({error.__cause__ or error}). "
            "To score there, pass a function that builds it."
        ) from error


def _load_script(content: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(content), map_location="cpu")


def _built_and_described(job: Job, is_stored: bool) -> ModelFacts:
    return facts_of(job, module_of(job), is_stored=is_stored)


def _inventory_of(survey: Survey, factory: Factory) -> Inventory:
    inventory, _ = survey(factory)
    return inventory


def _scored_again(job: Job, recheck: Recheck) -> Recheck:
    with contextlib.closing(SegmentScorer(job, module_of(job))) as scorer:
        return scorer.rechecked(recheck)
