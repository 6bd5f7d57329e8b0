"""Finding a dataset's files, and the columns that their folders' names hold."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa

_NOT_DATA = (".crc", ".json", ".md", ".txt", ".yaml", ".yml", "$folder$")
_KEY_AND_VALUE = re.compile(r"/([^/=]*)=([^/]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"
# Only what reads back as it was written. PyArrow's own inference makes 7 of "007", and fails on nulls alone.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Puts the file's name on whatever goes wrong with its contents."""
    try:
        yield
    except (MemoryError, TimeoutError):  # Neither is the fault of the file.
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise OSError(
            f"{path} could not be read ({str(error).strip()}). "
            "If it is damaged or is no Parquet file, write it again or move it away."
        ) from error


def is_hidden(root: str, path: str) -> bool:
    """Whether the file's name, or that of a folder between `root` and it, starts with `.` or `_`."""
    parts = PurePosixPath(path).relative_to(root).parts
    return any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in parts)


def is_data(root: str, path: str) -> bool:
    """False for the markers, checksums and notes that writers and people leave beside the data."""
    if is_hidden(root, path):
        return False
    return path == root or not path.lower().endswith(_NOT_DATA)


def partition_values(root: str, path: str) -> dict[str, str | None]:
    """The `key=value` folders between `root` and the file, as text."""
    pairs = _KEY_AND_VALUE.findall(path.removeprefix(root))
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def partition_type(values: list[str | None]) -> pa.DataType:
    whole = all(value is None or _INTEGER.fullmatch(value) for value in values)
    return pa.int64() if whole else pa.large_string()
