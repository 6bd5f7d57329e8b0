"""What a whole job asks of Ray: a read that collates, a stage that scores, their blocks, and tasks."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import ray
from ray.data import Dataset, TaskPoolStrategy
from ray.exceptions import RayTaskError

from ray_torchsource._ray import compat
from ray_torchsource._ray.driver_only import call_with_drivers_modules
from ray_torchsource._ray.pools import Pool
from ray_torchsource._ray.predict.mapping import map_with_model
from ray_torchsource._ray.predict.model_thread import LoadedModel
from ray_torchsource._ray.read.datasource import TorchDatasource
from ray_torchsource._ray.read.from_torch import read_source
from ray_torchsource._ray.read.task import CollateStage
from ray_torchsource._ray.session import first_task
from ray_torchsource._ray.worker import load_job
from ray_torchsource._reading.options import ReadOptions

T = TypeVar("T")


def has_gpus() -> bool:
    return ray.cluster_resources().get("GPU", 0) > 0


def call(function: Callable[[], T], **resources: float) -> T:
    """Runs the user's code in a task."""
    try:
        return ray.get(first_task(partial(_call, [ray.put(function)]), **resources))
    except RayTaskError as error:
        raise compat.made_brief(error) from None


def _call(stored: list[ray.ObjectRef]) -> Any:
    with compat.blaming_the_data():
        return load_job(*stored)()


def submit(function: Callable[..., T], *arguments: Any, here: bool) -> Future[T]:
    """In a task that takes no CPU, since the stages before it may hold them all for hours."""
    node = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}} if here else {}
    return _apply.options(**node).remote(function, *arguments).future()


# Its worker need not import this module, and with it torch and Ray Data.
_apply = ray.remote(num_cpus=0, max_retries=-1)(call_with_drivers_modules)


def fetched(references: list[ray.ObjectRef]) -> Iterator[Any]:
    """Nothing is fetched until the first is asked for."""
    yield from ray.get(references)


def read(
    dataset: Any,
    options: ReadOptions,
    collate: CollateStage,
    *,
    tasks: int | None,
    at_once: int | None,
    in_order: bool,
) -> tuple[Dataset, bool]:
    """The read, and whether a sample depends on those that were fetched before it."""
    source = TorchDatasource(
        dataset, **{field.name: getattr(options, field.name) for field in fields(options)}
    )
    source._collate = collate
    data = read_source(
        source, False, in_order, tasks, TaskPoolStrategy(size=at_once) if at_once else None, {}
    )
    return _quiet(data), source._prepare().in_turn


def mapped(
    data: Dataset,
    step: Callable[[pa.Table], Iterator[pa.Table]],
    *,
    at_once: bool,
    gpu_batch: compat.Enough | None,
) -> Dataset:
    """Puts each block through `step`, in order.

    Args:
        data, step: The blocks, and a function of one.
        at_once: No stage waits until it has a large block to pass on.
        gpu_batch: Where GPUs score the step's tables, the size to which small blocks are joined first.
    """
    data = _quiet(compat.with_own_context(data))
    data.context.execution_options.preserve_order = True
    if at_once:
        compat.deliver_at_once(data.context)

    stored = ray.put(step)  # So that the worker decides when to load the user's code in it.
    loaded: list[Callable[[pa.Table], Iterator[pa.Table]]] = []

    def prepare(block: pa.Table) -> Iterator[pa.Table]:
        with compat.blaming_the_data():
            if not loaded:
                loaded.append(load_job(stored))
            yield from loaded[0](block)

    prepare.__name__ = f"{compat.AS_YIELDED} collate"
    if gpu_batch is None:
        return compat.map_tables(data, prepare, batch_size=None)
    prepare.__name__ += f", {compat.AS_CUT}"
    # Joining stops a read from fusing with the step, so it is only for blocks that are known to be small.
    if compat.known_count(data) is None or compat.has_blocks_of(data, gpu_batch.rows):
        return compat.map_tables(data, prepare, batch_size=None)
    compat.join_blocks_until(prepare, gpu_batch)
    return compat.map_tables(data, prepare, batch_size=gpu_batch.rows)


def scored(data: Dataset, build: Callable[[], LoadedModel], pool: Pool, *, on_actors: bool) -> Dataset:
    """Each block goes whole to a worker that holds the model."""
    name = f"{compat.AS_YIELDED} score"
    return map_with_model(data, build, name, pool, {"batch_size": None}, on_actors=on_actors)


def _quiet(data: Dataset) -> Dataset:
    """The job has a progress bar of its own."""
    data.context.enable_progress_bars = data.context.print_on_execution_start = False
    return data


def blocks(data: Dataset) -> Iterator[tuple[ray.ObjectRef, int, int]]:
    """Runs the dataset, and yields each block's reference, rows and bytes."""
    try:
        with compat.only_warnings():
            for bundle in data.iter_internal_ref_bundles():
                for reference, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
                    yield reference, metadata.num_rows, metadata.size_bytes
    except RayTaskError as error:
        raise error.with_traceback(None) from None
    finally:
        compat.stop_execution(data)
