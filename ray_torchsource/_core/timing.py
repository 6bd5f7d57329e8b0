"""Where a worker's time goes."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_SCHEDSTAT = Path("/proc/thread-self/schedstat")
_previous = threading.local()


class Stopwatch:
    """Seconds per phase, and the CPU seconds of the whole process. A phase that runs inside another
    does not count towards it.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.cpu_seconds: dict[str, float] = defaultdict(float)
        self._phases: list[str] = []
        self._since = 0.0, 0.0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._book()
        self._phases.append(name)
        try:
            yield
        finally:
            self._book()
            self._phases.pop()

    def timed(self, name: str, items: Iterable[T]) -> Iterator[T]:
        """Yields `items`, and books the time that making each one takes."""
        source = iter(items)
        while True:
            with self.phase(name):
                try:
                    item = next(source)
                except StopIteration:
                    return
            yield item

    def _book(self) -> None:
        now = time.perf_counter(), time.process_time()
        if self._phases:
            self.seconds[self._phases[-1]] += now[0] - self._since[0]
            self.cpu_seconds[self._phases[-1]] += now[1] - self._since[1]
        self._since = now


def queued_per_cpu_second() -> float:
    """The seconds that this thread queued for a core per second that it ran, since the last call.

    Waiting for a core and waiting for data both use no CPU, so on a crowded machine decoding would look
    like slow storage. It is 0 where the system does not tell, which is anywhere but on Linux.
    """
    ran, queued = _scheduled()
    ran_before, queued_before = getattr(_previous, "times", (0, 0))
    _previous.times = ran, queued
    return (queued - queued_before) / (ran - ran_before) if ran > ran_before else 0.0


def uncrowded_clock() -> float:
    """Seconds that stand still while this thread queues for a core."""
    while True:
        before, now, after = _scheduled()[1], time.perf_counter(), _scheduled()[1]
        if before == after:  # Or else it is unknown on which side of `now` the thread queued.
            return now - after / 1e9


def _scheduled() -> tuple[int, int]:
    """The nanoseconds that this thread has run, and has queued."""
    try:
        ran, queued = map(int, _SCHEDSTAT.read_bytes().split()[:2])
    except OSError:
        return 0, 0
    return ran, queued
