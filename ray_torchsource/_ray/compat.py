"""Every use of a Ray internal. tests/_ray/test_compat.py pins each."""

import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.data import DataContext, Dataset, Datasource
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces.physical_operator import DataOpTask
from ray.data.preprocessor import Preprocessor
from ray.data.preprocessors import Chain
from ray.exceptions import RayError, RayTaskError
from ray.experimental import internal_kv

_ERRORS = "ray_torchsource_errors"
_LIMITS_WAIT_SECONDS = 0.1


def passes_done(context: DataContext | None) -> int:
    """How often this dataset has been iterated. Ray's own shuffles take their epoch from the same count."""
    return 0 if context is None else int(context._execution_idx)


def size_for_task_count(tasks: int) -> int:
    """The size estimate for which Ray's automatic parallelism is `tasks`, or its floor of twice the CPUs."""
    context = DataContext.get_current()
    if tasks <= context.read_op_min_num_blocks or context.target_max_block_size is None:
        return int(tasks * min(context.target_min_block_size, context.target_max_block_size or 2**63))
    return int(tasks * context.target_max_block_size)


def watch_passes(context: DataContext) -> None:
    """Mends two faults of Ray's executor, for the datasets that have or copy `context`."""
    callbacks = context.custom_execution_callback_classes
    callbacks += [callback for callback in (_RefreshLimits, _RaiseLostErrors) if callback not in callbacks]


@contextmanager
def errors_kept() -> Iterator[None]:
    """Goes around our work in a Ray Data task, and leaves its error where `_RaiseLostErrors` looks."""
    try:
        yield
    except Exception as error:
        if ray.is_initialized() and (context := ray.get_runtime_context()).worker.mode == ray.WORKER_MODE:
            kept = RayTaskError("retried task", traceback.format_exc(), error)
            internal_kv._internal_kv_put(context.get_task_id(), kept.to_bytes(), namespace=_ERRORS)
        raise


class _RaiseLostErrors(ExecutionCallback):
    """Ray sends an error in the place of a task's next block, and drops what a retry sends for a place
    that the first try filled. So a retry that fails early would end as a success, short of rows.
    """

    def __init__(self) -> None:
        self._running: dict[bytes, DataOpTask] = {}

    def on_execution_step(self, executor: Any) -> None:
        tasks = (task for op in executor._topology for task in op.get_active_tasks())
        before = self._running
        self._running = {t.get_task_id().hex().encode(): t for t in tasks if isinstance(t, DataOpTask)}
        if ended := before.keys() - self._running.keys():
            for key in ended.intersection(internal_kv._internal_kv_list("", namespace=_ERRORS)):
                kept = internal_kv._internal_kv_get(key, namespace=_ERRORS)
                internal_kv._internal_kv_del(key, namespace=_ERRORS)
                if before[key].task_error is None:
                    raise RayError.from_bytes(kept).as_instanceof_cause()

    def after_execution_fails(self, executor: Any, error: Exception) -> None:
        if ray.is_initialized():
            for key in self._running.keys() & internal_kv._internal_kv_list("", namespace=_ERRORS):
                internal_kv._internal_kv_del(key, namespace=_ERRORS)


class _RefreshLimits(ExecutionCallback):
    """Ray asks for a pass's resources without waiting, and caches the empty first answer for a second.

    In that second it runs one task. This asks again until there is an answer.
    """

    def before_execution_starts(self, executor: Any) -> None:
        deadline = time.monotonic() + _LIMITS_WAIT_SECONDS
        while not self._has_limits(executor) and time.monotonic() < deadline:
            time.sleep(0.002)

    def on_execution_step(self, executor: Any) -> None:
        self._has_limits(executor)

    @staticmethod
    def _has_limits(executor: Any) -> bool:
        manager = executor._resource_manager
        if manager.get_global_limits().is_zero():
            manager._global_limits_last_update_time = 0
            return False
        return True


def known_count(data: Dataset) -> int | None:
    """A dataset's rows if its plan knows them. `count()` would read the dataset where it does not."""
    return data._meta_count()


def started_by_this_process() -> bool:
    """Whether `ray.init` here started the cluster, rather than joining one that could grow."""
    from ray._private import worker

    return worker._global_node is not None and worker._global_node.is_head()


def upstream_needs(dataset: Dataset) -> tuple[dict[str, float], dict[str, float]]:
    """The CPUs and GPUs of the stages that will not fuse into the dataset's last one.

    Returns what their actors hold at the least, and the most that one of their tasks asks for.
    It plans as `Dataset.explain` does, and runs nothing.
    """
    from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator
    from ray.data._internal.execution.operators.input_data_buffer import InputDataBuffer
    from ray.data._internal.execution.operators.task_pool_map_operator import TaskPoolMapOperator
    from ray.data._internal.logical.interfaces import LogicalPlan
    from ray.data._internal.logical.optimizers import get_execution_plan

    context = dataset.context.copy()
    # Planning with one would warn that a plan without a write cannot be checkpointed.
    context.checkpoint_config = None
    plan, _ = get_execution_plan(LogicalPlan(dataset._logical_plan.dag, context))
    held, per_task = {"CPU": 0.0, "GPU": 0.0}, {"CPU": 0.0, "GPU": 0.0}
    for op in plan.dag.post_order_iter():
        if op is plan.dag or isinstance(op, InputDataBuffer):
            continue
        if isinstance(op, ActorPoolMapOperator):
            least, _ = op.min_max_resource_requirements()
            held = {"CPU": held["CPU"] + least.cpu, "GPU": held["GPU"] + least.gpu}
        elif isinstance(op, TaskPoolMapOperator):
            task = op.incremental_resource_usage()
            per_task = {"CPU": max(per_task["CPU"], task.cpu), "GPU": max(per_task["GPU"], task.gpu)}
        else:  # Shuffles, joins and limits launch one-CPU tasks that they do not declare.
            per_task["CPU"] = max(per_task["CPU"], 1.0)
    return held, per_task


def with_own_context(ds: Dataset) -> Dataset:
    """The same dataset, with a context that no longer changes along with its parent's and its siblings'."""
    return ds.copy(ds, _deep_copy=True)


def records_rows_seen(data: Any) -> bool:
    """Whether this is a DataIterator that Ray Train checkpoints, to resume in mid-epoch."""
    return getattr(data, "_checkpointer", None) is not None


def map_tables(data: Dataset, fn: Any, *, batch_size: int | None, **options: Any) -> Dataset:
    """`map_batches` on Arrow tables. The public one refuses a GPU stage that takes whole blocks."""
    return data.map_batches_internal(fn, batch_size=batch_size, batch_format="pyarrow", **options)


def selected_columns(source: Datasource) -> list[str]:
    """The columns that Ray has pushed down into `source`. None of them means all."""
    return list(source._projection_map or ())


def select_columns(source: Datasource, names: Sequence[str]) -> None:
    source._projection_map = {name: name for name in names} or None


def chain_members(chain: Chain) -> Sequence[Preprocessor]:
    chain.__getstate__()  # It may put off computing its members' statistics until its state is asked for.
    return chain.preprocessors


def be_quiet() -> None:
    """Keeps Ray Data to warnings. Its errors are tracebacks of an exception that it then raises."""
    context = DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.addFilter(lambda record: record.levelno == logging.WARNING and not record.exc_info)
