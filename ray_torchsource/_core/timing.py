"""Where a worker's time goes, and the sum of that over a job's workers."""

import contextlib
import os
import socket
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_SCHEDSTAT = Path("/proc/thread-self/schedstat")
_previous = threading.local()
# Two parts of the phase "getitem", which tell decoding from waiting: on a core, and in the queue for one.
GETITEM_CPU = "getitem_cpu"
GETITEM_QUEUED = "getitem_queued"
_MOST_WORKERS = 10_000  # That `Totals` remembers.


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

    def add(self, seconds: Mapping[str, float]) -> None:
        """Books what another stopwatch's `take` gave."""
        for phase, spent in seconds.items():
            self.seconds[phase] += spent

    def take(self) -> dict[str, float]:
        """The seconds per phase since the last call, with the two parts of "getitem"."""
        if cpu := self.cpu_seconds["getitem"]:
            self.add({GETITEM_CPU: cpu, GETITEM_QUEUED: cpu * queued_per_cpu_second()})
        seconds = dict(self.seconds)
        self.seconds.clear()
        self.cpu_seconds.clear()
        return seconds

    def _book(self) -> None:
        now = time.perf_counter(), time.process_time()
        if self._phases:
            self.seconds[self._phases[-1]] += now[0] - self._since[0]
            self.cpu_seconds[self._phases[-1]] += now[1] - self._since[1]
        self._since = now


@dataclass
class Totals:
    """What a job's workers have done together.

    Args:
        rows: The rows that they made.
        seconds: For each phase, summed over the workers.
        workers: For each phase, the most that were in it at one time.
    """

    rows: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    workers: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # For each phase, when each worker last reported it. The latest is last.
        self._last_heard: dict[str, OrderedDict[Hashable, float]] = defaultdict(OrderedDict)

    def add(self, seconds: Mapping[str, float], worker: Hashable, *, just_now: bool = False) -> None:
        """Adds the seconds that one worker has spent.

        With `just_now`, they have only just ended, so the workers that reported within them were at work
        beside this one. Without it, nothing shows when they were spent, and all workers count.
        """
        now = time.monotonic()
        began = now - sum(s for phase, s in seconds.items() if phase not in (GETITEM_CPU, GETITEM_QUEUED))
        for phase, spent in seconds.items():
            if spent <= 0:
                continue
            self.seconds[phase] = self.seconds.get(phase, 0.0) + spent
            heard = self._last_heard[phase]
            heard[worker] = now
            heard.move_to_end(worker)
            if len(heard) > _MOST_WORKERS:
                heard.popitem(last=False)
            at_once = len(heard)
            if just_now:
                at_once = sum(1 for _ in takewhile(lambda at: at >= began, reversed(heard.values())))
            self.workers[phase] = max(self.workers.get(phase, 1), at_once)


def this_process() -> tuple[str, int]:
    """What tells one worker from another, on any machine."""
    return socket.gethostname(), os.getpid()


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
