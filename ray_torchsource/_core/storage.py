"""Opening a path or a URI, and writing a local file whole or not at all."""

import os
from pathlib import Path

from pyarrow import fs

StrPath = str | os.PathLike[str]


def is_uri(location: str) -> bool:
    return "://" in location


def locate(location: StrPath, filesystem: fs.FileSystem | None = None) -> tuple[fs.FileSystem, str]:
    """The file system of a local path or a URI, and the full path on it."""
    path = os.fspath(location)
    if filesystem is None:
        filesystem, path = fs.FileSystem.from_uri(path) if is_uri(path) else (fs.LocalFileSystem(), path)
    if isinstance(filesystem, fs.LocalFileSystem):
        return filesystem, os.path.abspath(os.path.expanduser(path))
    return filesystem, path.rstrip("/")


def partial_path(path: Path) -> Path:
    """Where `path` is written until it is whole. No reader's pattern matches the name."""
    return path.with_name(f".{path.name}.partial")


def write_whole(path: Path, content: bytes) -> None:
    with partial_path(path).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial_path(path).replace(path)
