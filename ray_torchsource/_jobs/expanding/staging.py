"""Writing whole samples as one part, a piece at a time, so that a part may be larger than memory."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.schema import common_schema, conformed
from ray_torchsource._jobs.expanding.gathering import Gathered
from ray_torchsource._jobs.expanding.pieces import Marks, Piece
from ray_torchsource._jobs.segments import Rows, naming_keys
from ray_torchsource._jobs.staging import StagedPart, Staging, long_text_in
from ray_torchsource._jobs.writing import in_a_thread
from ray_torchsource._store.entries import NO_BATCH, Entries
from ray_torchsource._store.keys import CHUNK, KEY, Indices

# The batches that a later run may score again are taken from a part's first rows, up to these limits.
_SEARCHED_ROWS = 8192
_SEARCHED_BYTES = 64 * 2**20


class _Placed(NamedTuple):
    """A piece, with the samples whose rows it may hold, and the number of the first of those in the part."""

    piece: Piece
    samples: Rows
    first: int

    def load(self) -> tuple[Indices, Marks, pa.Table]:
        """The rows that are to be stored: the number of each one's sample, their marks and their values."""
        marks, values = self.piece.load()
        is_stored = np.isin(marks.positions, self.samples.positions)
        if not is_stored.all():
            marks = Marks(*(column[is_stored] for column in marks))
            values = values.filter(is_stored)
        return self.first + np.searchsorted(self.samples.positions, marks.positions), marks, values


def stage_gathered(staging: Staging, values: list[Gathered], _nbytes: int) -> Future[StagedPart]:
    """As `Engine.stage`. It runs in this process on any engine, since the pieces are here."""
    return in_a_thread(partial(_staged, staging), [values])


def _staged(staging: Staging, values: list[Gathered]) -> StagedPart:
    started = time.perf_counter()
    part = staging.begin_part([value.samples for value in values])
    every: list[Entries] = []
    pieces: list[_Placed] = []
    first = 0
    for segment, own_pieces in values:
        if segment.rows:
            every.append(segment.rows.entries)
            pieces += [_Placed(piece, segment.rows, first) for piece in own_pieces]
            first += len(segment.rows)
    if every:
        part.entries = _with_batches(Entries.joined(every), pieces)
        _write(staging, part, part.entries, pieces)
    part.seconds = time.perf_counter() - started
    return part


def _write(staging: Staging, part: StagedPart, entries: Entries, pieces: list[_Placed]) -> None:
    keys = entries.keys
    assert keys is not None
    if part.long_text is None and pieces:
        part.long_text = staging.agreed(_long_text(pieces))
    long_text = part.long_text or []
    per_batch = staging.per_batch_outputs([placed.piece.outline for placed in pieces])
    schema = common_schema([pa.schema({KEY: keys.type, CHUNK: pa.int64()}), staging.schema])
    for piece, samples, _ in pieces:
        left_out = piece.outline.left_out(long_text, per_batch)
        own = pa.schema(column for column in piece.outline.schema if column.name not in left_out)
        with naming_keys(samples.entries.keys):
            schema = common_schema([schema, own])

    def tables() -> Iterator[pa.Table]:
        written = 0
        for placed in pieces:
            numbers, marks, values = placed.load()
            values = values.drop_columns(placed.piece.outline.left_out(long_text, per_batch))
            table = pa.table(
                [keys.take(numbers), marks.chunks, *values.columns], [KEY, CHUNK, *values.column_names]
            )
            written += table.num_rows
            with naming_keys(placed.samples.entries.keys):
                table = conformed(table, schema)
            yield table
        if written != entries.rows:
            raise RuntimeError(f"A part's samples have {entries.rows:,} chunks, but {written:,} rows came.")

    part.schema = schema
    if staging.place is None:
        part.staged = pa.concat_tables([schema.empty_table(), *tables()])
    else:
        part.staged = staging.place.stage_rows(schema, tables(), entries.as_notes())


def _first_pieces(pieces: list[_Placed]) -> Iterator[tuple[Piece, Indices, Marks, pa.Table]]:
    rows = 0
    nbytes = 0
    for placed in pieces:
        numbers, marks, values = placed.load()
        yield placed.piece, numbers, marks, values
        rows += len(numbers)
        nbytes += placed.piece.nbytes
        if rows >= _SEARCHED_ROWS or nbytes >= _SEARCHED_BYTES:
            return


def _long_text(pieces: list[_Placed]) -> list[str]:
    found = [long_text_in(values, piece.outline.optional) for piece, _, _, values in _first_pieces(pieces)]
    return sorted({name for names in found for name in names})


def _with_batches(entries: Entries, pieces: list[_Placed]) -> Entries:
    """The entries, with some batches that the part holds whole. No sample is in two of them."""
    members: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)  # By its number and its rows.
    for _, numbers, marks, _ in _first_pieces(pieces):
        columns = (column.tolist() for column in (marks.batches, marks.batch_rows, numbers, marks.chunks))
        for batch, rows, number, chunk in zip(*columns, strict=True):
            members[batch, rows].append((number, chunk))

    batches = np.full(len(entries), NO_BATCH)
    chunks: list[list[int]] = [[] for _ in range(len(entries))]
    for (batch, rows), found in members.items():
        if batch != NO_BATCH and len(found) == rows and not any(chunks[number] for number, _ in found):
            for number, chunk in found:
                batches[number] = batch
                chunks[number].append(chunk)
    return replace(entries, batches=batches, batched_chunks=pa.array(chunks, pa.list_(pa.int64())))
