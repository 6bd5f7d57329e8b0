"""Starting or joining Ray, and plain tasks on it. Nothing here imports `ray.data`, which takes seconds."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import ray

Item = TypeVar("Item")
Result = TypeVar("Result")


def ensure_ray() -> None:
    if not ray.is_initialized():
        ray.init(ignore_reinit_error=True)


@contextmanager
def ray_for_a_command(**options: Any) -> Iterator[bool]:
    """Joins the cluster at RAY_ADDRESS or starts a local Ray, unless Ray is running. Yields if it did."""
    if ray.is_initialized():
        yield False
        return
    # With no address, Ray would join whichever cluster last ran on this machine.
    address = os.environ.get("RAY_ADDRESS") or "local"
    ray.init(address, include_dashboard=False, logging_level=logging.WARNING, **options)
    try:
        yield True
    finally:
        # Now, since Ray relays its workers' output to stdout until it stops.
        ray.shutdown()


def cluster_cpus() -> int:
    return max(1, int(ray.cluster_resources().get("CPU", 1)))


def map_in_order(fn: Callable[[Item], Result], items: Iterable[Item], most: int | None) -> Iterator[Result]:
    """`map` in one-CPU tasks, of which `most` run at once."""
    call, shared = ray.remote(num_cpus=1)(_call), ray.put(fn)
    waiting: deque[ray.ObjectRef] = deque()
    running: list[ray.ObjectRef] = []
    limit = 0
    for number, item in enumerate(items):
        if number % 256 == 0:
            # Two tasks for each CPU keep all busy, and ask a cluster that scales for more.
            limit = most or 2 * cluster_cpus()
        while len(running) >= limit:
            _, running = ray.wait(running)
        running.append(call.remote(shared, item))
        waiting.append(running[-1])
        while waiting and (waiting[0] not in running or len(waiting) > 4 * limit):
            yield ray.get(waiting.popleft())
    while waiting:
        yield ray.get(waiting.popleft())


def _call(fn: Callable[[Item], Result], item: Item) -> Result:
    return fn(item)
