"""Stopping a stream's code just before it could take a sample that comes only once, as from a queue.

Such a stream cannot be told by its samples until they are gone. But whatever hands them out must outlive
the stream, so it is reached through another process, the network, a changed file or a queue. A look at a
stream therefore runs under `harmlessly`, and is given up at the first such step:

    try:
        head = list(islice(harmless_samples(stream), 8))
    except WouldConsume:
        head = None  # Nothing has been taken.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from itertools import count, takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# Audit events, which Python raises before it acts.
_EVENTS = {
    "socket.connect",
    "socket.sendto",
    "sqlite3.connect",
    "subprocess.Popen",
    "os.system",
    "os.fork",
    "os.posix_spawn",
    "os.rename",
    "os.remove",
    "os.rmdir",
    "os.link",
    "os.symlink",
    "os.truncate",
    "fcntl.flock",
    "fcntl.lockf",
}
# Calls into these raise no such event: they use what is open already, or connect from compiled code.
_MODULES = (
    *("queue", "_queue", "socket", "_socket", "ssl", "sqlite3", "concurrent.futures"),
    *(f"multiprocessing.{name}" for name in ("queues", "connection", "managers", "synchronize", "pool")),
    *("ray.actor", "ray.remote_function", "grpc", "zmq", "confluent_kafka", "cimpl", "pulsar"),
    *("psycopg", "psycopg2", "MySQLdb", "pyodbc", "oracledb", "asyncio"),
)
_watching = threading.local()


class WouldConsume(BaseException):
    """The code was about to take a step by which samples may be used up. No `except Exception` stops it."""


class MayHaveConsumed(BaseException):
    """The stream caught a `WouldConsume` and went on to give a sample, which may now be lost."""


class ConsumptionWatch:
    """Inside `with`, notes this thread's first step that may use up samples.

    Args:
        stops: Prevent that step, by raising `WouldConsume`.
        sees_compiled_calls: Also watch the calls of built-in functions, which is slower.
    """

    def __init__(self, *, stops: bool, sees_compiled_calls: bool = True) -> None:
        self.step: str | None = None
        self._stops = stops
        self._last_called: object = None
        self._get_hook: Any = sys.getprofile if sees_compiled_calls else sys.gettrace
        self._set_hook: Any = sys.setprofile if sees_compiled_calls else sys.settrace

    def __enter__(self) -> "ConsumptionWatch":
        _add_audit_hook()
        self._outer_watch = getattr(_watching, "watch", None)
        self._outer_hook = self._get_hook()
        _watching.watch = self
        self._set_hook(self._on_call)
        return self

    def __exit__(self, *_: object) -> None:
        _watching.watch = self._outer_watch
        restore_hook(self._set_hook, self._outer_hook)

    def note(self, step: str) -> None:
        if self.step is None and not _is_importing():
            self.step = step
            if self._stops:
                raise WouldConsume(step)

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if frame.f_code is self._last_called and event != "c_call":  # As in a generator expression.
            return
        if event == "call":
            self._last_called = frame.f_code
            module = frame.f_globals.get("__name__")
            if frame.f_code is threading.Thread.start.__code__:  # What another thread does is not watched.
                self.note("Thread.start")
        elif event == "c_call":
            module = function.__module__ or type(function.__self__).__module__
        else:
            return
        if _reaches_outside(module):
            self.note(module)  # type: ignore[arg-type]


def restore_hook(set_hook: Callable[[Any], None], hook: Any) -> None:
    """Puts back what `sys.getprofile` or `sys.gettrace` gave."""
    set_hook(hook if callable(hook) else None)
    if not callable(hook) and hasattr(hook, "enable"):  # cProfile's is no function that could be set again.
        hook.enable()


def harmlessly(function: Callable[[], T]) -> T:
    """Calls `function`, or raises `WouldConsume` before it could use up a sample."""
    with ConsumptionWatch(stops=True) as watch:
        try:
            result = function()
        except Exception:
            if watch.step is None:
                raise
    if watch.step is not None:  # A bare `except` has caught it.
        raise WouldConsume(watch.step)
    return result


def harmless_samples(samples: Iterator[T]) -> Iterator[T]:
    """The samples, up to the first that may come only once. There it raises `WouldConsume`."""
    ended: Any = object()
    for position in count():
        # A stream that reads a connection which was open already does so from its first sample on.
        with ConsumptionWatch(stops=True, sees_compiled_calls=position == 0) as watch:
            sample = next(samples, ended)
        if watch.step is not None:  # A bare `except` has caught it.
            raise WouldConsume(watch.step) if sample is ended else MayHaveConsumed(watch.step)
        if sample is ended:
            return
        yield sample


@functools.lru_cache(maxsize=4096)
def _reaches_outside(module: object) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in _MODULES)


def _is_importing() -> bool:
    """A module may start threads and write files as it loads, and one that is cut short stays broken."""
    codes = (frame.f_code for frame, _ in walk_stack(sys._getframe(1)))
    watched = takewhile(lambda code: code.co_name not in ("harmlessly", "harmless_samples"), codes)
    return any(code.co_filename.startswith("<frozen importlib") for code in watched)


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    watch = getattr(_watching, "watch", None)
    if watch is not None and (event in _EVENTS or _changes_a_file(event, arguments)):
        watch.note(event)


def _changes_a_file(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "os.mkdir":
        return not os.path.isdir(arguments[0])
    return event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT))
