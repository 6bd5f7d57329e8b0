"""Cutting the waits in which a pass of Ray Data leaves cores idle."""

import time
from collections import Counter
from typing import Any

import ray
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import (
    get_or_create_autoscaling_coordinator,
)
from ray.data._internal.execution import streaming_executor_state
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces.physical_operator import DataOpTask
from ray.data._internal.stats import get_or_create_stats_actor

from ray_torchsource._ray.compat.feeding import is_gpu_stage

_LIMITS_WAIT_SECONDS = 0.1
_USUAL_STEP_SECONDS = streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S
_GPU_STEP_SECONDS = 0.02  # A GPU can be through all the calls that it was given within the usual one.
_SHORT_STEP_SECONDS = 0.003
_SHORT_STEPS = 4  # For each task, since one that a slow consumer holds up stays for long.
_STEPS_PER_BLOCK = 2
_FEW_TASKS = 16  # With more, some task is always ending, and the driver would never rest.


class RefreshLimits(ExecutionCallback):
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


class ShortenSteps(ExecutionCallback):
    """Each step of Ray's executor waits for all tasks, or for a tenth of a second. That idles cores twice.

    An ended task's core is freed only some steps later. And a task stops once two of its blocks wait for the
    executor, so quick blocks need quick steps.
    """

    def __init__(self) -> None:
        self._steps: Counter[DataOpTask] = Counter()
        self._began = time.monotonic()

    def on_execution_step(self, executor: Any) -> None:
        tasks = [task for op in executor._topology for task in op.get_active_tasks()]
        few = tasks if len(tasks) <= _FEW_TASKS else []
        ended = (task for task in few if isinstance(task, DataOpTask) and _has_ended(task))
        self._steps = Counter({task: self._steps[task] + 1 for task in ended})
        step = _USUAL_STEP_SECONDS
        if any(map(is_gpu_stage, executor._topology)):
            step = _GPU_STEP_SECONDS
        if few:
            step = min(step, self._seconds_per_block(executor) / _STEPS_PER_BLOCK)
        if any(steps <= _SHORT_STEPS for steps in self._steps.values()):
            step = _SHORT_STEP_SECONDS
        _set_step(max(step, _SHORT_STEP_SECONDS))

    def _seconds_per_block(self, executor: Any) -> float:
        """In this pass so far. The block that is being made counts, so the first steps are short as well."""
        blocks = sum(op._metrics.num_task_outputs_generated for op in executor._topology)
        return (time.monotonic() - self._began) / (blocks + 1)

    def after_execution_succeeds(self, executor: Any) -> None:
        _set_step(_USUAL_STEP_SECONDS)

    def after_execution_fails(self, executor: Any, error: Exception) -> None:
        _set_step(_USUAL_STEP_SECONDS)


def _has_ended(task: DataOpTask) -> bool:
    return task.get_waitable()._stream_exhausted()


def _set_step(seconds: float) -> None:
    streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = seconds


def start_ray_datas_actors() -> None:
    """Every pass needs these two, and would else wait for them to import Ray Data."""
    get_or_create_autoscaling_coordinator()
    get_or_create_stats_actor()


def warm_ray_datas_actors() -> ray.ObjectRef:
    """The coordinator loads the autoscaler's client on first use. Until then, a pass runs one task."""
    return get_or_create_autoscaling_coordinator()._tick.remote()
