"""The files that a path or a glob pattern names, on any file system."""

import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from pyarrow import fs

_WILDCARD = re.compile(r"[*?\[]")


class Entry(NamedTuple):
    """A listed file or folder.

    Bytes of `path` that are not UTF-8 appear as lone surrogates, as in `os.listdir`. Arrow refuses such
    a string, so open the file by `path_bytes(path)`. A size or time that the store does not give is 0.
    """

    path: str
    is_folder: bool
    size: int = 0
    mtime_ns: int = 0

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def path_bytes(path: str) -> bytes:
    """A listed path as the file system stores it."""
    return path.encode("utf-8", "surrogateescape")


def path_text(path: bytes) -> str:
    """The inverse of `path_bytes`."""
    return path.decode("utf-8", "surrogateescape")


def has_wildcard(path: str) -> bool:
    return _WILDCARD.search(path) is not None


def list_infos(
    filesystem: fs.FileSystem,
    path: str,
    wanted: str,
    *,
    is_marker: Callable[[str], bool] = lambda name: False,
) -> tuple[str, list[Entry]]:
    """The root of a file, folder or glob pattern, and the files that it names, in one order everywhere.

    A pattern's root is the folder that it starts in. A folder that it matches is taken whole.

    Args:
        filesystem: Where `path` lies.
        path: A file, a folder or a glob pattern.
        wanted: What the error asks for, if `path` does not exist.
        is_marker: Picks by their names the files to list in every folder on the way, whatever the pattern.
    """
    root = path
    pattern: list[str] = []
    top = filesystem.get_file_info(path_bytes(root))
    while top.type == fs.FileType.NotFound and has_wildcard(root):
        root, _, name = root.rpartition("/")
        pattern.insert(0, name)
        top = filesystem.get_file_info(path_bytes(root))
    if top.type == fs.FileType.NotFound:
        raise FileNotFoundError(f"{root} does not exist. Pass {wanted}.")
    found = {entry.path: entry for entry in _matches(filesystem, _entry(top), pattern, is_marker)}
    return root, [found[name] for name in sorted(found)]


def list_folder(filesystem: fs.FileSystem, folder: str, *, recursive: bool = False) -> list[Entry]:
    """The files and folders in a folder, in no particular order."""
    selector = fs.FileSelector(path_bytes(folder), recursive=recursive)
    entries = [_entry(info) for info in filesystem.get_file_info(selector)]
    if not isinstance(filesystem, fs.LocalFileSystem):
        return entries
    folders = [folder]
    if recursive:
        folders += [entry.path for entry in entries if entry.is_folder]
    # Arrow leaves out a link to nothing, such as a part that was never fetched.
    return entries + [link for name in folders for link in _broken_links(name)]


def _entry(info: fs.FileInfo) -> Entry:
    try:
        path = info.path
    except UnicodeDecodeError as error:  # Arrow gives the bytes of such a path in no other way.
        path = path_text(error.object)
    return Entry(path, info.type == fs.FileType.Directory, info.size or 0, info.mtime_ns or 0)


def _broken_links(folder: str) -> Iterator[Entry]:
    for found in os.scandir(path_bytes(folder)):
        if found.is_symlink() and not os.path.exists(found.path):
            yield Entry(path_text(found.path), is_folder=False)


def _matches(
    filesystem: fs.FileSystem, top: Entry, pattern: list[str], is_marker: Callable[[str], bool]
) -> Iterator[Entry]:
    """The files at or under `top` that the rest of a pattern names."""
    if not top.is_folder:
        if not pattern:
            yield top
    elif not pattern or pattern[0] == "**":
        # One listing, since an object store is slow to walk.
        for entry in list_folder(filesystem, top.path, recursive=True):
            names = entry.path[len(top.path) + 1 :].split("/")
            if not entry.is_folder and (_begins(names, pattern) or is_marker(entry.name)):
                yield entry
    else:
        for entry in list_folder(filesystem, top.path):
            if is_marker(entry.name) and not entry.is_folder:
                yield entry
            elif fnmatchcase(entry.name, pattern[0]):
                yield from _matches(filesystem, entry, pattern[1:], is_marker)


def _begins(names: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches the first parts of a path."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_begins(names[skipped:], pattern[1:]) for skipped in range(len(names)))
    return bool(names) and fnmatchcase(names[0], pattern[0]) and _begins(names[1:], pattern[1:])
