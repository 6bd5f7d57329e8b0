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
