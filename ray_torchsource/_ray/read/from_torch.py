"""`from_torch`: the datasource, with the settings that only a dataset's own context can hold."""

import logging
import secrets
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy

from ray_torchsource._core.checks import whole_number
from ray_torchsource._core.seeding import all_generators
from ray_torchsource._datasets.kinds import AnyDataset
from ray_torchsource._ray.monitor.host import start_host
from ray_torchsource._ray.monitor.monitor import Monitor
from ray_torchsource._ray.monitor.reads import ReadServer
from ray_torchsource._ray.read import sizing
from ray_torchsource._ray.read.building import forget
from ray_torchsource._ray.read.datasource import TorchDatasource
from ray_torchsource._ray.read.planning import outline
from ray_torchsource._ray.read.shipping import UnpicklableError
from ray_torchsource._ray.read.task import ReadPass
from ray_torchsource._ray.session import cluster_cpus, ensure_ray
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.options import ReadOptions, takes_read_options

logger = logging.getLogger(__name__)


@takes_read_options
def from_torch(
    dataset: Callable[..., AnyDataset] | AnyDataset,
    local_read: bool = False,
    *,
    monitor: Monitor | None = None,
    preserve_order: bool = True,
    override_num_blocks: int | None = None,
    compute: ActorPoolStrategy | TaskPoolStrategy | None = None,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    memory: float | None = None,
    **read_options: Any,
) -> Dataset:
    """Reads a PyTorch dataset as a Ray dataset, in parallel and into typed columns.

    Args:
        dataset: A function or class that builds the dataset on each worker, or the dataset itself.
        local_read: Plan and read on the driver's node only, for files that only it has.
        monitor: Collects the rows, the skipped samples and the times.
        preserve_order: Rows arrive in the dataset's order. False is faster when tasks take unequal times.
        override_num_blocks: The number of tasks.
        compute: An `ActorPoolStrategy` to read on actors, or a `TaskPoolStrategy` to cap the tasks.
        num_cpus: CPUs for each task. Torch gets one thread per CPU.
        num_gpus: GPUs for each task.
        memory: Bytes of memory for each task.
    """
    options = ReadOptions(**read_options)
    if override_num_blocks is not None:
        whole_number("override_num_blocks", override_num_blocks)
    try:
        source = TorchDatasource(dataset, **read_options, monitor=monitor)
    except UnpicklableError as error:
        logger.warning("%s It is read to its end on the driver instead.", error)
        data = _read_on_driver(dataset, options, monitor)
        data.context.execution_options.preserve_order = preserve_order
        return data

    resources = {"num_cpus": num_cpus, "num_gpus": num_gpus, "memory": memory}
    return read_source(source, local_read, preserve_order, override_num_blocks, compute, resources)


def read_source(
    source: TorchDatasource,
    local_read: bool,
    preserve_order: bool,
    override_num_blocks: int | None,
    compute: ActorPoolStrategy | TaskPoolStrategy | None,
    resources: dict[str, Any],
) -> Dataset:
    ensure_ray()
    options, num_cpus, num_gpus = source._options, resources.get("num_cpus"), resources.get("num_gpus")
    slots = _slots(num_cpus, num_gpus, compute)
    if local_read:
        node = ray.get_runtime_context().get_node_id()
        slots = min(slots, _node_cpus(node))
        # No CPU is asked for, since a head node often has none. So the pool's size is the only limit.
        resources.update(num_cpus=num_cpus or 0, label_selector={"ray.io/node-id": node})
        compute = compute or TaskPoolStrategy(size=slots)
    resources = {name: value for name, value in resources.items() if value is not None}
    plan = source._prepare(slots, **resources)

    shards = sizing.limit_tasks(plan, options, 1)
    if plan.is_endless and shards > 1 and source._collate is None:  # A job takes the first shard's rows.
        if shards > slots:
            raise ValueError(
                f"This {plan.name} has no end, and only {slots} of its {shards} shards can run at once, so "
                f"the others would never be read. Pass num_shards={slots} or fewer."
            )
        preserve_order = False  # In order, only the first shard would ever deliver.

    source._own_count = tasks = sizing.task_count(plan, options, slots, ordered=preserve_order)
    # What a job has made of a task's rows is written only once all earlier tasks have ended.
    is_scored = source._collate is not None and source._collate.is_scored
    blocks = override_num_blocks or (sizing.tasks_for_a_model(plan, tasks) if is_scored else tasks)
    if plan.split.max_shards == 1 and (override_num_blocks is None or plan.live):
        # More blocks than tasks stops fusion, so later stages are not tied to the one task.
        blocks = max(blocks, 2)
    if source._collate is not None and blocks > sizing.limit_tasks(plan, options, blocks):
        # Ray would also cut each block, and a job's must stay whole. Unlike resources stop fusion as well.
        blocks = sizing.limit_tasks(plan, options, blocks)
        resources["memory"] = 2
    data = ray.data.read_datasource(source, override_num_blocks=blocks, compute=compute, **resources)
    context = data.context
    context.execution_options.preserve_order = preserve_order
    if context.target_max_block_size is not None and not plan.live:
        block_bytes = sizing.ray_block_bytes(plan, options, sizing.limit_tasks(plan, options, blocks))
        context.target_max_block_size = min(context.target_max_block_size, block_bytes)
    return data


def _slots(num_cpus: float | None, num_gpus: float | None, compute: object) -> int:
    """How many read tasks can run at once."""
    slots = cluster_cpus() / (num_cpus or 1)
    if num_gpus:
        slots = min(slots, ray.cluster_resources().get("GPU", 0) / num_gpus)
    pool = getattr(compute, "max_size", None) or getattr(compute, "size", None)
    return max(1, int(min(slots, pool or slots)))


def _node_cpus(node_id: str) -> int:
    (node,) = (node for node in ray.nodes() if node["NodeID"] == node_id)
    return max(1, int(node["Resources"].get("CPU", 0)))


def _read_on_driver(dataset: Any, options: ReadOptions, monitor: Monitor | None) -> Dataset:
    """There is no second copy of this dataset, so nothing is probed: each sample is fetched once."""
    options = replace(options, sharding="none", num_shards=None, verify=False)
    server = monitor._read_client() if monitor else None
    if server is None and options.max_errors:
        server = start_host(read=ReadServer()).client("read")
    read = ReadPass(
        factory=Factory(lambda: dataset),
        plan=replace(outline(dataset, options), draws=frozenset(all_generators(dataset))),
        options=options,
        pass_id=uuid.uuid4().hex,
        seed=secrets.randbits(64) if options.seed is None else options.seed,
        epoch=options.epoch or 0,
        tasks=1,
        server=server,
        reporter=monitor._reporter("read") if monitor else None,
    )
    try:
        blocks = [ray.put(block) for block in read.blocks(0)]
    finally:
        forget(read.factory)
    return ray.data.from_arrow_refs(blocks or [ray.put(pa.table({}))])
