"""Every use of a Ray internal. tests/test_ray_compat.py pins each."""

import time
from typing import Any

from ray.data import DataContext
from ray.data._internal.execution.execution_callback import ExecutionCallback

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


def start_passes_at_full_width() -> None:
    """Adds `_RefreshLimits` to the datasets that are made from now on."""
    callbacks = DataContext.get_current().custom_execution_callback_classes
    if _RefreshLimits not in callbacks:
        callbacks.append(_RefreshLimits)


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


def known_count(data: Any) -> int | None:
    """A dataset's rows if its plan knows them. `count()` would read the dataset where it does not."""
    return data._meta_count()


def started_by_this_process() -> bool:
    """Whether `ray.init` here started the cluster, rather than joining one that could grow."""
    from ray._private import worker

    return worker._global_node is not None and worker._global_node.is_head()


def upstream_needs(dataset: Any) -> tuple[dict[str, float], dict[str, float]]:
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


def with_own_context(ds: Any) -> Any:
    """The same dataset, with a context that no longer changes along with its parent's and its siblings'."""
    return ds.copy(ds, _deep_copy=True)


def records_rows_seen(data: Any) -> bool:
    """Whether this is a DataIterator that Ray Train checkpoints, to resume in mid-epoch."""
    return getattr(data, "_checkpointer", None) is not None
