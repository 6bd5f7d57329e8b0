"""Keeping each actor of a GPU stage at work. Ray's own rules for a pool suit actors that start quickly."""

import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

from ray.data import DataContext
from ray.data._internal.execution.bundle_queue import FIFOBundleQueue
from ray.data._internal.execution.execution_callback import ExecutionCallback

# One call is on the GPU, the scorer reads up to two ahead, and the fourth is on its way.
CALLS_PER_GPU_ACTOR = 4
IDLE_POOL_SECONDS = 30
_IS_GPU_STAGE = "_is_gpu_stage_of_ray_torchsource"
_ENOUGH = "_enough_for_ray_torchsource"
_INTERLEAVED = "ray_torchsource_interleaved"


class Enough(NamedTuple):
    """Small blocks are joined for a call until they have these rows, or these bytes."""

    rows: int
    nbytes: float


def mark_as_gpu_stage(actor_class: type) -> None:
    """Its actors must take `CALLS_PER_GPU_ACTOR` calls at once."""
    setattr(actor_class, _IS_GPU_STAGE, True)


def join_blocks_until(fn: Any, enough: Enough) -> None:
    """For a stage with a `batch_size`. Ray would gather that many rows for a call, whatever their bytes."""
    setattr(fn, _ENOUGH, enough)


def interleave_read_tasks(context: DataContext) -> None:
    """For a read and a GPU stage in order: only each read task's own blocks then keep their order.

    Otherwise the GPUs would get the first task's blocks alone, until it has ended.
    """
    context.set_config(_INTERLEAVED, True)


def is_gpu_stage(op: Any) -> bool:
    return _mark_of(op, _IS_GPU_STAGE) is not None


def _mark_of(op: Any, name: str) -> Any:
    """The mark on the function of an operator's last stage, or None."""
    if not op._logical_operators:
        return None
    return getattr(getattr(op._logical_operators[-1], "fn", None), name, None)


class FeedGpus(ExecutionCallback):
    """Applies the marks to a pass."""

    def before_execution_starts(self, executor: Any) -> None:
        operators = list(executor._topology)
        on_gpus = [op for op in operators if op.min_scheduling_resources().gpu]
        self._pools = [_GpuPool(op, is_alone=on_gpus == [op]) for op in operators if is_gpu_stage(op)]
        for op in operators:
            if (enough := _mark_of(op, _ENOUGH)) is not None:
                _join_until(op, enough)
            if is_gpu_stage(op) and op.data_context.get_config(_INTERLEAVED, False):
                (read,) = op.input_dependencies
                read._output_queue = FIFOBundleQueue()

    def on_execution_step(self, executor: Any) -> None:
        for pool in self._pools:
            pool.deepen()


def _join_until(op: Any, enough: Enough) -> None:
    bundler = op._block_ref_bundler

    def is_ready(*_: Any, **__: Any) -> bool:
        held = bundler._pending_bundles
        rows = sum(bundle.num_rows() or 0 for bundle in held)
        nbytes = sum(bundle.size_bytes() for bundle in held)
        return rows >= enough.rows or (rows > 0 and nbytes >= enough.nbytes)

    bundler._strategy.can_build_ready_bundle = is_ready


class _GpuPool:
    """Steers one pool. With `is_alone`, no other stage of its pass wants a GPU."""

    def __init__(self, op: Any, *, is_alone: bool) -> None:
        self._op = op
        self._pool = op._actor_pool
        self._rays_scale = self._pool.scale
        self._too_large_since: float | None = None
        # A block goes to the actor with the least work, even where one on its own node has room.
        op._actor_locality_enabled = False
        self._pool.get_pool_util = self._utilization
        self._let_each_take(1)
        if is_alone:
            self._pool.scale = self._scale

    def deepen(self) -> None:
        """Lets each actor queue one more call for each round that has ended.

        Otherwise the first actor that is up would take all the blocks of a small job.
        """
        rounds = self._op.metrics.num_tasks_finished // self._pool.initial_size()
        self._let_each_take(min(1 + rounds, CALLS_PER_GPU_ACTOR))

    def _let_each_take(self, calls: int) -> None:
        self._pool._config = replace(self._pool._config, max_tasks_in_flight_per_actor=calls)

    def _utilization(self) -> float:
        """Ray adds an actor at 1.75, and ends one at 0.5. So a free GPU gets one once each has a call."""
        if not self._pool.current_size():
            return math.inf
        return 2 * self._pool.num_tasks_in_flight() / self._pool.current_size()

    def _scale(self, request: Any) -> int | None:
        """Ray ends an actor as soon as blocks are late, and the next must load the model again."""
        if request.delta >= 0 or request.force:
            self._too_large_since = None
            return self._rays_scale(request)
        if self._too_large_since is None:
            self._too_large_since = time.monotonic()
        if time.monotonic() - self._too_large_since < IDLE_POOL_SECONDS:
            return 0
        return self._rays_scale(request)
