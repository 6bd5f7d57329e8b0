"""Trying a request again after a failure that may pass."""

import logging
import mmap
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 300.0
FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
QUIET_SECONDS = 2.0  # A shorter wait is not worth a line.
_SECONDS_BETWEEN_LINES = 60.0
# When a wait was last logged. Forked workers share this memory, so that they log one line between them.
_last_line = memoryview(mmap.mmap(-1, 8)).cast("d")
_jitter = random.SystemRandom()  # The global generator is the user's.

T = TypeVar("T")


class MayPass(Exception):
    """A failure that another try may not have. `pause` is the time for which the server asks to be left."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


def retried(request: Callable[[], T], pauses: Iterable[float]) -> T:
    """Calls `request`, and again after each pause while it raises `MayPass`. The last one goes through."""
    left = iter(pauses)
    while True:
        try:
            return request()
        except MayPass as failure:
            pause = next(left, None)
            if pause is None:
                raise
            time.sleep(max(pause, failure.pause))


class Patience:
    """Waits for one store that is overloaded or away, for up to `PATIENCE_SECONDS`.

    That time counts from the start of the outage. So once one request has given up, the others do not each
    wait for as long again.

    Args:
        name: What messages call the store.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._outage: tuple[float, float] | None = None  # Its first failure, and its latest.

    def call(self, request: Callable[[], T]) -> T:
        try:
            result = retried(request, self._pauses())
        except MayPass as failure:
            raise TimeoutError(
                f"The store {self._name} has been busy or out of reach for {PATIENCE_SECONDS:.0f} s "
                f"({failure}). Try again when it is back."
            ) from None
        self._outage = None
        return result

    def _pauses(self) -> Iterator[float]:
        began = self._note_a_failure()
        pause = FIRST_PAUSE
        while (waited := time.monotonic() - began) < PATIENCE_SECONDS:
            if getattr(threading, "_SHUTTING_DOWN", False):  # Python waits for a pool's threads as it ends.
                return
            if waited >= QUIET_SECONDS:
                self._say_so()
            yield pause * _jitter.uniform(0.5, 1.0)  # Or all threads would come back at the same moment.
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._note_a_failure()

    def _note_a_failure(self) -> float:
        """Returns when the outage began."""
        now = time.monotonic()
        began, latest = self._outage or (now, now)
        if now - latest > _SECONDS_BETWEEN_LINES:  # Nobody has asked since, so this may be another outage.
            began = now
        self._outage = (began, now)
        return began

    def _say_so(self) -> None:
        now = time.time()
        if now - _last_line[0] >= _SECONDS_BETWEEN_LINES:
            _last_line[0] = now
            logger.warning(
                "The store %s is busy or out of reach. Waiting for it, for up to %.0f s.",
                self._name,
                PATIENCE_SECONDS,
            )
