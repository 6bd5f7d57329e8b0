"""One Ray actor that runs a job's servers."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_torchsource.monitor.server import JobServer


class JobHost:
    """The actor. Ray shows this name beside the lines that it logs."""

    def __init__(self, servers: dict[str, JobServer]) -> None:
        self._servers = servers

    def add(self, name: str, server: JobServer) -> None:
        self._servers[name] = server

    def handle(self, name: str, message: Any) -> Any:
        return self._servers[name].handle(message)


@dataclass(frozen=True)
class Client:
    """Sends messages to one server, from any process of the cluster. It keeps the actor alive."""

    _actor: Any
    _name: str

    def ask(self, message: Any) -> Any:
        """Waits for the server's answer. An error in the server is raised here."""
        return ray.get(self.submit(message))

    def submit(self, message: Any) -> ray.ObjectRef:
        """Returns at once. One process's messages are handled in the order in which it sent them."""
        return self._actor.handle.remote(self._name, message)


@dataclass(frozen=True)
class Host:
    """A running actor. It ends when the last `Host` or `Client` of it has gone."""

    _actor: Any

    def client(self, name: str) -> Client:
        return Client(self._actor, name)

    def add(self, name: str, server: JobServer) -> Client:
        # Waits, since another process's first message could otherwise overtake this call.
        ray.get(self._actor.add.remote(name, server))
        return self.client(name)


_RemoteHost = ray.remote(JobHost)


def start_host(**servers: JobServer) -> Host:
    """Starts the actor without waiting for it."""
    if not ray.is_initialized():
        ray.init(ignore_reinit_error=True)
    # The job ends with this node anyway, while any other may be scaled away in mid-read.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = _RemoteHost.options(
        num_cpus=0,
        scheduling_strategy=here,
        # An environment of its own gets a fresh process. Otherwise Ray hands over an idle worker,
        # whose replacement spends seconds importing torch and building the dataset again.
        runtime_env={"env_vars": {"RAY_TORCHSOURCE_JOB_HOST": "1"}},
    ).remote(servers)
    return Host(actor)
