"""A Ray cluster on separate hosts, beside an S3 server."""

import itertools
import logging
import os
import secrets
import subprocess
import sys
import time

from devtools.s3 import S3
from release_tests import node
from release_tests.namespaces import HEAD, Host
from release_tests.steps import NODE_DISCOVERY_SECONDS

STORE_NUMBER = 2  # The last part of its address.
# A node gives up if its agent is slow to start, as it is while many others start on the same cores.
_STARTING_AT_ONCE = 2


class Cluster:
    """This process is the driver, on the head. Make it after `become_head`, and before importing Ray.

    Attributes:
        s3: The store.
        hosts: The worker hosts that are in the cluster now.
    """

    def __init__(self, s3: S3) -> None:
        self.s3 = s3
        self.hosts: list[Host] = []
        self._numbers = itertools.count(STORE_NUMBER + 1)
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        head = subprocess.Popen(_node_command(HEAD), stdout=subprocess.PIPE)
        _wait_until_ready(head)
        _connect()

    def resize(self, count: int) -> None:
        """Starts or ends worker hosts until there are `count`, and Ray Data knows of them."""
        had_hosts = bool(self.hosts)
        if len(self.hosts) == count:
            return
        while len(self.hosts) > count:
            self.remove(self.hosts[-1])
        while len(self.hosts) < count:
            self.add(min(_STARTING_AT_ONCE, count - len(self.hosts)))
        if had_hosts:
            time.sleep(NODE_DISCOVERY_SECONDS)

    def add(self, count: int) -> list[Host]:
        """Starts so many worker hosts, and returns once they have joined."""
        numbers = itertools.islice(self._numbers, count)
        hosts = [Host(f"host{number}", number) for number in numbers]
        nodes = [host.start(_node_command(host.address), stdout=subprocess.PIPE) for host in hosts]
        for started in nodes:
            _wait_until_ready(started)
        self.hosts += hosts
        self._wait_until_ray_agrees()
        return hosts

    def remove(self, host: Host) -> None:
        """Ends a host, if it still runs, and returns once Ray has given it up."""
        host.kill()
        self.hosts.remove(host)
        self._wait_until_ray_agrees()

    def _wait_until_ray_agrees(self) -> None:
        import ray

        addresses = {HEAD, *(host.address for host in self.hosts)}
        while {one["NodeManagerAddress"] for one in ray.nodes() if one["Alive"]} != addresses:
            time.sleep(0.2)


def _node_command(address: str) -> list[str]:
    return [sys.executable, "-m", node.__name__, address]


def _wait_until_ready(started: subprocess.Popen) -> None:
    if b"ready\n" not in iter(started.stdout.readline, b""):
        raise RuntimeError(f"A Ray node did not start: {started.args[-1]}.")


def _connect() -> None:
    """In the way that a job does when it finds RAY_ADDRESS."""
    os.environ["RAY_ADDRESS"] = f"{HEAD}:{node.PORT}"
    import ray.data

    from ray_torchsource._ray.session import ensure_ray

    ensure_ray()
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.WARNING)
