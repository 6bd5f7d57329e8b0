"""`TorchDatasource`: a plan, turned into Ray's read tasks."""

import copy
import logging
import secrets
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial, update_wrapper
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, Datasource, ReadTask
from ray.data.block import BlockMetadata

from ray_torchsource._datasets.kinds import AnyDataset, check_dataset, is_factory
from ray_torchsource._ray import compat, row_numbers
from ray_torchsource._ray.attempts import Attempt
from ray_torchsource._ray.monitor.host import Client, start_host
from ray_torchsource._ray.monitor.monitor import Monitor
from ray_torchsource._ray.monitor.reads import ReadServer
from ray_torchsource._ray.monitor.totals import Reporter
from ray_torchsource._ray.read import sizing
from ray_torchsource._ray.read.ledger import open_columns, replay_may_differ
from ray_torchsource._ray.read.plan import Plan
from ray_torchsource._ray.read.planning import plan_and_build
from ray_torchsource._ray.read.shipping import ShippedDataset
from ray_torchsource._ray.read.task import CollateStage, ReadPass
from ray_torchsource._ray.read.unseen import UnseenRows
from ray_torchsource._ray.session import cluster_cpus, ensure_ray, first_task, refuse_ray_client
from ray_torchsource._ray.worker import FreshCode, load_job
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.options import ReadOptions, takes_read_options

logger = logging.getLogger(__name__)

_WARMED_WORKERS = 32
_WARMING_SECONDS = 5
_PLANNING_ATTEMPTS = 20  # Each sample that ends the process costs one.
_say_once = cache(logger.warning)


@takes_read_options
class TorchDatasource(Datasource):
    """Reads a PyTorch dataset in parallel, into typed columns. Pass it to `ray.data.read_datasource`.

    Args:
        factory: A function or class that builds the dataset on each worker, or the dataset itself.
        monitor: Collects the rows, the skipped samples and the times.
    """

    def __init__(
        self,
        factory: Callable[..., AnyDataset] | AnyDataset,
        *,
        monitor: Monitor | None = None,
        **read_options: Any,
    ) -> None:
        super().__init__()
        self._fresh_code = FreshCode()  # `streaming_split` plans in a process that Ray itself sends this to.
        refuse_ray_client()
        compat.when_ray_starts_itself(ensure_ray, TorchDatasource)
        self._options = options = ReadOptions(**read_options)
        if not isinstance(monitor, Monitor | None):
            raise TypeError(f"monitor must be a ray_torchsource.Monitor(), but got {monitor!r}.")
        if is_factory(factory):
            self._factory = Factory(factory)
        else:
            check_dataset(factory, "Expected a dataset, or a function that returns one, but got")
            self._factory = Factory(ShippedDataset(factory))
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._monitor = monitor
        compat.select_columns(self, ())
        self._plan: Plan | None = None
        self._own_count: int | None = None
        self._server: Client | None = None
        self._reporter: Reporter | None = None
        self._collate: CollateStage | None = None
        compat.mark_as_ours(self)

    def __repr__(self) -> str:
        return f"TorchDatasource({self._plan.name if self._plan else 'not planned yet'})"

    def estimate_inmemory_data_size(self) -> int:
        """Not the data's size: Ray uses the answer only to count tasks, so it is the one that gives ours."""
        tasks = sizing.task_count(self._prepare(), self._options, cluster_cpus())
        self._own_count = self._own_count or tasks
        return compat.size_for_task_count(tasks)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: DataContext | None = None
    ) -> list[ReadTask]:
        plan, options = self._prepare(), self._options
        epoch = compat.passes_done(data_context) if options.epoch is None else options.epoch
        if parallelism == self._own_count and compat.is_held_by_write(data_context):
            parallelism = sizing.tasks_for_a_write(plan, parallelism)
        read = ReadPass(
            factory=self._factory,
            plan=plan,
            options=options,
            pass_id=uuid.uuid4().hex,
            seed=self._seed,
            epoch=epoch,
            tasks=sizing.limit_tasks(plan, options, parallelism),
            awaited_tasks=0 if self._collate or data_context is None else cluster_cpus(),
            columns=compat.selected_columns(self) or None,
            limit=per_task_row_limit,
            server=self._server,
            reporter=self._reporter,
            collate=self._collate,
            unseen=UnseenRows.asked_for(data_context, plan.length),
        )
        schema = None if self._collate else plan.schema
        if schema is not None and read.columns:
            schema = pa.schema([schema.field(name) for name in read.columns])
        if schema is not None and read.unseen:
            schema = schema.append(row_numbers.FIELD)
        counted = plan.length is not None and not (options.max_errors or self._collate)
        # Ray also asks for tasks that it only counts. Those that run share one stored copy of the pass.
        stored = read if data_context is None else ray.put(read)
        tasks = [
            ReadTask(
                # Ray wants a name. A closure has one, but pickling it scans every imported module.
                update_wrapper(partial(_read_torch_dataset, stored, task), _read_torch_dataset),
                # A size here would override the estimate, and with it our task count.
                BlockMetadata(len(read.share(task)) if counted else None, None, None, None),
                schema=schema,
                per_task_row_limit=per_task_row_limit,
            )
            for task in range(read.tasks)
        ]
        return compat.delivering_at_once(tasks, if_fused=plan.length is None or self._collate is not None)

    def supports_projection_pushdown(self) -> bool:
        return self._prepare().layout is not None

    def apply_projection(self, projection_map: dict[str, str] | None) -> "TorchDatasource":
        schema = self._prepare().schema
        present = compat.selected_columns(self) or (schema.names if schema else [])
        if missing := [name for name in projection_map or () if name not in present]:
            raise ValueError(f"The dataset has no column {missing[0]!r}. Its columns are {present}.")
        clone = copy.copy(self)
        if projection_map is not None:
            # A count asks for no column, but a block needs one to have rows.
            compat.select_columns(clone, list(projection_map) or present[-1:])
        return clone

    def _on_split_by_position(self, *, on_actors: bool) -> None:
        """Called before a pass in which `streaming_train_test_split` follows this read."""
        plan, options = self._prepare(), self._options
        if options.epoch is not None or not (
            options.shuffle or plan.length is None or self._factory.takes_epoch
        ):
            return
        fix = "Split the dataset itself, or pass split_type='hash'."
        if on_actors:  # They have their settings before we can learn of the split.
            raise ValueError(
                f"streaming_train_test_split needs the same order in each pass. {fix} Or pass epoch=0."
            )
        if options.shuffle:
            _say_once(
                f"{plan.name} keeps one order in all epochs, as streaming_train_test_split needs. {fix}"
            )

    def _prepare(self, slots: int | None = None, **task_options: Any) -> Plan:
        """Plans once, in a task with `task_options`, and starts the job server if the read needs one."""
        if self._plan is not None:
            return self._plan
        ensure_ray()
        stored = [ray.put(self._factory)]  # In a list, so that the worker decides when to load it.
        plan_it = partial(_plan, stored, self._options, 2 * (slots or cluster_cpus()))
        planning = first_task(plan_it, name="plan", max_retries=_PLANNING_ATTEMPTS, **task_options)
        warming = [] if task_options else _warm_workers(stored)
        compat.start_ray_datas_actors()
        ray.wait([planning, *warming])  # Now a core is free.
        compat.warm_ray_datas_actors()
        try:
            plan: Plan = ray.get(planning)
        except Exception as error:
            raise compat.made_brief(error) from None
        # A pool of actors that is sized next would take their CPUs for occupied.
        ray.wait(warming, num_returns=len(warming), timeout=_WARMING_SECONDS)
        for line in plan.lines_of_advice():
            logger.warning(line)
        if self._monitor:
            self._server, self._reporter = self._monitor._read_client(), self._monitor._reporter("read")
        elif plan.length != 0 and (
            replay_may_differ(plan, self._options)
            or open_columns(plan, self._options)
            or self._factory.takes_epoch
        ):
            self._server = start_host(read=ReadServer()).client("read")
        self._plan = plan
        return plan


def _plan(stored: list[ray.ObjectRef], options: ReadOptions, shards: int) -> Plan:
    factory = load_job(*stored)
    try:
        with compat.blaming_the_data():
            plan, _ = plan_and_build(factory, options, shards)
    finally:
        Attempt.current().forget()
    return plan


def _warm_workers(stored: list[ray.ObjectRef]) -> list[ray.ObjectRef]:
    """Has idle workers import torch and the factory's modules while the plan is made, not after it."""
    count = min(_WARMED_WORKERS, int(ray.available_resources().get("CPU", 0)) - 1)
    return [first_task(partial(_warm, stored), name="warm") for _ in range(count)]


def _warm(stored: list[ray.ObjectRef]) -> None:
    with suppress(Exception):  # Planning meets the same error, and reports it.
        load_job(*stored)


def _read_torch_dataset(read: ReadPass | ray.ObjectRef, task: int) -> Iterator[pa.Table]:
    with compat.blaming_the_data():
        yield from (load_job(read) if isinstance(read, ray.ObjectRef) else read).blocks(task)
