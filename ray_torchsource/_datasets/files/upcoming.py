"""Fetching the files that will be read next, many at a time, while earlier ones are decoded."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ray_torchsource._core.system import at_fork
from ray_torchsource._datasets.files.file import FETCHED_AT_ONCE, UNKNOWN, File
from ray_torchsource._datasets.files.listing import FileList

MOST_BYTES = 64 * 2**20
_MOST_FILES = 128
_MOST_WAITING = 2**16
# Threads read a little out of order. A file that is this far behind was a wrong guess.
_MOST_OVERTAKEN = 64
_FRESH_SECONDS = 60.0

Fetch = Callable[[File], Any]


class Started(NamedTuple):
    """A file's request. `turn` counts the requests before it, and `size` is the memory that it may take."""

    outcome: Future[Any]
    turn: int
    size: int


class Upcoming:
    """The files of one list that this process expects to read, by index. Threads may share it.

    A file waits until there is room in memory, is then started, and is forgotten once it is taken.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: OrderedDict[int, File] = OrderedDict()
        self._started: OrderedDict[int, Started] = OrderedDict()
        self._bytes = 0
        self._turns = 0
        self._largest = 2**20  # It stands in for a URL's size.
        self._last_used = time.monotonic()

    def announce(self, files: FileList, indices: Iterable[int], fetch: Fetch) -> None:
        with self._lock:
            self._forget_if_idle()
            for index in indices:
                is_known = index in self._started or index in self._waiting
                if not is_known and not (file := files[index]).is_local:
                    self._waiting[index] = file
            while len(self._waiting) > _MOST_WAITING:
                self._waiting.popitem(last=False)
            self._start_waiting(fetch)

    def take(self, index: int, fetch: Fetch) -> Started | None:
        """The request for a file, or None if it was not announced."""
        with self._lock:
            self._forget_if_idle()
            if index in self._waiting:  # So what was announced before it is not being read.
                self._forget_started(before=self._turns)
                while next(iter(self._waiting)) != index:
                    self._waiting.popitem(last=False)
                self._start_waiting(fetch)
            started = self._started.pop(index, None)
            if started is not None:
                self._bytes -= started.size
                self._forget_started(before=started.turn - _MOST_OVERTAKEN)
                self._start_waiting(fetch)
            return started

    def put_back(self, taken: dict[int, Started]) -> None:
        """For a batch that has failed. A reader then asks for its samples one by one, to find the bad one."""
        with self._lock:
            for index, started in reversed(taken.items()):
                if index not in self._started:
                    self._started[index] = started
                    self._started.move_to_end(index, last=False)
                    self._bytes += started.size

    def _start_waiting(self, fetch: Fetch) -> None:
        while self._waiting and len(self._started) < _MOST_FILES and self._bytes < MOST_BYTES:
            index, file = self._waiting.popitem(last=False)
            size = self._largest if file.size == UNKNOWN else file.size
            self._started[index] = Started(_threads().submit(self.fetch_now, file, fetch), self._turns, size)
            self._turns += 1
            self._bytes += size

    def fetch_now(self, file: File, fetch: Fetch) -> Any:
        content = fetch(file)
        if isinstance(content, bytes):
            self._largest = max(self._largest, len(content))
        return content

    def _forget_started(self, before: int) -> None:
        while self._started and next(iter(self._started.values())).turn < before:
            _, started = self._started.popitem(last=False)
            started.outcome.cancel()
            self._bytes -= started.size

    def _forget_if_idle(self) -> None:
        """What a loop has left behind may have changed by the time that another begins."""
        now = time.monotonic()
        if now - self._last_used > _FRESH_SECONDS:
            self._forget_started(before=self._turns)
            self._waiting.clear()
        self._last_used = now


def upcoming_of(files: FileList) -> Upcoming:
    """It is kept apart from the list, which is pickled and compared."""
    return _by_list.get(files) or _by_list.setdefault(files, Upcoming())


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(FETCHED_AT_ONCE, thread_name_prefix="rts-files")


def _forget_the_parents_requests() -> None:
    _by_list.clear()
    _threads.cache_clear()


_by_list: WeakKeyDictionary[FileList, Upcoming] = WeakKeyDictionary()
at_fork(after_in_child=_forget_the_parents_requests)
