"""Threads for requests whose answers may never be wanted.

At its end, Python waits for all that a `ThreadPoolExecutor` was given. A loop that was left early would then
hold up the exit, for minutes if the store is away.
"""

import _thread
import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import Empty, SimpleQueue
from weakref import WeakSet

from ray_torchsource._core.system import at_fork

_IDLE_SECONDS = 10.0
_SECONDS_AT_EXIT = 2.0


class Threads:
    """Up to `most` daemon threads, which start when there is work and end when there has been none."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._queue: SimpleQueue[tuple[Future[bytes], Callable[[], bytes]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._count = 0
        self.unfinished: set[Future[bytes]] = set()
        _all.add(self)

    def submit(self, request: Callable[[], bytes]) -> Future[bytes]:
        answer: Future[bytes] = Future()
        with self._lock:
            self.unfinished.add(answer)
            self._queue.put((answer, request))
            needs_another = self._count < min(self._most, len(self.unfinished))
            self._count += needs_another
        if needs_another:
            # `Thread.start` waits until the thread runs, which takes milliseconds on busy cores.
            _thread.start_new_thread(self._serve, ())
        return answer

    def _serve(self) -> None:
        while True:
            try:
                self._run(*self._queue.get(timeout=_IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._queue.empty():
                        self._count -= 1
                        return

    def _run(self, answer: Future[bytes], request: Callable[[], bytes]) -> None:
        if answer.set_running_or_notify_cancel():
            try:
                answer.set_result(request())
            except Exception as error:
                answer.set_exception(error)
        self.unfinished.discard(answer)


@atexit.register
def _wind_down() -> None:
    """Requests get a moment to end, since a thread that Python stops inside Arrow can abort the process."""
    running = [
        answer for threads in list(_all) for answer in threads.unfinished.copy() if not answer.cancel()
    ]
    wait(running, _SECONDS_AT_EXIT)


_all: WeakSet[Threads] = WeakSet()
at_fork(after_in_child=_all.clear)
