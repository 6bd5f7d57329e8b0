"""Opening a path or a URI, and reading and writing files on a disk or in a store."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from ray_torchsource._core.listing import path_bytes
from ray_torchsource._core.remote.clients import (
    AzureClient,
    Client,
    Fetched,
    FsspecClient,
    GcsClient,
    Version,
)
from ray_torchsource._core.remote.handler import Remote
from ray_torchsource._core.uris import has_a_slash_in_its_password, is_uri, redact, split_uri

StrPath = str | os.PathLike[str]
T = TypeVar("T")

STAGED = ".staged-"  # How the name of a file begins that is not yet published.
_CANNOT_RENAME = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)
_THROUGH_FSSPEC = ("fsspec+", "hf://")
_LOCAL_THROUGH_FSSPEC = ("fsspec+file://", "fsspec+local://")
_CLIENTS: dict[str, type[Client]] = {"gcs": GcsClient, "abfs": AzureClient}
_PERCENT_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")


@dataclass(frozen=True)
class Located:
    """A path on a file system that is open already. It stands in for a URI, and needs no credentials."""

    filesystem: fs.FileSystem
    path: str

    def __fspath__(self) -> str:
        return self.path


class Store:
    """The files of a file system that `locate` gave. It forks and pickles, and threads may share it.

    A remote store's requests wait out an outage, here and on `filesystem` alike.
    """

    def __init__(self, filesystem: fs.FileSystem) -> None:
        self.filesystem = filesystem
        self.is_local = isinstance(filesystem, fs.LocalFileSystem)
        handler = getattr(filesystem, "handler", None)
        if not isinstance(handler, Remote):
            handler = Remote(f"{filesystem.type_name}://", partial(Client, filesystem))
        self._remote: Remote = handler

    def __reduce__(self) -> tuple[type, tuple[fs.FileSystem]]:
        return Store, (self.filesystem,)

    def __deepcopy__(self, copies: dict[int, Any]) -> "Store":
        """A copy would connect, and look for credentials, again."""
        return self

    @property
    def is_in_memory(self) -> bool:
        """Whether its files are this process's alone."""
        return self._remote.name.startswith("fsspec+memory://")

    def open(self, path: str) -> IO[bytes]:
        """A file for reading and seeking, in this process only. Each read of a remote one is a request."""
        if self.is_local:
            return open(path if path.isascii() else path_bytes(path), "rb")
        return self._remote.open(path)  # type: ignore[return-value]

    def read(self, path: str) -> bytes:
        """All of a file. On S3 and GCS that takes one request."""
        if self.is_local:
            with self.open(path) as file:
                return file.read()
        return self._remote.call(lambda client: client.read(path))

    def fetch_range(self, path: str, start: int, length: int) -> Fetched:
        """`length` bytes from `start` on, or fewer where the file ends. On S3 that takes one request."""
        if length == 0:
            return Fetched(b"", self.version(path))
        if self.is_local:
            with self.open(path) as file:
                file.seek(start)
                return Fetched(file.read(length), _version_on_disk(os.fstat(file.fileno())))
        return self._remote.call(lambda client: client.fetch_range(path, start, length))

    def version(self, path: str) -> Version:
        """The file's version now."""
        if self.is_local:
            return _version_on_disk(os.stat(path_bytes(path)))
        return self._remote.call(lambda client: client.version(path))

    def with_arrow(self, read: Callable[[fs.FileSystem], T]) -> T:
        """Calls `read` with Arrow's own file system, whose threads need no GIL. It may be called again."""
        if self.is_local:
            return read(self.filesystem)
        return self._remote.call(lambda client: read(client.filesystem))

    def write(self, path: str, content: Any) -> None:
        """Writes a file from bytes or a buffer. A reader finds the old file or the new one, never a part."""
        content = pa.py_buffer(content)
        if not self.is_local and self._remote.client.uploads_whole:
            self._remote.upload(path, content)
            return
        staged = f"{path.rpartition('/')[0]}/{STAGED}{uuid.uuid4().hex}"
        try:
            self.create(staged, content)
            self.move(staged, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.delete(staged)
            raise

    def create(self, path: str, content: Any) -> None:
        """Writes a file in place. On some stores a reader can see it before it is whole."""
        if self.is_local:
            with self.creating(path) as file:
                file.write(content)
        else:
            self._remote.upload(path, pa.py_buffer(content))

    @contextlib.contextmanager
    def creating(self, path: str) -> Iterator[pa.NativeFile]:
        """As `create`, for content that may not fit in memory. For a store it waits in a temporary file."""
        if self.is_local:
            with pa.OSFile(path_bytes(path), "wb") as file:
                yield file
                os.fsync(file.fileno())
            return
        with tempfile.NamedTemporaryFile(prefix="rts-upload-") as spool:
            with pa.OSFile(spool.name, "wb") as file:
                yield file
            with pa.memory_map(spool.name) as mapped:
                self._remote.upload(path, mapped.read_buffer())

    def move(self, source: str, target: str) -> None:
        """Makes `target` appear whole, in place of any file of that name. Without a rename, it is copied."""
        if not self.is_local:
            self._remote.move(source, target)
            return
        try:
            os.replace(source, target)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            _copy_on_a_mounted_bucket(source, target)
            os.remove(source)

    def delete(self, path: str) -> None:
        """Deletes a file, if there is one."""
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(path)


def _version_on_disk(status: os.stat_result) -> Version:
    return Version(status.st_size, status.st_mtime_ns // 10**9, str(status.st_mtime_ns))


def _copy_on_a_mounted_bucket(source: str, target: str) -> None:
    """Such a mount uploads a file when it is closed, so other machines see the copy whole."""
    with open(source, "rb") as old, open(target, "wb") as new:
        try:
            shutil.copyfileobj(old, new)
        except BaseException:
            with contextlib.suppress(OSError):
                new.close()
            os.remove(target)
            raise


def locate(location: StrPath, filesystem: fs.FileSystem | None = None) -> tuple[fs.FileSystem, str]:
    """The file system of a local path or a URI, and the full path on it."""
    if isinstance(location, Located):
        return location.filesystem, location.path
    path = os.fspath(location)
    if filesystem is None and is_uri(path):
        uri = path
        filesystem, path = open_uri(uri)
        path = as_stored(filesystem, path, uri)
    if filesystem is None:
        filesystem = fs.LocalFileSystem()
    if isinstance(filesystem, fs.LocalFileSystem):
        return filesystem, os.path.abspath(os.path.expanduser(path))
    return filesystem, path.rstrip("/")


def open_uri(uri: str) -> tuple[fs.FileSystem, str]:
    """The file system of a URI, and the path on it, letter for letter as it is written."""
    kind: type[Exception] = ValueError
    cause = "its password holds a slash"
    if not has_a_slash_in_its_password(uri):
        try:
            return _opened(uri)
        except (OSError, ValueError) as error:
            kind = type(error)
            cause = redact(str(error).replace(_escaped(uri), redact(uri)))
    message = f"{redact(uri)} cannot be opened ({cause})."
    if "@" in uri:
        message += " In a password, write / as %2F and @ as %40."
    raise kind(message)  # Out here, so that not even its context holds the URI.


def _escaped(uri: str) -> str:
    """A URI as Arrow's parser needs it, which refuses a space and drops all after a `#`."""
    if uri.startswith(_THROUGH_FSSPEC):
        return uri
    host, path, options = split_uri(uri)
    return host + quote(path_bytes(path)) + (f"?{options}" if options else "")


def _opened(uri: str) -> tuple[fs.FileSystem, str]:
    escaped = _escaped(uri)
    connect: Callable[[], Client]
    if uri.lower().startswith("s3://"):
        from ray_torchsource._core.remote import s3  # botocore is slow to import.

        options, path = s3.parse(escaped)
        connect = partial(s3.S3Client, options)
    else:
        filesystem, path = fs.FileSystem.from_uri(escaped)
        if isinstance(filesystem, fs.LocalFileSystem) or uri.startswith(_LOCAL_THROUGH_FSSPEC):
            return fs.LocalFileSystem(), path
        kind = _CLIENTS.get(filesystem.type_name, Client)
        if uri.startswith(_THROUGH_FSSPEC):
            kind = FsspecClient
        connect = partial(kind.at, escaped)
    name = redact(split_uri(uri)[0]).replace("***@", "")
    return fs.PyFileSystem(Remote(name, connect)), path


def as_stored(filesystem: fs.FileSystem, path: str, uri: str) -> str:
    """The path of a URI, in which `a%20b` may be a name or may stand for `a b`.

    A store's names are taken as its own tools print them, and a `file://` URI as `Path.as_uri` writes it. The
    other reading holds where only that one exists.
    """
    if not _PERCENT_ESCAPE.search(path) or uri.startswith(_THROUGH_FSSPEC):
        return path
    readings = [path, unquote(path)]
    if isinstance(filesystem, fs.LocalFileSystem):
        readings.reverse()
    # Up to the last name with an escape, since what follows may be a pattern or a folder that is yet to be.
    names = path.split("/")
    count = 1 + max(number for number, name in enumerate(names) if _PERCENT_ESCAPE.search(name))
    written = "/".join(names[:count])
    starts = {path: written, unquote(path): unquote(written)}
    for reading in readings:
        if filesystem.get_file_info(starts[reading]).type != fs.FileType.NotFound:
            return reading
    return readings[0]
