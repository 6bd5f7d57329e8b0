"""Gathering finished pieces into parts, by size and by the clock, on a thread that Ctrl-C does not reach."""

import pickle
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from ray_torchsource._jobs.folder.lock import STORAGE
from ray_torchsource._jobs.pieces import Piece
from ray_torchsource._jobs.progress import Progress
from ray_torchsource._jobs.staging import Receipt, Staging

PART_BYTES = 32 * 2**20
# The time between parts doubles, so that a short job has something to keep, and a long one few files.
FIRST_SECONDS, MOST_SECONDS = 1.0, 20.0
_TICK_SECONDS = 0.05
Stage = Callable[[Staging, list[Any], int], Future[Receipt]]


class Payload(NamedTuple):
    """Pieces, or a reference to them. An `urgent` one may end the job, so it is looked at without delay."""

    value: Any
    samples: int
    nbytes: int
    urgent: bool = False


def in_a_thread(function: Callable[..., Any], arguments: Iterable[Any]) -> Future[Any]:
    """For a function that uses storage. The thread is also the one that waits for `arguments`."""

    def call() -> Any:
        ready = list(arguments)
        with STORAGE:
            return function(*ready)

    thread = ThreadPoolExecutor(1, "rts-part")
    try:
        return thread.submit(call)
    finally:
        thread.shutdown(wait=False)


class Writer:
    def __init__(self, progress: Progress, stage: Stage, at_once: int) -> None:
        self._progress, self._stage, self._at_once = progress, stage, at_once
        self._queue: queue.Queue[Payload | None] = queue.Queue(maxsize=4)
        self._staging: deque[Future[Any]] = deque()
        self._error: BaseException | None = None
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._run, name="rts-writer", daemon=True)
        self._thread.start()

    def add(self, payload: Payload | None) -> None:
        """Raises whatever has stopped the writing."""
        while self._thread.is_alive():
            try:
                return self._queue.put(payload, timeout=_TICK_SECONDS)
            except queue.Full:
                continue
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """Commits all that was added. A second Ctrl-C gives that up."""
        try:
            self.add(None)
            self._thread.join()
        finally:
            self._is_abandoned = True
        self.add(None)

    def _run(self) -> None:
        try:
            self._gather()
        except BaseException as error:
            self._error = error
            for future in self._staging:  # So that no staged file appears after the folder was cleared.
                future.exception()

    def _gather(self) -> None:
        group: list[Any] = []
        first = samples = nbytes = 0
        interval, due = FIRST_SECONDS, None
        while not self._is_abandoned:
            try:
                payload = self._queue.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                payload = Payload(None, 0, 0)
            if payload is not None and payload.value is not None:
                # The many small allocations of a piece that waits would each hold a freed activation apart.
                group.append(
                    pickle.dumps(payload.value, 5) if isinstance(payload.value, Piece) else payload.value
                )
                samples, nbytes, due = (
                    samples + payload.samples,
                    nbytes + payload.nbytes,
                    due or time.monotonic() + interval,
                )
            is_due = due is not None and time.monotonic() >= due
            if group and (payload is None or payload.urgent or is_due or nbytes >= PART_BYTES):
                self._staging.append(self._stage(self._progress.staging(first), group, nbytes))
                interval = min(2 * interval, MOST_SECONDS) if is_due else interval
                group, first, nbytes, due = [], samples, 0, None
            most = self._at_once - 1 if payload is not None and self._progress.is_settled else 0
            while self._staging and (self._staging[0].done() or len(self._staging) > most):
                receipt = self._staging.popleft().result()
                if not self._is_abandoned:
                    self._progress.commit(receipt)
            if payload is None:
                return
