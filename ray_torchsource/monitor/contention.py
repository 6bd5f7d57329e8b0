"""Tells waiting for a core from waiting for data.

Both pass on the clock and use no CPU, so on a crowded machine decoding would look like slow storage.
"""

import threading
from pathlib import Path

_SCHEDSTAT = Path("/proc/thread-self/schedstat")
_previous = threading.local()


def queued_per_cpu_second() -> float:
    """The seconds that this thread queued for a core per second that it ran, since the last call.

    It is 0 where the system does not tell, which is anywhere but on Linux.
    """
    try:
        ran, queued = map(int, _SCHEDSTAT.read_bytes().split()[:2])
    except OSError:
        return 0.0
    ran_before, queued_before = getattr(_previous, "times", (0, 0))
    _previous.times = ran, queued
    return (queued - queued_before) / (ran - ran_before) if ran > ran_before else 0.0
