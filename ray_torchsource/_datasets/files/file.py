"""One file on a disk, in a store or at a URL, and fetching many at a time. All of it forks and pickles."""

import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, TypeVar

from ray_torchsource._core.ranges import RangeReader
from ray_torchsource._core.remote.clients import Fetched, Version
from ray_torchsource._core.storage import Store
from ray_torchsource._datasets.files import web
from ray_torchsource._datasets.files.keys import printable, without_credentials

FETCHED_AT_ONCE = 32
UNKNOWN = -1

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, slots=True, repr=False)
class File:
    """A listed file. It holds nothing open.

    Attributes:
        key: Its name in a job's rows, which holds no credentials.
        store: None for an http(s) URL.
        path: Its full path in the store, or its URL with any credentials. For a message, use `str(file)`.
        size, mtime_ns: As they were when it was listed. `UNKNOWN` for a URL, and for a file that was missing.
    """

    key: str
    store: Store | None
    path: str
    size: int = UNKNOWN
    mtime_ns: int = UNKNOWN

    def __repr__(self) -> str:
        return printable(without_credentials(self.path) if self.is_url else self.path)

    @property
    def is_url(self) -> bool:
        return self.store is None

    @property
    def is_local(self) -> bool:
        return self.store is not None and self.store.is_local

    def read(self) -> bytes:
        """All of it."""
        if self.store is not None:
            return self.store.read(self.path)
        content = io.BytesIO()
        self.download(content, web.MOST_BYTES)
        return content.getvalue()

    def read_range(self, start: int, length: int) -> bytes:
        """`length` bytes from `start` on, or fewer where the file ends."""
        if length == 0:
            return b""
        return self.fetch_range(start, length).content

    def fetch_range(self, start: int, length: int) -> Fetched:
        """As `read_range`, with the version that the bytes are from. That of a URL is only its size."""
        if self.store is not None:
            return self.store.fetch_range(self.path, start, length)
        with self._naming_the_url():
            content, size = web.read_range(self.path, start, max(length, 1))
        return Fetched(content[:length], Version(size, 0))

    def version(self) -> Version:
        """Its version now, which takes a request."""
        return self.fetch_range(0, 0).version

    def was_listed_as(self, version: Version) -> bool:
        """Whether a version has the size and the time of the listing, as far as both are known."""
        if self.size not in (UNKNOWN, version.size):
            return False
        if self.mtime_ns <= 0 or version.seconds == 0:
            return True
        return self.mtime_ns // 10**9 == version.seconds

    def open(self) -> IO[bytes]:
        """Opens it for reading and seeking, in this process only. Each read of a remote file is a request."""
        if self.store is not None:
            return self.store.open(self.path)
        return RangeReader(self.read_range, self.version().size)  # type: ignore[return-value]

    def download(self, into: IO[bytes], most_bytes: int) -> None:
        """Writes a URL's content into an empty file."""
        with self._naming_the_url():
            web.download(self.path, into, most_bytes)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Puts this file's name into a decoder's errors."""
        try:
            yield
        except (OSError, ValueError) as error:
            kind = ValueError if isinstance(error, ValueError) else OSError
            raise kind(f"{self} could not be decoded: {error}") from error

    @contextmanager
    def _naming_the_url(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"{self} could not be downloaded: {error}.") from None


def fetch_many(fetch: Callable[[T], R], items: Iterable[T]) -> Iterator[R | Exception]:
    """What `fetch` gives or raises for each item, in order. Many wait for their servers at a time."""

    def outcome(item: T) -> R | Exception:
        try:
            return fetch(item)
        except Exception as error:
            return error

    return _in_threads(outcome, items)


def fetch_all(fetch: Callable[[T], R], items: Iterable[T], *, together: bool = True) -> list[R]:
    """What `fetch` gives for each item, or the first item's error. Local items need not go `together`."""
    if not together:
        return list(map(fetch, items))
    return list(_in_threads(fetch, items))


def _in_threads(fetch: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    threads = ThreadPoolExecutor(FETCHED_AT_ONCE, thread_name_prefix="rts-files")
    try:
        yield from threads.map(fetch, items)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a store that is away.
