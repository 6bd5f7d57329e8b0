"""The files that a path or a glob pattern names, on any file system."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from pyarrow import fs

_WILDCARD = re.compile(r"[*?\[]")


def list_infos(filesystem: fs.FileSystem, path: str, wanted: str) -> tuple[str, list[fs.FileInfo]]:
    """The root of a file, folder or glob pattern, and the files that it names, in one order everywhere.

    A pattern's root is the folder that it starts in. A folder that it matches is taken whole.
    """
    root, pattern = path, list[str]()
    while (top := filesystem.get_file_info(root)).type == fs.FileType.NotFound and _WILDCARD.search(root):
        root, _, name = root.rpartition("/")
        pattern.insert(0, name)
    if top.type == fs.FileType.NotFound:
        raise FileNotFoundError(f"{root} does not exist. Pass {wanted}.")
    found = {info.path: info for info in _matches(filesystem, top, pattern)}
    return root, [found[name] for name in sorted(found)]


def _matches(filesystem: fs.FileSystem, top: fs.FileInfo, pattern: list[str]) -> Iterator[fs.FileInfo]:
    if top.type != fs.FileType.Directory:
        yield from [] if pattern else [top]
    elif pattern[:1] in ([], ["**"]):
        # One listing, since an object store is slow to walk.
        for info in _listing(filesystem, top.path, recursive=True):
            if info.type != fs.FileType.Directory and _begins(
                info.path[len(top.path) + 1 :].split("/"), pattern
            ):
                yield info
    else:
        for info in _listing(filesystem, top.path, recursive=False):
            if fnmatchcase(info.base_name, pattern[0]):
                yield from _matches(filesystem, info, pattern[1:])


def _listing(filesystem: fs.FileSystem, folder: str, *, recursive: bool) -> list[fs.FileInfo]:
    found = filesystem.get_file_info(fs.FileSelector(folder, recursive=recursive))
    if not isinstance(filesystem, fs.LocalFileSystem):
        return found
    # Arrow leaves out a link to nothing, such as a part that was never fetched.
    folders = [folder, *(info.path for info in found if recursive and info.type == fs.FileType.Directory)]
    links = (entry.path for name in folders for entry in os.scandir(name) if entry.is_symlink())
    return found + [fs.FileInfo(link, fs.FileType.File) for link in links if not os.path.exists(link)]


def _begins(names: list[str], pattern: list[str]) -> bool:
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_begins(names[skipped:], pattern[1:]) for skipped in range(len(names)))
    return bool(names) and fnmatchcase(names[0], pattern[0]) and _begins(names[1:], pattern[1:])
