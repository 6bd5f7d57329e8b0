"""The disk cache: one file of a bounded size, which all processes of a machine read and write.

    a header    the limit, and the position at which the next entry goes
    a table     buckets of slots. A slot has a hash of an entry's key, its position, and its checksum
    a ring      the entries' bytes. At its end it begins again, so new entries overwrite the oldest

Nothing is written past the limit, so there is nothing to evict or to clean up. Every read is verified against
a checksum of the key and the bytes. So whatever a killed process, a full disk or another writer has left
half done is a miss, and readers need no lock.
"""

import errno
import logging
import os
import re
import shutil
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from ray_torchsource._core.checks import whole_number
from ray_torchsource._core.storage import StrPath
from ray_torchsource._core.system import at_fork, refuse_windows
from ray_torchsource._core.uris import is_uri, redact

logger = logging.getLogger(__name__)

FILE_NAME = "samples.v1.cache"
LEAST_LIMIT = 10**6
_HEADER = struct.Struct("<QQ")
_HEADER_BYTES = 4096
_SLOT = struct.Struct("<8sQQ")
# The halves of a key's hash: the tag of its slot, and a number that picks its bucket and seeds its checksum.
_HASHES = struct.Struct("<8sQ")
_SLOTS_PER_BUCKET = 16
_BUCKET_BYTES = _SLOTS_PER_BUCKET * _SLOT.size
_LIMIT_PER_BUCKET = 2**14
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Layout(NamedTuple):
    """Where the parts of the file lie, under one limit."""

    limit: int
    buckets: int
    ring_start: int
    ring_bytes: int

    @classmethod
    def within(cls, limit: int) -> "_Layout":
        buckets = limit // _LIMIT_PER_BUCKET
        ring_start = _HEADER_BYTES + buckets * _BUCKET_BYTES
        # The file system needs room for the folder and for its own records of the file.
        spare = 2**14 + limit // 256
        return cls(limit, buckets, ring_start, limit - spare - ring_start)


class DiskCache:
    """The cache in a folder, by keys whose bytes never change. It forks and pickles.

    Args:
        folder: It is made if it is missing.
        limit: The most bytes that it takes. With None it keeps its limit, and a new one gets half of the
            disk's free space.
    """

    def __init__(self, folder: str, limit: int | None) -> None:
        self._folder = folder
        self._limit = limit
        try:
            self._file().set_limit(limit)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise OSError(
                    f"cache_dir={folder!r} cannot hold a cache ({error.strerror}). "
                    "Name a folder on a local disk that you can write to."
                ) from error
            self._warn(error)

    def get(self, keys: Sequence[bytes], lengths: Sequence[int]) -> list[bytes | None]:
        """The bytes that were put under each key, of the length given for it, if they are still there."""
        try:
            return self._file().get(keys, lengths)
        except OSError as error:
            self._warn(error)
            return [None] * len(keys)

    def put(self, entries: Sequence[tuple[bytes, bytes]]) -> None:
        """Adds pairs of a key and its bytes, as far as the disk takes them."""
        try:
            self._file().put(entries, self._limit)
        except OSError as error:
            self._warn(error)

    def _file(self) -> "_CacheFile":
        file = _files.get(self._folder)
        if file is None:
            file = _files.setdefault(self._folder, _CacheFile(self._folder))
        return file

    def _warn(self, error: OSError) -> None:
        if self._folder not in _warned_of:
            _warned_of.add(self._folder)
            logger.warning(
                "The cache in %s takes no more samples (%s), so the others are read from the store. "
                "Make room there, or lower cache_limit.",
                self._folder,
                error.strerror,
            )


def cache_from(cache_dir: StrPath | None, cache_limit: int | str | None) -> DiskCache | None:
    """The cache that a dataset's two arguments ask for."""
    if cache_dir is None:
        if cache_limit is not None:
            raise ValueError(f"cache_limit={cache_limit!r} has no cache to limit. Pass cache_dir too.")
        return None
    refuse_windows("a dataset with cache_dir")
    folder = os.fspath(cache_dir)
    if is_uri(folder) or not folder:
        raise ValueError(f"cache_dir must be a folder on this machine, but got {redact(folder)!r}.")
    limit = None if cache_limit is None else _limit_in_bytes(cache_limit)
    return DiskCache(os.path.realpath(os.path.expanduser(folder)), limit)


def _limit_in_bytes(limit: int | float | str) -> int:
    if isinstance(limit, str):
        match = _SIZE.fullmatch(limit.strip())
        if match is None:
            raise ValueError(f'cache_limit must be a size, such as "50GB" or "2 TiB", but got {limit!r}.')
        number, prefix, is_binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        limit = int(float(number) * (1024 if is_binary else 1000) ** power)
    if isinstance(limit, float) and limit.is_integer():  # Such as 50e9.
        limit = int(limit)
    return whole_number("cache_limit, in bytes,", limit, minimum=LEAST_LIMIT)


class _CacheFile:
    """The file, open in one process. It is not mapped, since a full disk would then end the process."""

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._folder = folder
        self._path = os.path.join(folder, FILE_NAME)
        # Only its owner may read it, since it holds what only they may be allowed to fetch.
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        self.writing = threading.Lock()
        self._layout, _ = self._read_header()

    def get(self, keys: Sequence[bytes], lengths: Sequence[int]) -> list[bytes | None]:
        contents: list[bytes | None] = [None] * len(keys)
        if self._layout is None:
            return contents
        # The loop calls nothing of ours, since it takes a good part of a cached window's time.
        _, buckets, ring_start, ring_bytes = self._layout
        descriptor = self._descriptor
        for number, digest in enumerate(map(xxh3_128_digest, keys)):
            tag, seed = _HASHES.unpack(digest)
            bucket = os.pread(descriptor, _BUCKET_BYTES, _HEADER_BYTES + seed % buckets * _BUCKET_BYTES)
            found = bucket.find(tag)
            if 0 <= found <= len(bucket) - _SLOT.size:
                _, position, checksum = _SLOT.unpack_from(bucket, found)
                content = os.pread(descriptor, lengths[number], ring_start + position % ring_bytes)
                if xxh3_64_intdigest(content, seed) == checksum:
                    contents[number] = content
        return contents

    def set_limit(self, limit: int | None) -> None:
        with self._locked():
            layout, _ = self._read_header()
            if layout is None or limit not in (None, layout.limit):
                layout = self._emptied(limit)
            self._layout = layout

    def put(self, entries: Sequence[tuple[bytes, bytes]], limit: int | None) -> None:
        with self._locked():
            layout, position = self._read_header()
            # Where datasets with different limits share the file, the lowest holds.
            if layout is None or (limit is not None and limit < layout.limit):
                layout = self._emptied(limit)
                position = 0
            self._layout = layout
            try:
                for key, content in entries:
                    position = self._add(layout, position, key, content)
            finally:
                self._write_header(layout, position)

    def _add(self, layout: _Layout, position: int, key: bytes, content: bytes) -> int:
        """Returns the position after the entry. Positions count on from one round of the ring to the next."""
        if len(content) > layout.ring_bytes:
            return position
        left_in_round = layout.ring_bytes - position % layout.ring_bytes
        if len(content) > left_in_round:
            position += left_in_round
        self._write(content, layout.ring_start + position % layout.ring_bytes)
        tag, seed = _HASHES.unpack(xxh3_128_digest(key))
        slot = _SLOT.pack(tag, position, xxh3_64_intdigest(content, seed))
        self._write(slot, self._slot_for(tag, _HEADER_BYTES + seed % layout.buckets * _BUCKET_BYTES))
        return position + len(content)

    def _slot_for(self, tag: bytes, start: int) -> int:
        """Of the bucket at `start`, the slot with this tag, or else an empty one, or else the oldest."""
        bucket = os.pread(self._descriptor, _BUCKET_BYTES, start).ljust(_BUCKET_BYTES, b"\0")
        ranks = [(held != tag, any(held), position) for held, position, _ in _SLOT.iter_unpack(bucket)]
        return start + ranks.index(min(ranks)) * _SLOT.size

    def _emptied(self, limit: int | None) -> _Layout:
        os.ftruncate(self._descriptor, 0)
        layout = _Layout.within(limit or max(LEAST_LIMIT, shutil.disk_usage(self._folder).free // 2))
        self._write_header(layout, 0)
        return layout

    def _read_header(self) -> tuple[_Layout | None, int]:
        """The layout and the next position. The layout is None in a new or damaged file."""
        header = os.pread(self._descriptor, _HEADER.size + 16, 0)
        fields = header[: _HEADER.size]
        if header != fields + xxh3_128_digest(fields):
            return None, 0
        limit, position = _HEADER.unpack(fields)
        return _Layout.within(limit), position

    def _write_header(self, layout: _Layout, position: int) -> None:
        fields = _HEADER.pack(layout.limit, position)
        self._write(fields + xxh3_128_digest(fields), 0)

    def _write(self, content: bytes, offset: int) -> None:
        written = 0
        while written < len(content):  # After a short write, the next one raises the cause.
            written += os.pwrite(self._descriptor, content[written:], offset + written)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A POSIX lock, since the system frees it when its holder dies, and a fork does not inherit it."""
        with self.writing:
            if not os.fstat(self._descriptor).st_nlink:  # The user has deleted it, to get the room back.
                os.makedirs(self._folder, exist_ok=True)
                with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as new:
                    os.dup2(new.fileno(), self._descriptor, inheritable=False)
            os.lockf(self._descriptor, os.F_LOCK, 0)
            try:
                yield
            finally:
                os.lockf(self._descriptor, os.F_ULOCK, 0)


def _free_the_parents_locks() -> None:
    for file in _files.values():
        file.writing = threading.Lock()


# By folder. A process opens each once, since it loses a POSIX lock when it closes any handle of the file.
_files: dict[str, _CacheFile] = {}
_warned_of: set[str] = set()
at_fork(after_in_child=_free_the_parents_locks)
