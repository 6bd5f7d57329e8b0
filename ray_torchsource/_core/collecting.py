"""Keeping the garbage collector out of the way while many objects are made."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ray_torchsource._core.system import at_fork

_NEW_OBJECTS = 500_000
_MANY_OBJECTS = 20_000
_this_thread = threading.local()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """At its usual pace, the collector takes a quarter of the time that importing torch and Ray does."""
    usual = gc.get_threshold()
    if is_ours := 0 < usual[0] < _NEW_OBJECTS:
        gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        if is_ours and gc.get_threshold()[0] == _NEW_OBJECTS:
            if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
                gc.freeze()  # This pair makes them old, which would else take two passes over them all.
                gc.unfreeze()
            gc.set_threshold(*usual)


@contextmanager
def not_collecting() -> Iterator[None]:
    """For a moment's work, whose objects are gone at its end."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def children_leave_garbage() -> Iterator[None]:
    """A process that this thread forks meanwhile never collects the objects that it inherits.

    Freeing one may wait for threads that only the parent has, as an ONNX Runtime session does.
    """
    was_forking = getattr(_this_thread, "is_forking", False)
    _this_thread.is_forking = True
    try:
        yield
    finally:
        _this_thread.is_forking = was_forking


def _after_a_fork() -> None:
    if getattr(_this_thread, "is_forking", False):
        gc.freeze()


at_fork(after_in_child=_after_a_fork)
