"""Gathering segments into parts, by size and by the clock, on a thread that Ctrl-C does not reach."""

import pickle
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ray_torchsource._jobs.committing import Committer
from ray_torchsource._jobs.engine import Engine, SegmentRef
from ray_torchsource._jobs.segments import Segment
from ray_torchsource._jobs.staging import StagedPart, Staging
from ray_torchsource._store.lock import STORAGE

PART_BYTES = 32 * 2**20
# The time between parts doubles, so that a short job has something to keep, and a long one few files.
FIRST_SECONDS, MOST_SECONDS = 1.0, 20.0
_TICK_SECONDS = 0.05
_ENTRY_BYTES = 64  # What a row counts for beside its values, so that a part's footer stays small.
_WAITING_BYTES_PER_WRITER = 48 * 2**20
_SMALL_SEGMENT_BYTES = 2**20
Stage = Callable[[Staging, list[Any], int], Future[StagedPart]]  # As `Engine.stage`.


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


@dataclass
class _Group:
    """The segments that will make one part."""

    values: list[Any] = field(default_factory=list)
    samples: int = 0
    nbytes: int = 0
    due: float | None = None


class Writer:
    """Takes segments in order, has `stage` write them as parts, and commits those in order."""

    def __init__(self, committer: Committer, engine: Engine, stage: Stage) -> None:
        self._stage = stage
        self._committer = committer
        self._engine = engine
        self._queue: queue.Queue[SegmentRef | None] = queue.Queue(maxsize=4)
        self._staging: deque[tuple[Future[StagedPart], int]] = deque()  # Each with its bytes.
        self._added_bytes = 0
        self._committed_bytes = 0
        self._committed = threading.Condition()
        self._error: BaseException | None = None
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._run, name="rts-writer", daemon=True)
        self._thread.start()

    def add(self, ref: SegmentRef) -> None:
        """Returns once little enough waits to be written. Raises whatever has stopped the writing."""
        ref = ref._replace(nbytes=ref.nbytes + _ENTRY_BYTES * max(1, ref.samples))
        self._added_bytes += ref.nbytes
        self._put(ref)
        most = 0 if ref.urgent else max(PART_BYTES, self._engine.writers * _WAITING_BYTES_PER_WRITER)
        with self._committed:
            while self._added_bytes - self._committed_bytes > most and self._thread.is_alive():
                self._committed.wait(_TICK_SECONDS)
        self._raise_any_error()

    def close(self) -> None:
        """Commits all that was added. A second Ctrl-C gives that up."""
        try:
            self._put(None)
            self._thread.join()
        finally:
            self._is_abandoned = True
        self._raise_any_error()

    def _put(self, ref: SegmentRef | None) -> None:
        while self._thread.is_alive():
            try:
                return self._queue.put(ref, timeout=_TICK_SECONDS)
            except queue.Full:
                continue

    def _raise_any_error(self) -> None:
        if self._error is not None and not self._thread.is_alive():
            raise self._error

    def _run(self) -> None:
        try:
            self._gather()
        except BaseException as error:
            self._error = error
            for future, _ in self._staging:  # So that no staged file appears after the folder was cleared.
                future.exception()

    def _gather(self) -> None:
        group = _Group()
        samples_before = 0
        interval = FIRST_SECONDS
        while not self._is_abandoned:
            try:
                ref = self._queue.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                ref = SegmentRef(None, 0, 0)
            is_last = ref is None
            is_urgent = ref is None or ref.urgent
            if ref is not None and ref.value is not None:
                group.values.append(_compact(ref))
                group.samples += ref.samples
                group.nbytes += ref.nbytes
                group.due = group.due or time.monotonic() + interval
            del ref

            is_due = group.due is not None and time.monotonic() >= group.due
            if group.values and (is_urgent or is_due or group.nbytes >= PART_BYTES):
                staging = self._committer.staging(samples_before, group.samples)
                self._staging.append((self._stage(staging, group.values, group.nbytes), group.nbytes))
                samples_before += group.samples
                group = _Group()
                if is_due:
                    interval = min(2 * interval, MOST_SECONDS)
            may_overlap = self._committer.is_settled and not is_urgent
            self._commit_down_to(self._engine.writers - 1 if may_overlap else 0)
            if is_last:
                return

    def _commit_down_to(self, most: int) -> None:
        """Commits the parts that are ready, and waits for others until at most so many are left."""
        while self._staging and (self._staging[0][0].done() or len(self._staging) > most):
            future, nbytes = self._staging.popleft()
            part = future.result()
            if not self._is_abandoned:
                self._committer.commit(part)
            with self._committed:
                self._committed_bytes += nbytes
                self._committed.notify()


def _compact(ref: SegmentRef) -> Any:
    """The many small allocations of a segment that waits would each hold a freed activation apart."""
    if isinstance(ref.value, Segment) and ref.nbytes <= _SMALL_SEGMENT_BYTES and not ref.urgent:
        return pickle.dumps(ref.value, 5)
    return ref.value
