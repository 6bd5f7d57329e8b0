"""Finding a Ray head, or starting one sooner. This is outside `compat`, whose import loads Ray Data."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import services
from ray._private.node import Node

_RAYLET_SECONDS = 10  # After these, Ray's own wait takes over.
_LOWEST_PRIORITY = 19


def running_cluster() -> str | None:
    """The address of the cluster that `ray start` last made on this machine, if that is still running.

    Its note outlives a crash or a reboot, and Ray would then try for minutes to reach it.
    """
    address = services.find_bootstrap_address(None)
    if not address:
        return None
    services.find_gcs_addresses.cache_clear()
    ports = {running.rpartition(":")[2] for running in services.find_gcs_addresses()}
    return address if address.rpartition(":")[2] in ports else None


@contextmanager
def quick_head(meanwhile: Callable[[], object]) -> Iterator[None]:
    """For a `ray.init` without the dashboard. If it starts a head, `meanwhile` runs while that comes up."""
    start_api_server, start_raylet = Node.start_api_server, Node.start_raylet

    def leave_out(node: Node, **options: Any) -> None:
        """Ray would wait a second for a server that only gathers usage statistics, and never sends them."""
        node._webui_url = ""

    def start_and_work(node: Node, *arguments: Any, **options: Any) -> None:
        _lower_autoscalers_priority(node)
        start_raylet(node, *arguments, **options)
        _stop_autoscaler_first(node)
        meanwhile()
        _wait_for_raylet(node)

    Node.start_api_server, Node.start_raylet = leave_out, start_and_work
    try:
        yield
    finally:
        Node.start_api_server, Node.start_raylet = start_api_server, start_raylet


def _wait_for_raylet(node: Node) -> None:
    """Ray itself looks only once a second."""
    deadline = time.monotonic() + _RAYLET_SECONDS
    while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
        time.sleep(0.02)


def _lower_autoscalers_priority(node: Node) -> None:
    """On one machine it only warns of requests that cannot be met, which an idle core has time for."""
    for autoscaler in node.all_processes.get("monitor", ()):
        os.setpriority(os.PRIO_PROCESS, autoscaler.process.pid, _LOWEST_PRIORITY)


def _stop_autoscaler_first(node: Node) -> None:
    """Stopped after the cluster's store, it would try for a second to reach that."""
    kill_all = node.kill_all_processes

    def kill(*arguments: Any, **options: Any) -> None:
        node.kill_monitor(check_alive=False)
        kill_all(*arguments, **options)

    node.kill_all_processes = kill
