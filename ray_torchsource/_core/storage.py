"""Opening a path or a URI, and writing a local file whole or not at all."""

import copy
import os
import re
from dataclasses import dataclass
from pathlib import Path

from pyarrow import fs

StrPath = str | os.PathLike[str]
# An AWS secret may hold a slash, which users often leave unescaped.
_PASSWORD = re.compile(r"(://)[^/\s:@]*:\S*@")
_QUERY_SECRET = re.compile(r"([?&][\w-]*(?:secret|token|password|key|sig)[\w-]*=)[^&\s'\"]+", re.IGNORECASE)


@dataclass(frozen=True)
class Located:
    """A path on a file system that is open already. It stands in for a URI, and needs no credentials."""

    filesystem: fs.FileSystem
    path: str

    def __fspath__(self) -> str:
        return self.path


class Store:
    """An Arrow file system, of which each process has a copy of its own."""

    def __init__(self, filesystem: fs.FileSystem) -> None:
        self.is_local = isinstance(filesystem, fs.LocalFileSystem)
        # A forked worker must not talk over its parent's connections, nor close them.
        self._by_process = {os.getpid(): filesystem}

    def __reduce__(self) -> tuple[type, tuple[fs.FileSystem]]:
        return Store, (self.filesystem,)

    @property
    def filesystem(self) -> fs.FileSystem:
        process = os.getpid()
        if process not in self._by_process:
            inherited = next(iter(self._by_process.values()))
            self._by_process.setdefault(process, copy.deepcopy(inherited))
        return self._by_process[process]


def is_uri(location: str) -> bool:
    return "://" in location


def redact(text: str) -> str:
    """`text` without the credentials of any URI in it."""
    return _QUERY_SECRET.sub(r"\1***", _PASSWORD.sub(r"\1***@", text))


def locate(location: StrPath, filesystem: fs.FileSystem | None = None) -> tuple[fs.FileSystem, str]:
    """The file system of a local path or a URI, and the full path on it."""
    if isinstance(location, Located):
        return location.filesystem, location.path
    path = os.fspath(location)
    if filesystem is None:
        filesystem, path = _from_uri(path) if is_uri(path) else (fs.LocalFileSystem(), path)
    if isinstance(filesystem, fs.LocalFileSystem):
        return filesystem, os.path.abspath(os.path.expanduser(path))
    return filesystem, path.rstrip("/")


def _from_uri(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
        if "@" not in path or not _PASSWORD.search(uri) or uri.split("/")[2].count("@"):
            return filesystem, path
        kind, cause = ValueError, "its password holds a slash"
    except (OSError, ValueError) as error:
        kind, cause = type(error), redact(str(error).replace(uri, redact(uri)))  # type: ignore[assignment]
    # Raised out here, so that not even its context holds the URI.
    raise kind(f"{redact(uri)} cannot be opened ({cause}). In a password, write / as %2F and @ as %40.")


def partial_path(path: Path) -> Path:
    """Where `path` is written until it is whole. No reader's pattern matches the name."""
    return path.with_name(f".{path.name}.partial")


def write_whole(path: Path, content: bytes) -> None:
    with partial_path(path).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial_path(path).replace(path)
