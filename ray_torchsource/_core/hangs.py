"""Naming the sample or the batch that a worker is stuck on. The work itself pays nothing for it."""

import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, TypeVar

from ray_torchsource._core.collecting import not_collecting

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 60.0
Function = TypeVar("Function", bound=Callable[..., Any])
_NAMERS: dict[CodeType, Callable[[dict[str, Any]], str]] = {}


def named_if_stuck(name: Callable[[dict[str, Any]], str]) -> Callable[[Function], Function]:
    """Marks a function that calls the user's code. `name` tells from its variables what it is working on."""

    def mark(function: Function) -> Function:
        _NAMERS[function.__code__] = name
        return function

    return mark


@functools.cache
def watch_for_hangs() -> None:
    threading.Thread(target=_watch, name="rts-hangs", daemon=True).start()


def _watch() -> None:
    # For each piece of work, when it was first seen and at what age it is next reported.
    known: dict[tuple[FrameType, str], tuple[float, float]] = {}
    while True:
        time.sleep(PATIENCE_SECONDS / 30)
        now, before, known = time.monotonic(), known, {}
        for frame, name, line in _in_progress():
            since, due = before.get((frame, name), (now, PATIENCE_SECONDS))
            if now - since >= due:
                logger.warning("%s has not returned for %.0f s. It is at %s.", name, now - since, line)
                due *= 4
            known[frame, name] = since, due


def _in_progress() -> Iterator[tuple[FrameType, str, str]]:
    # Python 3.11 may collect garbage inside this call, while it holds the lock on its list of threads. A
    # finalizer that then lets another thread start or end would hang the whole process.
    with not_collecting():
        frames = sys._current_frames()
    for innermost in frames.values():
        frame = next((frame for frame, _ in walk_stack(innermost) if frame.f_code in _NAMERS), None)
        if frame is not None:
            try:
                name = _NAMERS[frame.f_code](frame.f_locals)
            except Exception:  # Its variables are not set yet, or are changing.
                continue
            yield frame, name, f"{innermost.f_code.co_filename}, line {innermost.f_lineno}"
