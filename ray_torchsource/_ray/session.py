"""Starting or joining Ray, and plain tasks on it. Nothing here imports `ray.data`, which takes seconds."""

import gc
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import ray

from ray_torchsource._core.collecting import collecting_rarely
from ray_torchsource._core.system import at_fork
from ray_torchsource._core.uris import redact
from ray_torchsource._ray.driver_only import announce_driver
from ray_torchsource._ray.head import quick_head, running_cluster

Item = TypeVar("Item")
Result = TypeVar("Result")

_START_VARIABLES = {
    # The workers of a local Ray inherit it, and then all list a set of file names in one order.
    "PYTHONHASHSEED": "0",
    # A host that loses its link sends no reset, and its tasks are run again only once a ping from this
    # process goes unanswered. By default that takes 5 + 2 minutes. Ray's servers allow one ping a minute.
    "RAY_grpc_client_keepalive_time_ms": "60000",
    "RAY_grpc_client_keepalive_timeout_ms": "20000",
    # Ray frees used blocks once a second. A fast read would fill gigabytes of fresh pages in that time.
    "RAY_free_objects_period_milliseconds": "20",
}


# A forked DataLoader worker that collects its parent's garbage frees Ray objects through the parent's
# socket, after which the parent can hang. So no child looks at what it inherited.
at_fork(after_in_child=lambda: gc.freeze() if ray.is_initialized() else None)


def ensure_ray(meanwhile: Callable[[], object] = lambda: None, **options: Any) -> bool:
    """Makes Ray ready to run the user's code. Says whether it had to connect.

    Unless Ray is running, it joins the cluster at RAY_ADDRESS, or else the one that `ray start` made on this
    machine, or else starts one. `meanwhile` is work that may be done while that starts.
    """
    refuse_ray_client()
    must_connect = not ray.is_initialized()
    if must_connect:
        address = os.environ.get("RAY_ADDRESS") or running_cluster() or "local"
        with _environment_defaults(_START_VARIABLES), quick_head(meanwhile):
            ray.init(address, include_dashboard=False, ignore_reinit_error=True, **options)
    announce_driver()
    return must_connect


def refuse_ray_client() -> None:
    """Ray Data needs its driver on a node of the cluster."""
    address = os.environ.get("RAY_ADDRESS", "")
    if ray.util.client.ray.is_connected():
        how = "This process has connected through Ray Client"
    elif "://" in address and not ray.is_initialized():
        how = f"RAY_ADDRESS is {redact(address)!r}"
    else:
        return
    raise ValueError(
        f"The script must run on a node of the Ray cluster. {how}, which is for reaching it from outside. "
        "Start it with `ray job submit --address http://HEAD:8265 --working-dir . -- python SCRIPT`. To run "
        'a job on this machine instead, pass engine="local".'
    )


@contextmanager
def _environment_defaults(variables: dict[str, str]) -> Iterator[None]:
    """Sets those that the user has not, and takes them back afterwards."""
    unset = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


@contextmanager
def ray_for_a_command(**options: Any) -> Iterator[None]:
    is_ours = ensure_ray(logging_level=logging.WARNING, **options)
    try:
        yield
    finally:
        if is_ours:  # Now, since Ray relays its workers' output to stdout until it stops.
            ray.shutdown()


def cluster_cpus() -> int:
    return max(1, int(ray.cluster_resources().get("CPU", 1)))


def free_resources(cpus: float, seconds: float) -> dict[str, float]:
    """What the cluster has free, as soon as that includes `cpus`, or else after `seconds`.

    Ray goes on counting a task or an actor for a moment after it ends.
    """
    deadline = time.monotonic() + seconds
    while (free := ray.available_resources()).get("CPU", 0) < cpus and time.monotonic() < deadline:
        time.sleep(0.02)
    return free


def first_task(function: Callable[[], Any], **options: Any) -> ray.ObjectRef:
    """Runs `function` in a task whose worker is likely new, and has yet to import what that needs."""
    return _load_and_call.options(**options).remote([ray.put(function)])


@ray.remote
def _load_and_call(stored: list[ray.ObjectRef]) -> Any:
    with collecting_rarely():
        function = ray.get(stored[0])
    return function()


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
