"""Steering a running pass of Ray Data, and mending its faults."""

import logging
import os
import tempfile
import threading
import traceback
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, Dataset, ReadTask
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces.physical_operator import DataOpTask
from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator
from ray.data._internal.execution.operators.map_transformer import BatchMapTransformFn, MapTransformer
from ray.data._internal.logical.interfaces import Rule
from ray.data._internal.logical.optimizers import get_logical_ruleset, get_physical_ruleset
from ray.data._internal.logical.rules import FuseOperators
from ray.exceptions import RayError, RayTaskError
from ray.util.debug import log_once

from ray_torchsource._ray.compat.errors import made_brief
from ray_torchsource._ray.compat.feeding import FeedGpus
from ray_torchsource._ray.compat.pace import RefreshLimits, ShortenSteps
from ray_torchsource._ray.compat.plans import has_a_stage_of_ours, note_if_held_by_write
from ray_torchsource._ray.compat.processes import take_notes, task_attempt
from ray_torchsource._ray.compat.replays import forget_replays, replays_checked
from ray_torchsource._ray.compat.restarts import MakeRoomForRestarts
from ray_torchsource._ray.notes import in_worker, note

# A dataset's last `map_batches` stages may have names that begin so. The tables that they yield are then
# never cut, and are joined only where their schemas are equal. Ray would cast them to common types.
AS_YIELDED = "Whole job:"
# A stage with this in its name has each table that it yields passed on at once, as a block of its own.
AS_CUT = "cut for GPUs"
_JOINED_ROWS = 1024
_JOINED_BYTES = 32 * 2**20
_COPIED_BYTES = 2**20
_SPLIT_BY_POSITION = "ray_torchsource_split_by_position"
_AT_ONCE = "ray_torchsource_at_once"
_PASS = "ray_torchsource_pass"
_WATCHED = "ray_torchsource_watched"
_STDERR = threading.Lock()
_rays_apply_transform = MapTransformer.apply_transform


class _WatchOurDatasets(Rule):
    """Adds our callbacks to a dataset that has a stage of ours, as Ray plans a pass over it.

    It cannot be done sooner, since a datasource never sees its dataset's context in time.
    """

    def apply(self, plan: Any) -> Any:
        if has_a_stage_of_ours(plan):
            note_if_held_by_write(plan)
            plan.context.set_config(_WATCHED, _Watched())
            callbacks = plan.context.custom_execution_callback_classes
            for callback in (
                RefreshLimits,
                ShortenSteps,
                FeedGpus,
                MakeRoomForRestarts,
                _RaiseLostErrors,
                _NamePass,
                _FindRandomSplits,
            ):
                if callback not in callbacks:
                    callbacks.append(callback)
        return plan


class _StartActorsQuietly(Rule):
    """For the pools of a dataset that has a stage of ours, once Ray has fused what it will."""

    @classmethod
    def dependencies(cls) -> list[type[Rule]]:
        return [FuseOperators]

    def apply(self, plan: Any) -> Any:
        if _is_watched(plan.context):
            for op in plan.dag.post_order_iter():
                if isinstance(op, ActorPoolMapOperator):
                    op._actor_pool._create_actor_fn = partial(_start_actor, op)
        return plan


# On import, since `streaming_split` plans in another process, which imports this as it loads our stages.
# Neither rule changes any other dataset.
get_logical_ruleset().add(_WatchOurDatasets)
get_physical_ruleset().add(_StartActorsQuietly)


class _Watched:
    """A mark in a dataset's context. A worker loads that context for each task, and so gets our wrapper."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _wrap_tasks, ()


def _wrap_tasks() -> _Watched:
    if in_worker():
        MapTransformer.apply_transform = _apply_transform
    return _Watched()


def _is_watched(context: DataContext) -> bool:
    return context.get_config(_WATCHED, None) is not None


def delivering_at_once(tasks: list[ReadTask], *, if_fused: bool) -> list[ReadTask]:
    """Ray would hold a task's blocks back until there are 128 MiB of them. A fused stage may need that
    shaping, since it also cuts large blocks.
    """
    for task in tasks:
        task.delivers_at_once_if_fused = if_fused
    return tasks


def deliver_at_once(context: DataContext) -> None:
    """As `delivering_at_once`, for every stage of a dataset."""
    context.set_config(_AT_ONCE, True)


def stop_execution(data: Dataset) -> None:
    """Ends a pass that is running. Ray would go on with it until the dataset is collected."""
    if data._current_executor is not None:
        data._current_executor.shutdown(force=True)


def _apply_transform(self: MapTransformer, blocks: Iterable[Any], ctx: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands around all that one task of a watched dataset does, whichever stages are fused into it."""
    if not _is_watched(DataContext.get_current()):  # The worker has gone on to another dataset.
        MapTransformer.apply_transform = _rays_apply_transform
        return _rays_apply_transform(self, blocks, ctx, *args, **kwargs)
    first = list(islice(blocks := iter(blocks), 1))
    steps, if_fused = self.get_transform_fns(), getattr(first and first[0], "delivers_at_once_if_fused", None)
    is_bare_read = if_fused is not None and len(steps) == 1
    is_cut = AS_CUT in ctx.op_name
    if if_fused or is_bare_read or is_cut or DataContext.get_current().get_config(_AT_ONCE, False):
        for step in steps:
            _hold_nothing_back(step)
    as_yielded = steps[len(steps) - ctx.op_name.count(AS_YIELDED) :]
    for step in as_yielded:
        step._post_process = _joined_where_alike if step is steps[-1] else iter
    if as_yielded and as_yielded[0]._batch_size is not None:
        as_yielded[0]._pre_process = _joined_where_alike
    if is_cut:
        steps[-1]._post_process = iter
    outputs = replays_checked(_rays_apply_transform(self, chain(first, blocks), ctx, *args, **kwargs))
    task, attempt = task_attempt()
    return _errors_kept(outputs, task) if attempt else outputs


def _hold_nothing_back(step: Any) -> None:
    """Has a step pass on its output for each block. Steps on rows or small batches still join theirs."""
    if not isinstance(step, BatchMapTransformFn):
        step._disable_block_shaping = True
    elif step._batch_size is None:
        step._post_process = partial(_shaped_one_by_one, step)


def _shaped_one_by_one(step: Any, batches: Iterable[Any]) -> Iterator[Any]:
    """Ray still makes each batch a block, and cuts one that is too large."""
    for batch in batches:
        yield from step._shape_blocks(iter([batch]))


def _joined_where_alike(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Fewer and larger blocks, since a task that has sent a few waits for the executor's next step."""
    held: list[pa.Table] = []
    for table in tables:
        if held and table.schema != held[0].schema:
            yield _joined(held)
            held = []
        held.append(table)
        if sum(map(len, held)) >= _JOINED_ROWS or sum(each.nbytes for each in held) >= _JOINED_BYTES:
            yield _joined(held)
            held = []
    if held:
        yield _joined(held)


def _joined(tables: list[pa.Table]) -> pa.Table:
    """Ray takes long to send many small chunks, and copying large ones would take longer."""
    table = pa.concat_tables(tables)
    return table.combine_chunks() if table.nbytes < _COPIED_BYTES else table


def _errors_kept(outputs: Iterable[Any], task: str) -> Iterator[Any]:
    note(f"task:{task}:error", None)  # `retried_map_errors` runs a task again within one attempt.
    try:
        yield from outputs
    except Exception as error:
        note(f"task:{task}:error", RayTaskError("retried task", traceback.format_exc(), error).to_bytes())
        raise


def _start_actor(op: ActorPoolMapOperator, *args: Any, **kwargs: Any) -> Any:
    """Ray's core prints an error about each actor that Ray Data starts, though the dataset keeps its
    arguments alive. It is written straight to stderr, so that is filtered for the moment that this takes.
    """
    with _STDERR, tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            return op._start_actor(*args, **kwargs)
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if b"has constructor arguments in the object" not in line)


class _RaiseLostErrors(ExecutionCallback):
    """Ray sends an error in the place of a task's next block, and drops what a retry sends for a place
    that the first try filled. So a retry that fails early would end as a success, short of rows.
    """

    def __init__(self) -> None:
        self._running: dict[str, DataOpTask] = {}
        self._started: set[str] = set()

    def on_execution_step(self, executor: Any) -> None:
        tasks = (task for op in executor._topology for task in op.get_active_tasks())
        before = self._running
        self._running = {task.get_task_id().hex(): task for task in tasks if isinstance(task, DataOpTask)}
        self._started.update(self._running)
        if ended := before.keys() - self._running.keys():
            for task, kept in take_notes(ended):
                if getattr(before[task], "task_error", None) is None:
                    raise RayError.from_bytes(kept).as_instanceof_cause()

    def after_execution_succeeds(self, executor: Any) -> None:
        if ray.is_initialized():
            forget_replays(self._started)

    def after_execution_fails(self, executor: Any, error: Exception) -> None:
        self.after_execution_succeeds(executor)
        for _, kept in take_notes(self._running.keys()) if ray.is_initialized() else ():
            # If the first try died between a block and its metadata, Ray only finds the error missing.
            if type(error) is AssertionError:
                error.args = (f"A retried task failed, and Ray lost its error:\n{RayError.from_bytes(kept)}",)
        made_brief(error)


class _NamePass(ExecutionCallback):
    """Gives each pass an id that its tasks can read. Ray's own count leaves out writes and `materialize`."""

    def before_execution_starts(self, executor: Any) -> None:
        pass_id = uuid.uuid4().hex
        for op in executor._topology:
            op.data_context.set_config(_PASS, pass_id)


def current_pass() -> str:
    """The id of the pass that this task belongs to."""
    return DataContext.get_current().get_config(_PASS, "")


class _FindRandomSplits(ExecutionCallback):
    """`streaming_train_test_split` deals rows by their position, anew in each pass."""

    def before_execution_starts(self, executor: Any) -> None:
        steps = [step for op in executor._topology for step in op._logical_operators]
        names = [getattr(getattr(step, "fn", None), "__qualname__", "") for step in steps]
        is_split = "Dataset.streaming_train_test_split.<locals>.random_split" in names
        for op in executor._topology:
            op.data_context.set_config(_SPLIT_BY_POSITION, is_split)
            for step in op._logical_operators if is_split else ():
                if callback := getattr(getattr(step, "datasource", None), "_on_split_by_position", None):
                    callback(on_actors=isinstance(op, ActorPoolMapOperator))


def is_split_by_position() -> bool:
    """Whether a later stage of this task's pass deals rows by their position."""
    return in_worker() and DataContext.get_current().get_config(_SPLIT_BY_POSITION, False)


@contextmanager
def only_warnings() -> Iterator[None]:
    """Keeps Ray Data to warnings. Its errors are tracebacks of an exception that it then raises."""
    log_once("ray_data_progress_manager_disabled")  # Else it warns that its bars are off.
    consoles = [handler for handler in logging.getLogger("ray.data").handlers if handler.name == "console"]

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno == logging.WARNING and not record.exc_info

    for console in consoles:
        console.addFilter(is_warning)
    try:
        yield
    finally:
        for console in consoles:
            console.removeFilter(is_warning)
