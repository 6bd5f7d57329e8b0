"""A job's servers, and the one Ray actor that runs them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_torchsource._ray.session import ensure_ray

Message = TypeVar("Message")


class JobServer:
    """Answers each message with the callback that was registered for its type.

    It knows no job: a subclass registers its own callbacks. `Monitor.host` runs one in a Ray actor,
    where messages are handled one at a time, so callbacks need no lock.
    """

    # Not set in __init__, so that a subclass may be a dataclass or leave out super().__init__().
    @cached_property
    def _callbacks(self) -> dict[type, Callable[[Any], Any]]:
        return {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(known.__name__ for known in self._callbacks)})"

    def register(self, message_type: type[Message], callback: Callable[[Message], Any]) -> None:
        """Has `callback(message)` answer messages of this class and of its subclasses.

        Args:
            message_type: The messages' class.
            callback: Takes a message, and returns its answer.
        """
        if not isinstance(message_type, type):
            raise TypeError(f"message_type must be the messages' class, but got {message_type!r}.")
        if not callable(callback):
            raise TypeError(f"callback must be a function that takes the message, but got {callback!r}.")
        if message_type in self._callbacks:
            raise ValueError(
                f"{type(self).__name__} already has a callback for {message_type.__name__}. "
                "Give each callback a message class of its own."
            )
        self._callbacks[message_type] = callback

    def handle(self, message: Any) -> Any:
        """Returns the callback's answer, or raises what it raised. The server stays usable either way.

        Args:
            message: An instance of a registered class.
        """
        for message_type in type(message).__mro__:
            if message_type in self._callbacks:
                return self._callbacks[message_type](message)
        name = type(message).__name__
        known = ", ".join(sorted(known.__name__ for known in self._callbacks)) or "none"
        raise TypeError(
            f"{type(self).__name__} has no callback for a message of type {name} (it knows: {known}). "
            f"Add one with register({name}, callback)."
        )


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

    _actor: "ray.actor.ActorHandle"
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

    _actor: "ray.actor.ActorHandle"

    def client(self, name: str) -> Client:
        return Client(self._actor, name)

    def add(self, name: str, server: JobServer) -> Client:
        # Waits, since another process's first message could otherwise overtake this call.
        ray.get(self._actor.add.remote(name, server))
        return self.client(name)


_RemoteHost = ray.remote(JobHost)


def start_host(**servers: JobServer) -> Host:
    """Starts the actor without waiting for it."""
    ensure_ray()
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
