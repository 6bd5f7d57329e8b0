"""The base class of every job's server."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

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

    def register(self, message_type: type[Message], callback: Callable[[Message], Any]) -> None:
        """Has `callback(message)` answer messages of this class and of its subclasses."""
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
        """Returns the callback's answer, or raises what it raised. The server stays usable either way."""
        for message_type in type(message).__mro__:
            if message_type in self._callbacks:
                return self._callbacks[message_type](message)
        name = type(message).__name__
        known = ", ".join(sorted(known.__name__ for known in self._callbacks)) or "none"
        raise TypeError(
            f"{type(self).__name__} has no callback for a message of type {name} (it knows: {known}). "
            f"Add one with register({name}, callback)."
        )
