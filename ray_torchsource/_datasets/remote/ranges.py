"""Reading ranges of files in a store: early, many at a time, and through the disk cache.

announce                     room in memory                       read
-------->  waiting  ---------------------------->  started  -------------->  recent, and the disk cache
                     a request, or the disk cache
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ray_torchsource._core.system import at_fork
from ray_torchsource._datasets.remote.cache import DiskCache
from ray_torchsource._datasets.remote.threads import Threads
from ray_torchsource._datasets.remote.versions import Versions

Range = tuple[int, int, int]
"""A file's number, an offset in it, and a length."""

REQUESTS_AT_ONCE = 64
LARGEST_REQUEST = 2**23
_MOST_STARTED_BYTES = 2**26
_MOST_RECENT_BYTES = 2**24
_MOST_WAITING = 2**16
# After so many ranges in a row from the disk cache, reading ahead costs more than it gains.
_HITS_TO_REST = 1024
_BOOKKEEPING_BYTES = 512  # What holding a range costs besides its own bytes.
# Up to so many bytes between two ranges are cheaper to download than another request is.
_LARGEST_GAP = 2**14


class _Request(NamedTuple):
    """A request for one range or several, whose answer begins at the offset `start`."""

    start: int
    answer: Future[bytes]


class Prefetcher:
    """Reads ranges for any threads. It forks and pickles, and each process reads ahead on its own.

    Args:
        files: Where the bytes come from.
        disk: Where they are kept. With None, nothing is written to a disk.
    """

    def __init__(self, files: Versions, disk: DiskCache | None) -> None:
        self._files = files
        self._disk = disk

    @property
    def is_resting(self) -> bool:
        """Whether it ignores announcements, as it does while the disk cache has all that is read."""
        return self._own().is_resting

    def announce(self, ranges: Iterable[Range]) -> None:
        """Starts to fetch ranges that will be read in about this order, as far as memory allows."""
        self._own().announce(ranges)

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        """The bytes of each range. Those that were not announced are requested together."""
        return self._own().read(ranges)

    def _own(self) -> "_ReadAhead":
        return _by_reader.get(self) or _by_reader.setdefault(self, _ReadAhead(self._files, self._disk))


class _ReadAhead:
    """What one process has announced, started and recently read."""

    def __init__(self, files: Versions, disk: DiskCache | None) -> None:
        self._files = files
        self._disk = disk
        self._name_of = cache(files.name)
        self._threads = Threads(REQUESTS_AT_ONCE)
        self._lock = threading.Lock()
        self._waiting: OrderedDict[Range, None] = OrderedDict()
        self._started: dict[Range, bytes | _Request] = {}
        self._started_bytes = 0
        # Readers fetch some samples again to check them, and windows share the blocks of an index.
        self._recent: OrderedDict[Range, bytes] = OrderedDict()
        self._recent_bytes = 0
        self._hits = 0  # In the disk cache, since the last miss.
        self.is_resting = False

    def announce(self, ranges: Iterable[Range]) -> None:
        if self.is_resting:
            return
        with self._lock:
            for wanted in ranges:
                if wanted not in self._started and wanted not in self._recent:
                    self._waiting[wanted] = None
            self._start_waiting()
            while len(self._waiting) > _MOST_WAITING:
                self._waiting.popitem()

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        if self.is_resting:
            cached: list[Any] = self._from_disk(ranges)
            if None not in cached:
                return cached
            self.is_resting = False
        with self._lock:
            found = self._find(ranges)
        contents = {}
        fetched = []
        try:
            for wanted, source in found.items():
                if isinstance(source, _Request):
                    contents[wanted] = self._awaited(wanted, source)
                    fetched.append(wanted)
                else:
                    contents[wanted] = source
        except BaseException:
            with self._lock:  # The store may be gone, and each of the other requests would wait for it too.
                self._give_up()
            raise
        with self._lock:
            self._finish(contents)
            self._start_waiting()
            if self._hits >= _HITS_TO_REST + len(self._started):  # So all that is started is a hit too.
                self._give_up()
                self.is_resting = True
        # Not in the fetching threads, which would hold the cache's lock while they wait for the GIL.
        if self._disk is not None and fetched:
            self._disk.put(
                [(key, contents[wanted]) for key, wanted in zip(self._keys(fetched), fetched, strict=True)]
            )
        return [contents[wanted] for wanted in ranges]

    def _find(self, ranges: Sequence[Range]) -> dict[Range, bytes | _Request]:
        """The bytes of each range, or the request that brings them."""
        found = {}
        missing = []
        for wanted in dict.fromkeys(ranges):
            source = self._started.get(wanted) or self._recent.get(wanted)
            if source is None:
                missing.append(wanted)
            else:
                found[wanted] = source
        for wanted in missing:
            if wanted in self._waiting:
                self._skip_to(wanted, found)
        self._start(missing)
        for wanted in missing:
            found[wanted] = self._started[wanted]
        return found

    def _skip_to(self, wanted: Range, kept: Iterable[Range]) -> None:
        """Forgets what was announced before this range and never read, as when a loop was left early."""
        while self._waiting.popitem(last=False)[0] != wanted:
            pass
        self._started = {each: self._started[each] for each in kept if each in self._started}
        self._started_bytes = sum(map(_cost, self._started))

    def _give_up(self) -> None:
        for source in self._started.values():
            if isinstance(source, _Request):
                source.answer.cancel()
        self._started.clear()
        self._started_bytes = 0
        self._waiting.clear()

    def _start_waiting(self) -> None:
        # It waits for room for many, so that neighbours can share a request.
        if not self._waiting or self._started_bytes > _MOST_STARTED_BYTES // 2:
            return
        ranges = []
        room = _MOST_STARTED_BYTES - self._started_bytes
        while self._waiting and room > 0:
            wanted, _ = self._waiting.popitem(last=False)
            ranges.append(wanted)
            room -= _cost(wanted)
        self._start(ranges)

    def _start(self, ranges: list[Range]) -> None:
        uncached = []
        for wanted, content in zip(ranges, self._from_disk(ranges), strict=True):
            if content is None:
                self._hits = 0
                uncached.append(wanted)
            else:
                self._hits += 1
                self._started[wanted] = content
                self._started_bytes += _cost(wanted)
        for (number, start, length), members in joined(uncached):
            request = _Request(start, self._threads.submit(partial(self._files.read, number, start, length)))
            self._started.update(dict.fromkeys(members, request))
            self._started_bytes += sum(map(_cost, members))

    def _awaited(self, wanted: Range, request: _Request) -> bytes:
        _, start, length = wanted
        try:
            answer = request.answer.result()
        except CancelledError:  # Another thread has given up.
            return self._files.read(*wanted)
        offset = start - request.start
        return answer[offset : offset + length]

    def _finish(self, contents: dict[Range, bytes]) -> None:
        for wanted, content in contents.items():
            if self._started.pop(wanted, None) is not None:
                self._started_bytes -= _cost(wanted)
            if self._recent.pop(wanted, None) is None:
                self._recent_bytes += _cost(wanted)
            self._recent[wanted] = content
        while self._recent_bytes > _MOST_RECENT_BYTES:
            oldest, _ = self._recent.popitem(last=False)
            self._recent_bytes -= _cost(oldest)

    def _from_disk(self, ranges: Sequence[Range]) -> list[bytes | None]:
        if self._disk is None:
            return [None] * len(ranges)
        return self._disk.get(self._keys(ranges), [length for _, _, length in ranges])

    def _keys(self, ranges: Sequence[Range]) -> list[bytes]:
        name_of = self._name_of
        return [b"%b %d %d" % (name_of(number), start, length) for number, start, length in ranges]


def _cost(wanted: Range) -> int:
    return wanted[2] + _BOOKKEEPING_BYTES


def joined(ranges: list[Range]) -> Iterator[tuple[Range, list[Range]]]:
    """The requests for these ranges, each with the ranges that it covers, by when they are first needed."""
    requests: dict[Range, list[Range]] = {}
    request_of: dict[Range, list[Range]] = {}
    members: list[Range] = []
    stop = 0
    for wanted in sorted(ranges):
        number, start, length = wanted
        is_near = bool(members) and number == members[0][0] and start - stop <= _LARGEST_GAP
        if not (is_near and start + length - members[0][1] <= LARGEST_REQUEST):
            members = []
            stop = 0
        members.append(wanted)
        stop = max(stop, start + length)
        request_of[wanted] = members
    for wanted in ranges:
        requests.setdefault(request_of[wanted][0], request_of[wanted])
    for (number, start, _), members in requests.items():
        stop = max(its_start + length for _, its_start, length in members)
        yield (number, start, stop - start), members


_by_reader: WeakKeyDictionary[Prefetcher, _ReadAhead] = WeakKeyDictionary()
at_fork(after_in_child=_by_reader.clear)  # The parent's threads do not run in the child.
