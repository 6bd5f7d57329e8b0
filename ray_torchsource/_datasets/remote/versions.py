"""Reading files in a store as they were when a dataset was built, or not at all."""

from typing import Any

import pyarrow as pa

from ray_torchsource._core.listing import path_bytes
from ray_torchsource._core.remote.clients import Version
from ray_torchsource._datasets.files.file import File, fetch_all


def changed(file: File) -> OSError:
    return OSError(
        f"{file} has changed since this dataset was built, or is damaged. Build the dataset again."
    )


class Versions:
    """Listed files by number, each held to one version.

    Args:
        files: A sequence of `File`. None stands for a number that is not in use.
        marks: For each file, more of what tells it from others, as an Arrow array of text.
        asks: Whether to ask the store for each file's ETag, which takes a request. A listing has only the
            size and the second, so a cache that outlives the dataset needs that.
    """

    def __init__(self, files: Any, marks: pa.Array | None = None, *, asks: bool) -> None:
        self._files = files
        self._marks = marks
        self._etags = pa.array(fetch_all(_etag_now, files) if asks else [""] * len(files), pa.string())

    def name(self, number: int) -> bytes:
        """No other file has this name, nor this one after a change."""
        file = self._files[number]
        mark = "" if self._marks is None else self._marks[number]
        return path_bytes(f"{file} {file.size} {file.mtime_ns} {self._etags[number]} {mark}")

    def read(self, number: int, start: int, length: int) -> bytes:
        """Exactly these bytes. Any thread may call it."""
        file = self._files[number]
        content, version = file.fetch_range(start, length)
        if etag := self._etags[number].as_py():
            is_same = etag == _etag_of(version)
        else:
            is_same = file.was_listed_as(version)
        if not is_same or len(content) != length:
            raise changed(file)
        return content


def _etag_now(file: File | None) -> str:
    if file is None or file.is_local or file.is_url:
        return ""
    version = file.version()
    if not file.was_listed_as(version):
        raise changed(file)
    return _etag_of(version)


def _etag_of(version: Version) -> str:
    return version.etag.strip('"')
