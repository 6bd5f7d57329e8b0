"""In a worker: pieces become one staged part, and a receipt for the driver. It imports no torch."""

import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_torchsource._columns.types import LOSS
from ray_torchsource._jobs.pieces import PIECE, Piece, Rows, joined_tables, pieces_in
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.keys import KEY
from ray_torchsource._store.place import Place
from ray_torchsource._store.stamps import Stamps, Verdict, judge, no_stamps

SHORT_TEXT = 256


@dataclass
class Receipt:
    """What the driver needs to check a staged part, and to commit it.

    Args:
        pieces: Without their rows.
        long_text: The fields that the default `keep` leaves out. None until there are rows.
        staged: The file's name, or without a folder the rows themselves. None if there are no rows.
        entries, schema: The part's.
        seconds: How long writing it took.
    """

    pieces: list[Piece]
    long_text: list[str] | None
    staged: Any = None
    entries: Entries | None = None
    schema: pa.Schema | None = None
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Staging:
    """Writes the rows of some pieces as one Parquet part, which readers do not see until the job commits it.

    Args:
        place, schema, long_text, has_key_column: The folder's.
        first: How many samples came before these.
        limit: Where the job ends, for data without a length.
        counted: For data whose keys are counts: the stamps of the finished rows from `first` on, or 0.
        verify: The job's.
    """

    place: Place | None
    schema: pa.Schema
    long_text: list[str] | None
    has_key_column: bool
    first: int
    limit: int | None
    counted: Stamps | None
    verify: bool

    def __call__(self, *payloads: Piece | bytes | pa.Table) -> Receipt:
        started = time.perf_counter()
        pieces = [self._placed(first, piece) for first, piece in _numbered(payloads, self.first)]
        receipt = Receipt([replace(piece, rows=None) for piece in pieces], self.long_text)
        if every := [piece.rows for piece in pieces if piece.rows]:
            if receipt.long_text is None:
                receipt.long_text = _long_text(every[0])
            table = self._joined(every, receipt.long_text)
            entries = Entries.joined([rows.entries for rows in every])
            if self.place is None:
                receipt.staged = table
            else:
                noted = entries.without_keys() if self.has_key_column else entries
                receipt.staged = self.place.stage(table, noted.as_notes())
            receipt.entries = entries
            receipt.schema = table.schema
        receipt.seconds = time.perf_counter() - started
        return receipt

    def _joined(self, every: list[Rows], long_text: list[str]) -> pa.Table:
        per_batch = self._per_batch_outputs(every)
        tables = []
        for rows in every:
            left_out = [name for name in rows.optional if name in long_text]
            table = rows.table.drop_columns([*left_out, *per_batch.intersection(rows.doubtful)])
            tables.append(table.add_column(0, KEY, rows.entries.keys) if self.has_key_column else table)
        return joined_tables(tables, [rows.entries.keys for rows in every], self.schema)

    def _per_batch_outputs(self, every: list[Rows]) -> set[str]:
        """Of the outputs that batches of one row leave in doubt, those that the other rows do not have."""
        per_batch = set()
        for name in {name for rows in every for name in rows.doubtful} - set(self.schema.names):
            others = [rows for rows in every if name not in rows.doubtful]
            if any(name in rows.table.column_names for rows in others):
                continue
            has_gaps = any(rows.table[name].null_count for rows in every if name in rows.doubtful)
            if self.schema.names or others or has_gaps or name == LOSS:
                per_batch.add(name)
        return per_batch

    def _placed(self, first: int, piece: Piece) -> Piece:
        """The piece, now that it is known how many samples came before it."""
        if self.limit is not None and first + len(piece) > self.limit:
            _cut(piece, piece.span.start + self.limit - first)
        if self.counted is not None:
            _count(piece, first - piece.span.start)
            self._skip_finished(piece, self.counted)
        return piece

    def _skip_finished(self, piece: Piece, stored: Stamps) -> None:
        if not piece.rows or not stored.any():
            return
        entries = piece.rows.entries
        # Where Ray has cut a piece from its cells, it reaches past `stored`. Those rows replace their own.
        at = np.minimum(entries.indices - self.first, len(stored))
        verdicts = judge(np.append(stored, no_stamps(1))[at], entries.stamps, entries.digests, verify=True)
        is_finished = (verdicts == Verdict.SAME) | ((verdicts == Verdict.CHANGED) & self.verify)
        if is_finished.any():
            finished = entries.take(np.flatnonzero(is_finished))
            piece.skipped = finished if piece.skipped is None else Entries.joined([piece.skipped, finished])
            piece.rows = piece.rows.take(np.flatnonzero(~is_finished))


def _cut(piece: Piece, end: int) -> None:
    """Leaves only the samples before this position."""
    piece.failed = [failure for failure in piece.failed if failure.position < end]
    if piece.rows:
        piece.rows = piece.rows.take(np.flatnonzero(piece.rows.positions < end))
    if piece.skipped is not None:
        piece.skipped = piece.skipped.take(np.flatnonzero(piece.skipped.indices < end))


def _count(piece: Piece, offset: int) -> None:
    """Gives each sample its position in the whole dataset, as its index and its key."""

    def counted(entries: Entries) -> Entries:
        return replace(entries, keys=pa.array(entries.indices + offset), indices=entries.indices + offset)

    piece.failed = [f._replace(key=f.position + offset, sample=f.position + offset) for f in piece.failed]
    if piece.rows:
        piece.rows.entries = counted(piece.rows.entries)
    if piece.skipped is not None:
        piece.skipped = counted(piece.skipped)


def _numbered(payloads: Iterable[Piece | bytes | pa.Table], first: int) -> Iterator[tuple[int, Piece]]:
    """Each piece, with how many samples came before it."""
    for payload in payloads:
        if isinstance(payload, pa.Table):
            if payload.num_rows:
                yield from ((first + row, piece) for row, piece in pieces_in(payload[PIECE]))
            first += payload.num_rows
        else:
            piece = pickle.loads(payload) if isinstance(payload, bytes) else payload
            yield first, piece
            first += len(piece)


def _long_text(rows: Rows) -> list[str]:
    texts: Sequence[str] = [name for name in rows.optional if rows.table[name].type == pa.string()]
    return [name for name in texts if (pc.max(pc.utf8_length(rows.table[name])).as_py() or 0) > SHORT_TEXT]
