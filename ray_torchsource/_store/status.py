"""A job's folder as an onlooker sees it, while the job runs or after. Nothing here locks or writes."""

import enum
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
from pyarrow import fs

from ray_torchsource._columns.schema import common_schema, conformed
from ray_torchsource._columns.types import LIMITED, RECORD
from ray_torchsource._core.storage import StrPath, locate, redact
from ray_torchsource._store.finished import Finished, parts_among
from ray_torchsource._store.folder import SUCCESS, marker_among
from ray_torchsource._store.keys import Indices, Key
from ray_torchsource._store.lock import LOCK, FolderError, is_held
from ray_torchsource._store.place import Place
from ray_torchsource._store.progress import Progress
from ray_torchsource._store.record import Record

T = TypeVar("T")
_THREADS = 16
_TRIES = 5


class State(enum.StrEnum):
    RUNNING = "running"
    COMPLETE = "complete"
    LIMITED = "limited"  # It ended at its limit.
    KILLED = "killed"  # It had no time to give up its lock.
    STOPPED = "stopped"  # By an error, or by Ctrl-C.


@dataclass(frozen=True, kw_only=True)
class Status:
    """What a folder holds, and what has become of its job.

    Args:
        place: Where it is.
        state: The job's.
        complete: The folder has `_SUCCESS`. A later job leaves that there until it changes something.
        call: "predict", "export" or "write_parquet". None until the first part is there.
        rows: Without those that a later part replaces.
        files: The parts.
        failed: The reason for each sample that was skipped, by its key.
        progress: None if no run has noted any.
    """

    place: Place
    state: State
    complete: bool
    call: str | None
    rows: int
    files: int
    failed: dict[Key, str]
    progress: Progress | None

    @classmethod
    def of(cls, out: StrPath) -> "Status":
        place = Place(*locate(out))
        name = redact(os.fspath(out))
        info = place.filesystem.get_file_info(place.path)
        if info.is_file:
            raise FolderError(f"{name} is a file. Name the folder that the job was given.")
        if info.type == fs.FileType.NotFound:
            raise FileNotFoundError(f"{name} does not exist. Name the folder that the job was given.")
        # In this order, so that a job which starts or ends meanwhile is not taken for a killed one.
        was_abandoned = _has_a_lock(place.listing()) and not is_held(place)
        return _steadily(place, partial(_status, place, name, was_abandoned))


def read_rows(place: Place) -> list[pa.Table]:
    """Each part's rows in one schema, without those that a later part replaces."""
    return _steadily(place, partial(_tables, place))


def _steadily(place: Place, read: Callable[[Collection[str]], T]) -> T:
    """Calls `read` with the folder's file names, and again if a job has removed a part meanwhile."""
    names = place.listing()
    for _ in range(_TRIES - 1):
        try:
            return read(names)
        except OSError:
            parts = parts_among(names)
            names = place.listing()
            if all(part in names for part in parts):
                raise
    return read(names)


def _status(place: Place, name: str, was_abandoned: bool, names: Collection[str]) -> Status:
    parts = parts_among(names)
    if RECORD not in names and (parts or not _has_a_lock(names)):
        raise FolderError(f"{name} has no {RECORD}, so no job has stored rows there. Name a job's folder.")
    record = Record.read(place) if RECORD in names else Record(call="")
    with ThreadPoolExecutor(_THREADS) as threads:
        rows = sum(threads.map(partial(_rows_in, place), parts))
    return Status(
        place=place,
        state=_state(names, was_abandoned),
        complete=SUCCESS in names,
        call=record.call or None,
        rows=rows - sum(map(len, _replaced_rows(place, names).values())),
        files=len(parts),
        failed={failure["key"]: failure["reason"] for failure in record.failed},
        progress=Progress.from_json(record.progress),
    )


def _has_a_lock(names: Collection[str]) -> bool:
    return any(name.startswith(LOCK) for name in names)


def _state(names: Collection[str], was_abandoned: bool) -> State:
    if _has_a_lock(names) and not was_abandoned:
        return State.RUNNING
    if SUCCESS in names:
        return State.COMPLETE
    if LIMITED in names:
        return State.LIMITED
    return State.KILLED if _has_a_lock(names) else State.STOPPED


def _rows_in(place: Place, part: str) -> int:
    with place.open(part) as file:
        return file.metadata.num_rows


def _replaced_rows(place: Place, names: Collection[str]) -> dict[str, Indices]:
    """By the part's name. A job removes them only as it ends."""
    parts = parts_among(names)
    if marker_among(names) or len(parts) < 2:
        return {}
    has_key_column = Record.read(place).call != "write_parquet"
    finished = Finished(place, parts, has_key_column=has_key_column)
    return {part.name: finished.rows_in(part, at) for part, _, at in finished.by_part(finished.keys.repeats)}


def _tables(place: Place, names: Collection[str]) -> list[pa.Table]:
    replaced = _replaced_rows(place, names)
    tables = []
    for name in parts_among(names):
        with place.open(name) as part:
            table = part.read().replace_schema_metadata()
        if name in replaced:
            table = table.take(np.delete(np.arange(table.num_rows), replaced[name]))
        tables.append(table)
    schema = common_schema(table.schema for table in tables)
    return [table if table.schema.equals(schema) else conformed(table, schema) for table in tables]
