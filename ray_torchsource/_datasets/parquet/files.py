"""Finding a dataset's files, and the columns that their folders' names hold."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

_NOT_DATA = (".crc", ".json", ".md", ".txt", ".yaml", ".yml", "$folder$")
_WILDCARD = re.compile(r"[*?\[]")
_KEY_AND_VALUE = re.compile(r"/([^/=]*)=([^/]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"
# Only what reads back as it was written. PyArrow's own inference makes 7 of "007", and fails on nulls alone.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Puts the file's name on whatever goes wrong with its contents."""
    try:
        yield
    except MemoryError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise OSError(
            f"{path} could not be read ({str(error).strip()}). "
            "If it is damaged or is no Parquet file, write it again or move it away."
        ) from error


def list_files(filesystem: fs.FileSystem, path: str) -> tuple[str, list[str]]:
    """The root of a file, folder or glob pattern, and the files that it names, in one order everywhere.

    A pattern's root is the folder that it starts in. A folder that it matches is taken whole.
    """
    root, pattern = path, list[str]()
    while (top := filesystem.get_file_info(root)).type == fs.FileType.NotFound and _WILDCARD.search(root):
        root, _, name = root.rpartition("/")
        pattern.insert(0, name)
    if top.type == fs.FileType.NotFound:
        raise FileNotFoundError(f"{root} does not exist. Pass a Parquet file, a folder or a glob pattern.")
    return root, sorted(set(_matches(filesystem, top, pattern)))


def _matches(filesystem: fs.FileSystem, top: fs.FileInfo, pattern: list[str]) -> Iterator[str]:
    if top.type != fs.FileType.Directory:
        yield from [] if pattern else [top.path]
    elif pattern[:1] in ([], ["**"]):
        # One listing, since an object store is slow to walk.
        for info in _listing(filesystem, top.path, recursive=True):
            if info.type != fs.FileType.Directory and _begins(
                info.path[len(top.path) + 1 :].split("/"), pattern
            ):
                yield info.path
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


def is_data(root: str, path: str) -> bool:
    """False for the markers, checksums and notes that writers and people leave beside the data."""
    parts = PurePosixPath(path).relative_to(root).parts
    if any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in parts):
        return False
    return path == root or not path.lower().endswith(_NOT_DATA)


def partition_values(root: str, path: str) -> dict[str, str | None]:
    """The `key=value` folders between `root` and the file, as text."""
    pairs = _KEY_AND_VALUE.findall(path.removeprefix(root))
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def partition_type(values: list[str | None]) -> pa.DataType:
    whole = all(value is None or _INTEGER.fullmatch(value) for value in values)
    return pa.int64() if whole else pa.large_string()
