"""Every use of a Ray internal. tests/_ray/test_compat.py pins each."""

import logging
import os
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from typing import Any

import ray
from ray._private import auto_init_hook
from ray.data import DataContext, Dataset, Datasource, ReadTask
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import (
    get_or_create_autoscaling_coordinator,
)
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces.physical_operator import DataOpTask
from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator
from ray.data._internal.execution.operators.map_transformer import MapTransformer
from ray.data._internal.logical.interfaces import Rule
from ray.data._internal.logical.operators import Read, Write
from ray.data._internal.logical.optimizers import get_logical_ruleset
from ray.data._internal.stats import get_or_create_stats_actor
from ray.data.iterator import _IterableFromIterator
from ray.data.preprocessor import Preprocessor
from ray.data.preprocessors import Chain
from ray.exceptions import RayError, RayTaskError, UserCodeException
from ray.experimental import internal_kv

from ray_torchsource._core.errors import SampleError
from ray_torchsource._core.held import is_users_file
from ray_torchsource._core.storage import redact

_NOTES = "ray_torchsource"
_SPLIT_BY_POSITION = "ray_torchsource_split_by_position"
_HELD_BY_WRITE = "ray_torchsource_held_by_write"
_AT_ONCE = "ray_torchsource_at_once"
_FRAMES = 3
_STDERR = threading.Lock()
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
    """Mends faults of Ray's executor, for the datasets that have or copy `context`."""
    callbacks = context.custom_execution_callback_classes
    ours = _RefreshLimits, _RaiseLostErrors, _FindRandomSplits
    callbacks += [callback for callback in ours if callback not in callbacks]


def when_ray_starts_itself(start: Callable[[], object]) -> None:
    """Replaces the bare `ray.init()` of `read_datasource`, and lets a user call `ray.init` first."""

    def auto_init() -> None:
        if auto_init_hook.enable_auto_connect and not ray.is_initialized():
            with auto_init_hook.auto_init_lock:
                start()

    auto_init_hook.auto_init_ray = auto_init


def in_worker() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE


def task_attempt() -> tuple[str, int]:
    """The running task's id, which a retry keeps, and how many attempts came before this one."""
    if not in_worker():
        return "", 0
    context = ray.get_runtime_context()
    return context.get_task_id() or "", context.worker.core_worker.get_current_task_attempt_number()


@cache
def process_start_time() -> float:
    import psutil  # Ray bundles it.

    return psutil.Process().create_time()


def recall(key: str) -> bytes | None:
    """A note in the cluster's store. One named `task:ID:...` goes when that Ray Data task ends."""
    return internal_kv._internal_kv_get(key, namespace=_NOTES) if ray.is_initialized() else None


def note(key: str, value: bytes | None) -> None:
    if ray.is_initialized() and value is None:
        internal_kv._internal_kv_del(key, namespace=_NOTES)
    elif ray.is_initialized():
        internal_kv._internal_kv_put(key, value, namespace=_NOTES)


def _users_error(text: str, error: Exception) -> Exception:
    """`error` as one of the user's. Ray logs any other as a fault of its own, twice and at full length."""
    try:
        kind: Any = type(type(error).__name__, (type(error), UserCodeException), {"__reduce__": _reduce})
        marked = kind.__new__(kind)
    except TypeError:  # Some classes cannot be derived from.
        return error
    marked.args = error.args
    vars(marked).update(vars(error), _brief=(text, error))
    return marked


def _reduce(marked: Any) -> tuple[Any, ...]:
    return _users_error, marked._brief


@contextmanager
def blaming_the_data() -> Iterator[None]:
    """Goes around a read, so that Ray reports its error once, and with the user's frames alone."""
    try:
        yield
    except Exception as error:
        if not in_worker() or isinstance(error, RayError):
            raise
        raise _as_users(error) from error


def _as_users(error: Exception) -> Exception:
    origin = error.__cause__ if isinstance(error, SampleError) and error.__cause__ else error
    frames = traceback.extract_tb(origin.__traceback__)
    own = [frame for frame in frames if is_users_file(frame.filename)][-_FRAMES:]
    own = own or [frame for frame in frames[-1:] if "/ray_torchsource/" not in frame.filename]
    text = "".join([*traceback.format_list(own), *traceback.format_exception_only(error)])
    return _users_error(redact(text).rstrip(), error)


def made_brief(error: Exception) -> Exception:
    """Gives an error from `blaming_the_data` its short text, in place of the worker's whole traceback."""
    if isinstance(error, RayTaskError) and (brief := getattr(error.cause, "_brief", None)):
        error.traceback_str, error.__traceback__ = brief[0], None
        if type(error) is not RayTaskError:  # Ray made this class for this one error.
            kind: Any = type(error)
            kind.__str__, error.__notes__ = lambda _: f"\n{brief[0]}", []
    return error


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


def _apply_transform(self: MapTransformer, blocks: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    """Stands around all that one task of a watched dataset does, whichever stages are fused into it."""
    if _RaiseLostErrors not in DataContext.get_current().custom_execution_callback_classes:
        return _rays_apply_transform(self, blocks, *args, **kwargs)
    first = list(islice(blocks := iter(blocks), 1))
    steps, if_fused = self.get_transform_fns(), getattr(first and first[0], "delivers_at_once_if_fused", None)
    is_bare_read = if_fused is not None and len(steps) == 1
    if if_fused or is_bare_read or DataContext.get_current().get_config(_AT_ONCE, False):
        for step in steps:
            step._disable_block_shaping = True
    outputs = _rays_apply_transform(self, chain(first, blocks), *args, **kwargs)
    task, attempt = task_attempt()
    return _errors_kept(outputs, task) if attempt else outputs


def _errors_kept(outputs: Iterable[Any], task: str) -> Iterator[Any]:
    note(f"task:{task}:error", None)  # `retried_map_errors` runs a task again within one attempt.
    try:
        yield from outputs
    except Exception as error:
        note(f"task:{task}:error", RayTaskError("retried task", traceback.format_exc(), error).to_bytes())
        raise


def _start_actor(self: ActorPoolMapOperator, *args: Any, **kwargs: Any) -> Any:
    """Ray's core prints an error about each actor that Ray Data starts, though the dataset keeps its
    arguments alive. It is written straight to stderr, so that is filtered for the moment that this takes.
    """
    if _RaiseLostErrors not in self.data_context.custom_execution_callback_classes:
        return _rays_start_actor(self, *args, **kwargs)
    with _STDERR, tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            return _rays_start_actor(self, *args, **kwargs)
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if b"has constructor arguments in the object" not in line)


_rays_start_actor = ActorPoolMapOperator._start_actor
ActorPoolMapOperator._start_actor = _start_actor
# A worker imports this module as it loads a watched dataset's context, and so before it runs the task.
_rays_apply_transform = MapTransformer.apply_transform
MapTransformer.apply_transform = _apply_transform


class _RaiseLostErrors(ExecutionCallback):
    """Ray sends an error in the place of a task's next block, and drops what a retry sends for a place
    that the first try filled. So a retry that fails early would end as a success, short of rows.
    """

    def __init__(self) -> None:
        self._running: dict[str, DataOpTask] = {}

    def on_execution_step(self, executor: Any) -> None:
        tasks = (task for op in executor._topology for task in op.get_active_tasks())
        before = self._running
        self._running = {task.get_task_id().hex(): task for task in tasks if isinstance(task, DataOpTask)}
        if ended := before.keys() - self._running.keys():
            for task, kept in _take_notes(ended):
                if getattr(before[task], "task_error", None) is None:
                    raise RayError.from_bytes(kept).as_instanceof_cause()

    def after_execution_fails(self, executor: Any, error: Exception) -> None:
        if ray.is_initialized():
            _take_notes(self._running.keys())
        made_brief(error)


def _take_notes(tasks: Collection[str]) -> list[tuple[str, bytes]]:
    """Deletes these tasks' notes, and returns the errors among them."""
    errors = []
    for key in map(bytes.decode, internal_kv._internal_kv_list("task:", namespace=_NOTES)):
        if (task := key.split(":")[1]) in tasks:
            if key.endswith(":error") and (kept := recall(key)):
                errors.append((task, kept))
            note(key, None)
    return errors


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


def start_ray_datas_actors() -> None:
    """Every pass needs these two, and would else wait for them to import Ray Data."""
    get_or_create_autoscaling_coordinator()
    get_or_create_stats_actor()


def known_count(data: Dataset) -> int | None:
    """A dataset's rows if its plan knows them. `count()` would read the dataset where it does not."""
    return data._meta_count()


def has_blocks_of(data: Dataset, rows: int) -> bool:
    """Whether a dataset's blocks are known to hold `rows` rows each, or come straight from a read."""
    count, plan = known_count(data), data._logical_plan
    if count is None:
        return isinstance(plan.dag, Read)
    return count >= rows * (plan.initial_num_blocks() or 1)


def started_by_this_process() -> bool:
    """Whether `ray.init` here started the cluster, rather than joining one that could grow."""
    from ray._private import worker

    return worker._global_node is not None and worker._global_node.is_head()


def upstream_needs(dataset: Dataset) -> tuple[dict[str, float], dict[str, float]]:
    """The CPUs and GPUs of the stages that will not fuse into the dataset's last one.

    Returns what their actors hold at the least, and the most that one of their tasks asks for.
    It plans as `Dataset.explain` does, and runs nothing.
    """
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


def may_enlarge_rows(fn: Any) -> None:
    """Marks the function of a stage whose outputs can be many times its inputs."""
    fn.enlarges_rows = True
    if _FindWrites not in list(rules := get_logical_ruleset()):
        rules.add(_FindWrites)


def is_held_by_write(context: DataContext | None) -> bool:
    """Whether a write follows such a stage. Fused with it, the write holds a task's whole output."""
    return context is not None and context.get_config(_HELD_BY_WRITE, False)


class _FindWrites(Rule):
    def apply(self, plan: Any) -> Any:
        functions = (getattr(stage, "fn", None) for stage in plan.dag.post_order_iter())
        held = isinstance(plan.dag, Write) and any(hasattr(fn, "enlarges_rows") for fn in functions)
        plan.context.set_config(_HELD_BY_WRITE, held)
        return plan


def selected_columns(source: Datasource) -> list[str]:
    """The columns that Ray has pushed down into `source`. None of them means all."""
    return list(source._projection_map or ())


def select_columns(source: Datasource, names: Sequence[str]) -> None:
    source._projection_map = {name: name for name in names} or None


def chain_members(members: Chain) -> Sequence[Preprocessor]:
    members.__getstate__()  # It may put off computing its members' statistics until its state is asked for.
    return members.preprocessors


def be_quiet() -> None:
    """Keeps Ray Data to warnings. Its errors are tracebacks of an exception that it then raises."""
    context = DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.addFilter(lambda record: record.levelno == logging.WARNING and not record.exc_info)


def set_passes_done(data: Dataset, passes: int) -> None:
    """Unless Ray's own data checkpoint has said how many there were."""
    data.context._execution_idx = data.context._execution_idx or passes


def datasources(data: Dataset) -> list[Datasource]:
    return [op.datasource for op in data._logical_plan.dag.post_order_iter() if isinstance(op, Read)]


def datasets_to_split(config: Any, names: Iterable[str]) -> list[str]:
    return [name for name in names if config._datasets_to_split == "all" or name in config._datasets_to_split]


def default_execution_options(config: Any, options: dict[str, Any]) -> None:
    """Gives Ray Train's `DataConfig` these options by dataset, unless its user gave some."""
    if getattr(config, "_user_execution_options", options) is None:
        config._user_execution_options = options


def watch_train_worker(on_report: Callable[[Any], None], after_pass: Callable[[str], None]) -> None:
    """Calls `on_report(checkpoint)` before an upload, and `after_pass(name)` as a loop over a shard ends."""
    from ray.train.v2._internal.execution.train_fn_utils import get_train_fn_utils

    utils = get_train_fn_utils()
    rays_report, rays_shard = utils.report, utils.get_dataset_shard

    def report(*args: Any, **kwargs: Any) -> None:
        if kwargs.get("checkpoint") is not None:
            on_report(kwargs["checkpoint"])
        rays_report(*args, **kwargs)

    def get_dataset_shard(info: Any) -> Any:
        shard, name = rays_shard(info), info.dataset_name

        def one_pass(batches: Iterable[Any]) -> Iterator[Any]:
            try:
                yield from batches
            finally:
                after_pass(name)

        def iter_batches(**options: Any) -> Iterable[Any]:
            batches = type(shard)._iter_batches(shard, **options)
            return _IterableFromIterator(lambda: one_pass(batches))

        shard._iter_batches = iter_batches
        return shard

    utils.report, utils.get_dataset_shard = report, get_dataset_shard
