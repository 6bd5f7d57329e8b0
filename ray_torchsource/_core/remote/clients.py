"""One process's connection to a store, and what differs from store to store. No method here tries again."""

import contextlib
import errno
import re
from datetime import datetime
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from ray_torchsource._core.system import at_fork

BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_OPEN_OBJECTS = 64
# Arrow raises a plain OSError whatever the cause, so only the words of each vendor's library tell them apart.
_BUSY = re.compile(
    r"AWS Error (SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|THROTTLING|REQUEST_TIMEOUT)\b"
    r"|\(HTTP status (408|429|50[0234])\)"
    r"|Status\((UNAVAILABLE|RESOURCE_EXHAUSTED|INTERNAL|DEADLINE_EXCEEDED):"
    r"|Azure Error: \[\w*\] (408|429|50[0234])\b"
)
_OUT_OF_REACH = re.compile(
    r"AWS Error NETWORK_CONNECTION\b|CURL error \[|Fail to get a new connection"
    r"|Error while (reading|sending)|Connection (was )?closed|Timeout waiting for socket"
)


class Version(NamedTuple):
    """Tells an object from the one that replaces it.

    Attributes:
        size: Its bytes.
        seconds: When it was written, in whole seconds since 1970. It is 0 where the store does not say.
        etag: The store's own mark of this content, or "".
    """

    size: int
    seconds: int
    etag: str = ""


class Fetched(NamedTuple):
    """Bytes of an object, and the version that they are from."""

    content: bytes
    version: Version


class Client:
    """Any Arrow file system. The subclasses know more of theirs.

    Attributes:
        uploads_whole: Whether an object appears only once all of it is uploaded.
        renames: Whether a move is one step. Where it is not, a copy appears whole.
    """

    uploads_whole = False
    renames = True

    def __init__(self, filesystem: fs.FileSystem) -> None:
        self._filesystem = filesystem

    @classmethod
    def at(cls, uri: str) -> "Client":
        return cls(fs.FileSystem.from_uri(uri)[0])

    @property
    def filesystem(self) -> fs.FileSystem:
        return self._filesystem

    def is_busy(self, error: Exception) -> bool:
        """Whether the store has answered that it cannot serve now."""
        return _BUSY.search(str(error)) is not None and not self.is_out_of_reach(error)

    def is_out_of_reach(self, error: Exception) -> bool:
        return isinstance(error, ConnectionError | TimeoutError) or bool(_OUT_OF_REACH.search(str(error)))

    def list(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        return self.filesystem.get_file_info(selector)

    def read(self, path: str) -> bytes:
        with self.filesystem.open_input_stream(path, compression=None) as stream:
            return stream.read()

    def fetch_range(self, path: str, start: int, length: int) -> Fetched:
        with self.filesystem.open_input_file(path) as file:
            return self._range_of(path, file, start, length)

    def _range_of(self, path: str, file: pa.NativeFile, start: int, length: int) -> Fetched:
        content = b""
        if start < file.size():
            content = file.read_at(min(length, file.size() - start), start)
        return Fetched(content, self._version_of(path, file))

    def version(self, path: str) -> Version:
        info = self.filesystem.get_file_info(path)
        if not info.is_file:
            raise FileNotFoundError(f"{path} does not exist.")
        return Version(info.size, (info.mtime_ns or 0) // 10**9)

    def _version_of(self, path: str, file: pa.NativeFile) -> Version:
        return self.version(path)

    def upload(self, path: str, content: pa.Buffer) -> None:
        # In one call, since Arrow publishes whatever a stream holds when an exception closes it.
        with self.filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(content)


class EtagClient(Client):
    """A store that tells an object's ETag and time as it is opened, and has no rename."""

    renames = False

    def version(self, path: str) -> Version:
        with self.filesystem.open_input_file(path) as file:
            return self._version_of(path, file)

    def _version_of(self, path: str, file: pa.NativeFile) -> Version:
        told = file.metadata()
        written = datetime.fromisoformat(told["Last-Modified"].decode())
        return Version(file.size(), int(written.timestamp()), told.get("ETag", b"").decode())


class GcsClient(Client):
    uploads_whole = True
    renames = False

    def __init__(self, filesystem: fs.FileSystem) -> None:
        super().__init__(filesystem)
        # Opening takes two requests, and one holds the GIL. An open object stays at its version.
        self._opened = lru_cache(_OPEN_OBJECTS)(filesystem.open_input_file)

    @classmethod
    def at(cls, uri: str) -> Client:
        # Left alone, Google's library tries for 15 minutes in silence, even with a wrong endpoint.
        if "retry_limit_seconds=" not in uri:
            uri += ("&" if "?" in uri else "?") + "retry_limit_seconds=2"
        return super().at(uri)

    def is_out_of_reach(self, error: Exception) -> bool:
        """Arrow reports an object as closed whose first bytes did not come."""
        return super().is_out_of_reach(error) or "operation on closed file" in str(error)

    def fetch_range(self, path: str, start: int, length: int) -> Fetched:
        try:
            return self._range_of(path, self._opened(path), start, length)
        except (OSError, ValueError):  # The version that was opened may have been replaced.
            self._opened.cache_clear()
            return self._range_of(path, self._opened(path), start, length)

    def _version_of(self, path: str, file: pa.NativeFile) -> Version:
        written = datetime.fromisoformat(file.metadata()["updated"].decode())
        return Version(file.size(), int(written.timestamp()))

    def list(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        """Arrow's own listing omits a folder that has no placeholder object, as most have not."""
        folder = selector.base_dir.rstrip("/")
        deep = super().list(fs.FileSelector(folder, selector.allow_not_found, recursive=True))
        if selector.recursive:
            return deep
        found = {}
        for info in deep:
            name, slash, _ = info.path[len(folder) + 1 :].partition("/")
            if slash or not info.is_file:
                found[name, "folder"] = fs.FileInfo(f"{folder}/{name}", fs.FileType.Directory)
            else:
                found[name, "file"] = info
        return list(found.values())


class AzureClient(EtagClient):
    """Arrow begins an upload by writing an empty blob, and moves only in a hierarchical namespace."""

    def __init__(self, filesystem: fs.FileSystem, port: int) -> None:
        super().__init__(filesystem)
        _cut_in_forks(port)

    @classmethod
    def at(cls, uri: str) -> Client:
        usual_port = 80 if "enable_tls=false" in uri else 443
        return cls(fs.FileSystem.from_uri(uri)[0], urlsplit(uri).port or usual_port)


@cache
def _cut_in_forks(port: int) -> None:
    """Azure's library has one pool of connections for all clients, which a fork would go on using."""
    from ray_torchsource._core.forks import cut_connections

    at_fork(after_in_child=partial(cut_connections, port))


class FsspecClient(Client):
    def __init__(self, filesystem: fs.FileSystem) -> None:
        self._fsspec = filesystem.handler.fs
        super().__init__(fs.PyFileSystem(_FsspecHandler(self._fsspec)))
        self._is_an_object_store = self._fsspec.async_impl  # As s3fs, gcsfs and adlfs are.
        self.uploads_whole = self._is_an_object_store

    def is_busy(self, error: Exception) -> bool:
        status = getattr(error, "code", None) or getattr(error, "status_code", None)
        return getattr(error, "errno", None) == errno.EBUSY or status in BUSY_STATUSES

    def read(self, path: str) -> bytes:
        return self._fsspec.cat_file(path)

    def fetch_range(self, path: str, start: int, length: int) -> Fetched:
        version = self.version(path)
        if start >= version.size:
            return Fetched(b"", version)
        return Fetched(self._fsspec.cat_file(path, start=start, end=start + length), version)

    def upload(self, path: str, content: pa.Buffer) -> None:
        if not self._is_an_object_store:
            with contextlib.suppress(FileExistsError):
                self._fsspec.makedirs(path.rpartition("/")[0], exist_ok=True)
        self._fsspec.pipe_file(path, content.to_pybytes())


class _FsspecHandler(fs.FSSpecHandler):
    """Arrow's own loses most stores' times, keeps old listings, and takes a `[` or `?` for a wildcard."""

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        self.fs.invalidate_cache()
        return super().get_file_info(paths)

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        self.fs.invalidate_cache()
        return super().get_file_info_selector(selector)

    @staticmethod
    def _create_file_info(path: str, info: dict[str, Any]) -> fs.FileInfo:
        times = (info.get(name) for name in ("mtime", "LastModified", "last_modified", "created"))
        written = next((time for time in times if isinstance(time, datetime | float | int)), None)
        return fs.FSSpecHandler._create_file_info(path, info | {"mtime": written})

    def delete_file(self, path: str) -> None:
        if not self.fs.exists(path):
            raise FileNotFoundError(path)
        self.fs.rm_file(path)

    def copy_file(self, src: str, dest: str) -> None:
        self.fs.cp_file(src, dest)

    def move(self, src: str, dest: str) -> None:
        from fsspec import AbstractFileSystem

        if type(self.fs).mv is AbstractFileSystem.mv:
            self.copy_file(src, dest)
            self.fs.rm_file(src)
        else:
            self.fs.mv(src, dest)
