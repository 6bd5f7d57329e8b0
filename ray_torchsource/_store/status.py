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
from ray_torchsource._store.finished import Finished, part_writer, parts_among
from ray_torchsource._store.folder import SUCCESS, marker_among
from ray_torchsource._store.keys import Indices, Key
from ray_torchsource._store.lock import LOCK, FolderError, is_held
from ray_torchsource._store.place import Place
from ray_torchsource._store.progress import Progress
from ray_torchsource._store.record import Record
from ray_torchsource._store.shares import (
    deals_in,
    done_reports,
    files_of_ranks,
    joint_progress,
    read_reports,
    reports_on,
)

T = TypeVar("T")
Listing = dict[str, fs.FileInfo]
_THREADS = 16
_TRIES = 5


class State(enum.StrEnum):
    RUNNING = "running"
    COMPLETE = "complete"
    LIMITED = "limited"  # It ended at its limit.
    KILLED = "killed"  # It had no time to give up its lock.
    STOPPED = "stopped"  # By an error, or by Ctrl-C.
    WAITING = "waiting"  # Some ranks are done, and none is running.


@dataclass(frozen=True)
class RanksStatus:
    """Of `count` ranks, those that are `done` with their shares."""

    count: int
    done: list[int]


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
        ranks: None unless ranks have begun a job that is not yet complete.
    """

    place: Place
    state: State
    complete: bool
    call: str | None
    rows: int
    files: int
    failed: dict[Key, str]
    progress: Progress | None
    ranks: RanksStatus | None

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


def _steadily(place: Place, read: Callable[[Listing], T]) -> T:
    """Calls `read` with the folder's files, and again if it fails because a job has changed a part."""
    for _ in range(_TRIES - 1):
        names = place.listing()
        try:
            return read(names)
        except OSError:
            has_new_reports = files_of_ranks(names) != files_of_ranks(place.listing())
            if not (has_new_reports or _has_changed_a_part(place, names)):
                raise
    return read(place.listing())


def _has_changed_a_part(place: Place, before: Listing) -> bool:
    """Whether a job has removed or rewritten one since that listing."""
    now = {name: (info.size, info.mtime_ns) for name, info in place.listing().items()}
    return any(now.get(name) != (before[name].size, before[name].mtime_ns) for name in parts_among(before))


def _status(place: Place, name: str, was_abandoned: bool, names: Listing) -> Status:
    parts = parts_among(names)
    if RECORD not in names and (parts or not _has_a_lock(names)):
        raise FolderError(f"{name} has no {RECORD}, so no job has stored rows there. Name a job's folder.")
    record = Record.read(place) if RECORD in names else Record(call="")
    with ThreadPoolExecutor(_THREADS) as threads:
        rows = sum(threads.map(partial(_rows_in, place), parts))
    if len(set(map(part_writer, parts))) > 1:  # So a first run is watched without reading its keys.
        rows -= sum(map(len, _replaced_rows(place, names).values()))
    failed = record.failed
    progress = Progress.from_json(record.progress)
    ranks = None
    if deal := max(deals_in(place, names), key=lambda deal: names[deal.name].mtime_ns or 0, default=None):
        ranks = RanksStatus(deal.ranks, sorted(done_reports(deal, names)))
        latest = {file.rank: file.name for file in reports_on(deal, names)} | done_reports(deal, names)
        by_rank = read_reports(place, latest)
        failed = [*failed, *(failure for report in by_rank.values() for failure in report.failed)]
        progress = joint_progress(deal, by_rank) or progress
    return Status(
        place=place,
        state=_state(names, was_abandoned, ranks),
        complete=SUCCESS in names,
        call=record.call or None,
        rows=rows,
        files=len(parts),
        failed={failure["key"]: failure["reason"] for failure in failed},
        progress=progress,
        ranks=ranks,
    )


def _has_a_lock(names: Listing) -> bool:
    return any(name.startswith(LOCK) for name in names)


def _state(names: Listing, was_abandoned: bool, ranks: RanksStatus | None) -> State:
    if _has_a_lock(names) and not was_abandoned:
        return State.RUNNING
    if SUCCESS in names:
        return State.COMPLETE
    if LIMITED in names:
        return State.LIMITED
    if _has_a_lock(names):
        return State.KILLED
    return State.WAITING if ranks is not None and ranks.done else State.STOPPED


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


def _tables(place: Place, names: Listing) -> list[pa.Table]:
    replaced = _replaced_rows(place, names)
    by_part = {}
    for name in parts_among(names):
        with place.open(name) as part:
            by_part[name] = part.read().replace_schema_metadata()
    if replaced and _has_changed_a_part(place, names):  # Its rows have other numbers now.
        raise OSError(f"A job is rewriting the parts of {place.path}. Read it again when the job has ended.")
    for name, rows in replaced.items():
        by_part[name] = by_part[name].take(np.delete(np.arange(by_part[name].num_rows), rows))
    # A part is emptied before it is deleted.
    tables = [table for table in by_part.values() if table.num_rows] or list(by_part.values())
    schema = common_schema(table.schema for table in tables)
    return [table if table.schema.equals(schema) else conformed(table, schema) for table in tables]
