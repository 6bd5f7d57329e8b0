"""`from_torch`: the datasource, with the settings that only a dataset's own context can hold."""

import logging
import secrets
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy

from ray_torchsource._checks import whole_number
from ray_torchsource._sampling.rng import GENERATORS
from ray_torchsource.monitor import Monitor
from ray_torchsource.monitor.host import start_host
from ray_torchsource.monitor.reads import ReadServer
from ray_torchsource.source import sizing
from ray_torchsource.source.building import Recipe
from ray_torchsource.source.datasource import TorchDatasource, cluster_cpus
from ray_torchsource.source.kept import forget
from ray_torchsource.source.options import ReadOptions
from ray_torchsource.source.planning import describe
from ray_torchsource.source.shipping import UnpicklableError
from ray_torchsource.source.task import ReadPass

logger = logging.getLogger(__name__)


def from_torch(
    dataset: Any,
    local_read: bool = False,
    *,
    column_names: Sequence[str] | None = None,
    unpack: bool = True,
    index_column: str | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    epoch: int | None = None,
    sharding: str = "auto",
    num_shards: int | None = None,
    io_threads: int = 1,
    retries: int = 0,
    max_errors: int = 0,
    verify: bool = True,
    monitor: Monitor | None = None,
    preserve_order: bool = True,
    override_num_blocks: int | None = None,
    compute: ActorPoolStrategy | TaskPoolStrategy | None = None,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    memory: float | None = None,
) -> Dataset:
    """Reads a PyTorch dataset, or the one that a factory builds, as a Ray dataset.

    docs/reading.md explains each argument.
    """
    options = ReadOptions(
        column_names=column_names,
        unpack=unpack,
        index_column=index_column,
        shuffle=shuffle,
        seed=seed,
        epoch=epoch,
        sharding=sharding,
        num_shards=num_shards,
        io_threads=io_threads,
        retries=retries,
        max_errors=max_errors,
        verify=verify,
    )
    if override_num_blocks is not None:
        whole_number("override_num_blocks", override_num_blocks)
    try:
        source = TorchDatasource(dataset, **vars(options), monitor=monitor)
    except UnpicklableError as error:
        logger.warning("%s It is read to its end on the driver instead.", error)
        data = _read_on_driver(dataset, options, monitor)
        data.context.execution_options.preserve_order = preserve_order
        return data

    if not ray.is_initialized():
        ray.init()
    resources: dict[str, Any] = {"num_cpus": num_cpus, "num_gpus": num_gpus, "memory": memory}
    slots = _slots(num_cpus, num_gpus, compute)
    if local_read:
        node = ray.get_runtime_context().get_node_id()
        slots = min(slots, _node_cpus(node))
        # No CPU is asked for, since a head node often has none. So the pool's size is the only limit.
        resources.update(num_cpus=num_cpus or 0, label_selector={"ray.io/node-id": node})
        compute = compute or TaskPoolStrategy(size=slots)
    resources = {name: value for name, value in resources.items() if value is not None}
    plan = source._prepare(slots, **resources)

    tasks = sizing.task_count(plan, options, slots, ordered=preserve_order)
    blocks = override_num_blocks or tasks
    if override_num_blocks is None and plan.split.max_shards == 1:
        blocks = 2  # More blocks than tasks stops fusion, so later stages are not tied to the one task.
    data = ray.data.read_datasource(source, override_num_blocks=blocks, compute=compute, **resources)
    context = data.context
    context.execution_options.preserve_order = preserve_order
    if context.target_max_block_size is not None:
        block_bytes = sizing.ray_block_bytes(plan, options, sizing.limit_tasks(plan, options, blocks))
        context.target_max_block_size = min(context.target_max_block_size, block_bytes)
    return data


def _slots(num_cpus: float | None, num_gpus: float | None, compute: Any) -> int:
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
        recipe=Recipe(lambda: dataset),
        plan=replace(describe(dataset, options), draws=frozenset(GENERATORS)),
        options=options,
        run=uuid.uuid4().hex,
        seed=secrets.randbits(64) if options.seed is None else options.seed,
        epoch=options.epoch or 0,
        tasks=1,
        server=server,
        reporter=monitor._reporter("read") if monitor else None,
    )
    try:
        blocks = [ray.put(block) for block in read.blocks(0)]
    finally:
        forget(read.recipe)
    return ray.data.from_arrow_refs(blocks or [ray.put(pa.table({}))])
