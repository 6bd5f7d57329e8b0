"""The stage that writes segments as one part under a hidden name. It imports no torch."""

import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_torchsource._columns.types import LOSS
from ray_torchsource._jobs.blocks import segments_in
from ray_torchsource._jobs.segments import Rows, Segment, joined_tables
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.keys import KEY
from ray_torchsource._store.place import Place
from ray_torchsource._store.stamps import Stamps, Verdict, judge

SHORT_TEXT = 256


@dataclass
class StagedPart:
    """What the driver needs to check a staged part, and to commit it.

    Args:
        segments: Without their rows.
        long_text: The fields that the default `keep` leaves out. None until there are rows.
        staged: The file's name, or without a folder the rows themselves. None if there are no rows.
        entries, schema: The part's.
        seconds: How long writing it took.
    """

    segments: list[Segment]
    long_text: list[str] | None
    staged: Any = None
    entries: Entries | None = None
    schema: pa.Schema | None = None
    seconds: float = 0.0


class Outline(NamedTuple):
    """What decides which columns of some rows are stored. It holds none of their values.

    Args:
        schema: Their table's.
        optional, doubtful: As for `Rows`.
        with_gaps: Those of the doubtful columns that have a null.
    """

    schema: pa.Schema
    optional: Sequence[str]
    doubtful: Sequence[str]
    with_gaps: Sequence[str]

    @classmethod
    def of(cls, rows: Rows) -> "Outline":
        with_gaps = [name for name in rows.doubtful if rows.table[name].null_count]
        return cls(rows.table.schema, rows.optional, rows.doubtful, with_gaps)

    def left_out(self, long_text: list[str], per_batch: set[str]) -> list[str]:
        return [
            *(name for name in self.optional if name in long_text),
            *per_batch.intersection(self.doubtful),
        ]


@dataclass(frozen=True, kw_only=True)
class Staging:
    """Writes the rows of some segments as one Parquet part, which readers do not see until it is committed.

    Args:
        place, schema, long_text, has_key_column: The folder's.
        first: How many samples came before these.
        limit: Where the job ends, for data without a length.
        counted: For data whose keys are counts: the stamps of the finished rows from `first` on, or 0.
        verify: The job's.
        agree: The folder's `agree`, where other ranks may have settled `long_text` first.
    """

    place: Place | None
    schema: pa.Schema
    long_text: list[str] | None
    has_key_column: bool
    first: int
    limit: int | None
    counted: Stamps | None
    verify: bool
    agree: Callable[[str, Any], Any] | None = None

    def __call__(self, *values: Segment | bytes | pa.Table) -> StagedPart:
        """`values` are segments, pickled segments or blocks of them."""
        started = time.perf_counter()
        segments = [segment for value in values for segment in _segments_in(value)]
        part = self.begin_part(segments)
        if every := [segment.rows for segment in segments if segment.rows]:
            if part.long_text is None:
                part.long_text = self.agreed(long_text_in(every[0].table, every[0].optional))
            table = self._joined(every, part.long_text)
            entries = Entries.joined([rows.entries for rows in every])
            if self.place is None:
                part.staged = table
            else:
                noted = entries.without_keys() if self.has_key_column else entries
                part.staged = self.place.stage(table, noted.as_notes())
            part.entries = entries
            part.schema = table.schema
        part.seconds = time.perf_counter() - started
        return part

    def agreed(self, long_text: list[str]) -> list[str]:
        """The fields that are left out, for a folder whose first rows have these long ones."""
        return long_text if self.agree is None else self.agree("long_text", long_text)

    def begin_part(self, segments: list[Segment]) -> StagedPart:
        """A part that has no rows yet. It leaves in each segment only the rows that are to be stored."""
        first = self.first
        for segment in segments:
            self._place(segment, first)
            first += len(segment)
        return StagedPart([replace(segment, rows=None) for segment in segments], self.long_text)

    def _joined(self, every: list[Rows], long_text: list[str]) -> pa.Table:
        outlines = list(map(Outline.of, every))
        per_batch = self.per_batch_outputs(outlines)
        tables = []
        for rows, outline in zip(every, outlines, strict=True):
            table = rows.table.drop_columns(outline.left_out(long_text, per_batch))
            tables.append(table.add_column(0, KEY, rows.entries.keys) if self.has_key_column else table)
        return joined_tables(tables, [rows.entries.keys for rows in every], self.schema)

    def per_batch_outputs(self, every: list[Outline]) -> set[str]:
        """Of the outputs that batches of one row leave in doubt, those that the other rows do not have."""
        per_batch = set()
        for name in {name for rows in every for name in rows.doubtful} - set(self.schema.names):
            others = [rows for rows in every if name not in rows.doubtful]
            if any(name in rows.schema.names for rows in others):
                continue
            has_gaps = any(name in rows.with_gaps for rows in every)
            if self.schema.names or others or has_gaps or name == LOSS:
                per_batch.add(name)
        return per_batch

    def _place(self, segment: Segment, first: int) -> None:
        """Does what has to wait until it is known that `first` samples came before the segment."""
        if self.limit is not None and first + len(segment) > self.limit:
            _cut(segment, segment.span.start + self.limit - first)
        if self.counted is not None:
            _count(segment, first - segment.span.start)
            self._skip_finished(segment, self.counted)

    def _skip_finished(self, segment: Segment, stored: Stamps) -> None:
        if not segment.rows or not stored.any():
            return
        entries = segment.rows.entries
        verdicts = judge(stored[entries.indices - self.first], entries.stamps, entries.digests, verify=True)
        is_finished = (verdicts == Verdict.SAME) | ((verdicts == Verdict.CHANGED) & self.verify)
        skipped = [rows for rows in (segment.skipped, segment.rows.where(is_finished)) if rows]
        if skipped:
            positions = np.concatenate([rows.positions for rows in skipped])
            segment.skipped = Rows(Entries.joined([rows.entries for rows in skipped]), positions)
            segment.rows = segment.rows.where(~is_finished)


def _cut(segment: Segment, end: int) -> None:
    """Leaves only the samples before this position."""
    segment.failed = [failure for failure in segment.failed if failure.position < end]
    segment.rows = segment.rows and segment.rows.where(segment.rows.positions < end)
    segment.skipped = segment.skipped and segment.skipped.where(segment.skipped.positions < end)


def _count(segment: Segment, offset: int) -> None:
    """Gives each sample its position in the whole dataset, as its index and its key."""
    segment.failed = [f._replace(key=f.position + offset, sample=f.position + offset) for f in segment.failed]
    for rows in filter(None, [segment.rows, segment.skipped]):
        indices = rows.entries.indices + offset
        rows.entries = replace(rows.entries, keys=pa.array(indices), indices=indices)


def _segments_in(value: Segment | bytes | pa.Table) -> Iterable[Segment]:
    if isinstance(value, pa.Table):
        return segments_in(value)
    return [pickle.loads(value) if isinstance(value, bytes) else value]


def long_text_in(table: pa.Table, optional: Sequence[str]) -> list[str]:
    """Those of the `optional` columns that the default `keep` leaves out."""
    texts = [name for name in optional if table[name].type == pa.string()]
    return [name for name in texts if (pc.max(pc.utf8_length(table[name])).as_py() or 0) > SHORT_TEXT]
