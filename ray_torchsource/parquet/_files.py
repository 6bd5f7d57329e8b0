"""Finding a dataset's files, and the columns that their folders' names hold."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

_NOT_DATA = (".crc", ".json", ".md", ".txt", ".yaml", ".yml", "$folder$")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# Only what reads back as it was written, so that "007" stays text.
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


def locate(path_or_uri: str | os.PathLike[str]) -> tuple[fs.FileSystem, str]:
    if not isinstance(path_or_uri, str | os.PathLike):
        raise TypeError(f"path_or_uri must be one file, folder or URI, but got {path_or_uri!r}.")
    location = os.fspath(path_or_uri)
    if "://" not in location:
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(location))
    filesystem, path = fs.FileSystem.from_uri(location)
    return filesystem, path.rstrip("/")


def list_files(filesystem: fs.FileSystem, root: str) -> list[str]:
    """Every file at or under `root`, in one order on every machine."""
    kind = filesystem.get_file_info(root).type
    if kind == fs.FileType.NotFound:
        raise FileNotFoundError(f"{root} does not exist. Pass a Parquet file or a folder, without wildcards.")
    if kind == fs.FileType.File:
        return [root]
    found = filesystem.get_file_info(fs.FileSelector(root, recursive=True))
    return sorted(info.path for info in found if info.type != fs.FileType.Directory)


def is_data(root: str, path: str) -> bool:
    """False for the markers, checksums and notes that writers and people leave beside the data."""
    parts = PurePosixPath(path).relative_to(root).parts
    if any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in parts):
        return False
    return path == root or not path.lower().endswith(_NOT_DATA)


def partition_of(root: str, path: str) -> dict[str, str | None]:
    """The `key=value` folders between `root` and the file."""
    pairs = (part.split("=", 1) for part in PurePosixPath(path).relative_to(root).parts[:-1] if "=" in part)
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}


def partition_type(values: list[str | None]) -> pa.DataType:
    whole = all(value is None or _INTEGER.fullmatch(value) for value in values)
    return pa.int64() if whole else pa.large_string()
