"""Reading and changing a dataset's plan, before it runs."""

from collections.abc import Sequence
from typing import Any

from ray.data import DataContext, Dataset, Datasource
from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator
from ray.data._internal.execution.operators.input_data_buffer import InputDataBuffer
from ray.data._internal.execution.operators.task_pool_map_operator import TaskPoolMapOperator
from ray.data._internal.logical.interfaces import LogicalPlan
from ray.data._internal.logical.operators import Read, Write
from ray.data._internal.logical.optimizers import get_execution_plan
from ray.data.preprocessor import Preprocessor
from ray.data.preprocessors import Chain

_HELD_BY_WRITE = "ray_torchsource_held_by_write"
_OURS = "_is_from_ray_torchsource"


def passes_done(context: DataContext | None) -> int:
    """How often this dataset has been iterated. Ray's own shuffles take their epoch from the same count."""
    return 0 if context is None else int(context._execution_idx)


def size_for_task_count(tasks: int) -> int:
    """The size estimate for which Ray's automatic parallelism is `tasks`, or its floor of twice the CPUs."""
    context = DataContext.get_current()
    if tasks <= context.read_op_min_num_blocks or context.target_max_block_size is None:
        return int(tasks * min(context.target_min_block_size, context.target_max_block_size or 2**63))
    return int(tasks * context.target_max_block_size)


def known_count(data: Dataset) -> int | None:
    """A dataset's rows if its plan knows them. `count()` would read the dataset where it does not."""
    return data._meta_count()


def has_blocks_of(data: Dataset, rows: int) -> bool:
    """Whether a dataset's blocks are known to hold `rows` rows each, or come straight from a read."""
    count, plan = known_count(data), data._logical_plan
    if count is None:
        return isinstance(plan.dag, Read)
    return count >= rows * (plan.initial_num_blocks() or 1)


def upstream_needs(dataset: Dataset) -> tuple[dict[str, float], dict[str, float]]:
    """The CPUs and GPUs of the stages that will not fuse into the dataset's last one.

    Returns what their actors hold at the least, and the most that one of their tasks asks for.
    It plans as `Dataset.explain` does, and runs nothing.
    """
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


def mark_as_ours(source_or_fn: Any) -> None:
    """Marks a datasource or a stage's function, so that every pass that runs it gets our callbacks."""
    setattr(source_or_fn, _OURS, True)


def has_a_stage_of_ours(plan: Any) -> bool:
    for stage in plan.dag.post_order_iter():
        source_or_fn = stage.datasource if isinstance(stage, Read) else getattr(stage, "fn", None)
        if hasattr(source_or_fn, _OURS):
            return True
    return False


def map_tables(data: Dataset, fn: Any, *, batch_size: int | None, **options: Any) -> Dataset:
    """`map_batches` on Arrow tables. The public one refuses a GPU stage that takes whole blocks."""
    mark_as_ours(fn)
    return data.map_batches_internal(fn, batch_size=batch_size, batch_format="pyarrow", **options)


def may_enlarge_rows(fn: Any) -> None:
    """Marks the function of a stage whose outputs can be many times its inputs."""
    fn.enlarges_rows = True


def is_held_by_write(context: DataContext | None) -> bool:
    """Whether a write follows such a stage. Fused with it, the write holds a task's whole output."""
    return context is not None and context.get_config(_HELD_BY_WRITE, False)


def note_if_held_by_write(plan: Any) -> None:
    """Leaves the answer to `is_held_by_write` in the plan's context."""
    functions = (getattr(stage, "fn", None) for stage in plan.dag.post_order_iter())
    held = isinstance(plan.dag, Write) and any(hasattr(fn, "enlarges_rows") for fn in functions)
    plan.context.set_config(_HELD_BY_WRITE, held)


def selected_columns(source: Datasource) -> list[str]:
    """The columns that Ray has pushed down into `source`. None of them means all."""
    return list(source._projection_map or ())


def select_columns(source: Datasource, names: Sequence[str]) -> None:
    source._projection_map = {name: name for name in names} or None


def chain_members(members: Chain) -> Sequence[Preprocessor]:
    members.__getstate__()  # It may put off computing its members' statistics until its state is asked for.
    return members.preprocessors


def datasources(data: Dataset) -> list[Datasource]:
    return [op.datasource for op in data._logical_plan.dag.post_order_iter() if isinstance(op, Read)]
