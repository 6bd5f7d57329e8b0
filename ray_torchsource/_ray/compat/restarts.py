"""Freeing a GPU for an actor whose node was lost.

Ray runs an actor's unfinished calls again only on that same actor, once it has restarted. If the pool's other
actors hold every GPU that is left, it cannot, and every later row of an ordered pass waits for those calls.
"""

import time
from typing import Any

import ray
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator

_SECONDS_BETWEEN_CHECKS = 1.0
_TOLERANCE = 1e-6  # For sums of fractions of a GPU.


class MakeRoomForRestarts(ExecutionCallback):
    """While an actor restarts, ends sound ones until all that remain fit on the cluster's GPUs."""

    def before_execution_starts(self, executor: Any) -> None:
        on_actors = [op for op in executor._topology if isinstance(op, ActorPoolMapOperator)]
        self._pools = [_Pool(op) for op in on_actors if op.min_scheduling_resources().gpu]
        self._next_check = 0.0

    def on_execution_step(self, executor: Any) -> None:
        restarting = [pool for pool in self._pools if pool.is_restarting()]
        if not restarting or time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        gpus = ray.cluster_resources().get("GPU", 0)
        for pool in restarting:
            while sum(each.gpus() for each in self._pools) > gpus + _TOLERANCE:
                if not pool.give_up_an_actor():
                    break


class _Pool:
    def __init__(self, op: ActorPoolMapOperator) -> None:
        self._gpus_per_actor = op.min_scheduling_resources().gpu
        self._pool = op._actor_pool
        self._rays_scale = self._pool.scale
        self._rays_on_task_completed = self._pool.on_task_completed
        self._pool.scale = self._scale
        self._pool.on_task_completed = self._on_task_completed

    def is_restarting(self) -> bool:
        return self._pool.num_restarting_actors() > 0

    def gpus(self) -> float:
        """Those that its actors hold or wait for."""
        return self._pool.current_size() * self._gpus_per_actor

    def give_up_an_actor(self) -> bool:
        """One that has yet to start, or else the sound one with the least work. Says if there was one."""
        if self._pool._try_remove_pending_actor():
            return True
        states = self._pool._running_actors
        sound = [actor for actor, state in states.items() if not state.is_restarting]
        if not sound:
            return False
        # It gets no more calls, and ends once it has answered those that it has.
        self._pool._release_running_actor(min(sound, key=lambda actor: states[actor].num_tasks_in_flight))
        return True

    def _scale(self, request: Any) -> int | None:
        """A new actor could take the GPU that was freed."""
        if request.delta > 0 and self.is_restarting():
            return 0
        return self._rays_scale(request)

    def _on_task_completed(self, actor: Any) -> None:
        """Ray 2.58 expects no answer from an actor that was given up."""
        if actor in self._pool._running_actors:
            self._rays_on_task_completed(actor)
