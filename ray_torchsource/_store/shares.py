"""What ranks leave in a folder for each other, until the last one has completed it.

    .ranks-<deal>.parquet                          a `Deal`: which rank takes which samples
    .ranks-<deal>-<rank>-<writer>.parquet          a `Report` on a share that is under way
    .ranks-<deal>-<rank>-<writer>-done.parquet     a `Report` on a share that is done

Like the record, each is JSON in the footer of a Parquet file without rows.
"""

import dataclasses
import enum
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_torchsource._columns.metadata import from_metadata, to_metadata
from ray_torchsource._store.place import Place
from ray_torchsource._store.progress import Progress
from ray_torchsource._store.record import read_notes, stage_notes
from ray_torchsource._store.stamps import Stamps

_THREADS = 16
_PREFIX = ".ranks-"
_DEAL = re.compile(r"\.ranks-[0-9a-f]+\.parquet")
_REPORT = re.compile(r"\.ranks-([0-9a-f]+)-(\d+)-[0-9a-f]+(-done)?\.parquet")
_FIELDS = b"ray_torchsource.ranks"
_TABLE = b"ray_torchsource.ranks.table"


@dataclass(frozen=True, kw_only=True)
class Deal:
    """How some data is divided among so many ranks. The first rank stores it, and the others follow it.

    Args:
        id: A random one.
        ranks: How many there are.
        data: A digest of the keys and stamps that can be listed, and of what else all ranks must share.
        probes: Digests of a few samples, where no stamp can be listed. 0 for one that has none.
        limit: The job's.
        launch: The first rank's.
        is_update: The folder had been complete, so its rows have to be compared.
        has_earlier_rows: The folder had rows.
        left: How many samples each rank had to score, if that was known.
        owners: The rank of each sample, in the order of reading, or of each shard of a stream.
    """

    id: str
    ranks: int
    data: str
    probes: list[int]
    limit: int | None
    launch: str | None
    is_update: bool
    has_earlier_rows: bool
    left: list[int] | None
    owners: NDArray[np.integer]

    @property
    def name(self) -> str:
        return f"{_PREFIX}{self.id}.parquet"

    def stage(self, place: Place, schema: pa.Schema) -> str:
        return _stage(place, schema, self, "owners", pa.table({"owner": self.owners}))

    @classmethod
    def read(cls, place: Place, name: str) -> "Deal":
        fields, table = _read(place, name, cls)
        return cls(**fields, owners=table["owner"].to_numpy())


class Finding(enum.IntEnum):
    """What a rank has found out about a sample of a part."""

    NOTHING = 0
    CURRENT = 1  # It is in the rank's share, and its rows are right.
    OUTDATED = 2  # It fails today, so its rows have to go.


class Findings(NamedTuple):
    """For each sample of one part: a `Finding`, and the stamp that it is to take, or 0."""

    found: NDArray[np.uint8]
    stamps: Stamps


@dataclass(frozen=True, kw_only=True)
class Report:
    """A rank's word on its share.

    Args:
        launch: The rank's.
        progress: Its `Progress`, if it has added rows.
        failed: As in the record.
        has_seen_all: Not if it has ended at the limit.
        is_rechecked: It has made a finished batch again, which was equal.
        keeps_rows: Some of its samples were finished already.
        parts: By the part's name. They hold only while the part has as many samples.
    """

    launch: str | None = None
    progress: dict[str, Any] | None = None
    failed: list[dict[str, Any]] = field(default_factory=list)
    has_seen_all: bool = True
    is_rechecked: bool = False
    keeps_rows: bool = False
    parts: dict[str, Findings] = field(default_factory=dict)

    def stage(self, place: Place, schema: pa.Schema) -> str:
        columns = {
            "part": pa.array(list(self.parts), pa.string()),
            "found": pa.array([part.found for part in self.parts.values()], pa.large_list(pa.uint8())),
            "stamps": pa.array([part.stamps for part in self.parts.values()], pa.large_list(pa.uint64())),
        }
        return _stage(place, schema, self, "parts", pa.table(columns))

    @classmethod
    def read(cls, place: Place, name: str) -> "Report":
        fields, table = _read(place, name, cls)
        parts = {}
        for part, found, stamps in zip(table["part"], table["found"], table["stamps"], strict=True):
            parts[part.as_py()] = Findings(found.values.to_numpy(), stamps.values.to_numpy())
        return cls(**fields, parts=parts)


class ReportFile(NamedTuple):
    name: str
    rank: int
    is_done: bool


def report_name(deal: Deal, rank: int, writer: str, *, is_done: bool) -> str:
    ending = "-done" if is_done else ""
    return f"{_PREFIX}{deal.id}-{rank}-{writer}{ending}.parquet"


def deal_names(names: Iterable[str]) -> list[str]:
    return sorted(filter(_DEAL.fullmatch, names))


def deals_in(place: Place, names: Iterable[str]) -> list[Deal]:
    return [Deal.read(place, name) for name in deal_names(names)]


def reports_on(deal: Deal, names: Iterable[str]) -> list[ReportFile]:
    matches = filter(None, map(_REPORT.fullmatch, sorted(names)))
    return [ReportFile(match[0], int(match[2]), bool(match[3])) for match in matches if match[1] == deal.id]


def done_reports(deal: Deal, names: Iterable[str]) -> dict[int, str]:
    """The name of the report of each rank that is done."""
    return {file.rank: file.name for file in reports_on(deal, names) if file.is_done}


def read_reports(place: Place, names: dict[int, str]) -> dict[int, Report]:
    """Both are by rank."""
    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(zip(names, threads.map(partial(Report.read, place), names.values()), strict=True))


def files_of_ranks(names: Iterable[str], deal: Deal | None = None) -> list[str]:
    """Of one deal, or of all. Deals come first, since their reports mean nothing once they are deleted."""
    prefix = _PREFIX if deal is None else _PREFIX + deal.id
    return sorted((name for name in names if name.startswith(prefix)), key=len)


def joint_progress(deal: Deal, reports: dict[int, Report]) -> Progress | None:
    """That of all ranks together, from the reports by rank. None if no rank has added a row."""
    notes = {rank: note for rank, report in reports.items() if (note := Progress.from_json(report.progress))}
    if not notes:
        return None
    total = None
    if deal.left is not None:
        total = sum(notes[rank].total or 0 if rank in notes else left for rank, left in enumerate(deal.left))
    return Progress(
        samples=sum(note.samples for note in notes.values()),
        total=total,
        new_rows=sum(note.new_rows for note in notes.values()),
        seconds=max(note.seconds for note in notes.values()),
        noted_at=max(note.noted_at for note in notes.values()),
    )


def _stage(place: Place, schema: pa.Schema, value: Any, in_table: str, table: pa.Table) -> str:
    fields = {name: entry for name, entry in vars(value).items() if name != in_table}
    notes = {_FIELDS: json.dumps(fields).encode(), _TABLE: to_metadata(table, "zstd")}
    return stage_notes(place, schema, notes)


def _read(place: Place, name: str, kind: Any) -> tuple[dict[str, Any], pa.Table]:
    notes, _ = read_notes(place, name)
    known = {entry.name for entry in dataclasses.fields(kind)}
    fields = {name: value for name, value in json.loads(notes[_FIELDS]).items() if name in known}
    return fields, from_metadata(notes[_TABLE])
