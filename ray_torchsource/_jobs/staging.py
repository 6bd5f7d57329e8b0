"""In a worker: pieces become one staged part, and a receipt for the driver. It imports no torch."""

import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_torchsource._jobs.folder.place import Place
from ray_torchsource._jobs.pieces import PIECE, Piece, Rows, common_schema, conformed, pieces_in

SHORT_TEXT = 256


@dataclass
class Receipt:
    """`pieces` have lost their rows. `staged` is a file's name, or without a folder the rows themselves."""

    pieces: list[Piece]
    long_text: list[str] | None
    staged: Any = None
    keys: pa.Array = field(default_factory=lambda: pa.nulls(0))
    schema: pa.Schema | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Staging:
    """`first` counts the samples before these. With `replayed`, so many are done, and keys are counts."""

    place: Place | None
    schema: pa.Schema
    long_text: list[str] | None
    first: int
    limit: int | None = None
    replayed: int | None = None
    stores_keys: bool = True

    def __call__(self, *payloads: bytes | pa.Table) -> Receipt:
        started = time.perf_counter()
        pieces = [self._placed(first, piece) for first, piece in _numbered(payloads, self.first)]
        probes, every = (
            [probe for piece in pieces for probe in piece.probes],
            [p.rows for p in pieces if p.rows],
        )
        long_text = (
            self.long_text if self.long_text is not None or not (probes or every) else _long(probes or every)
        )
        for rows in *probes, *every:
            rows.table = rows.table.drop_columns(
                [name for name in rows.optional if name in (long_text or ())]
            )
        receipt = Receipt([replace(piece, rows=None) for piece in pieces], long_text)
        if every := [rows for rows in every if rows.table.num_rows]:
            keys = pa.chunked_array([chunk for rows in every for chunk in rows.table.column(0).chunks])
            tables = [rows.table if self.stores_keys else rows.table.remove_column(0) for rows in every]
            schema = common_schema([self.schema, *dict.fromkeys(table.schema for table in tables)])
            table = pa.concat_tables([conformed(table, schema) for table in tables])
            stamps = None if every[0].stamps is None else np.concatenate([rows.stamps for rows in every])
            receipt.staged = table if self.place is None else self.place.stage(table, stamps)
            receipt.keys, receipt.schema = keys.combine_chunks(), schema
        receipt.seconds = time.perf_counter() - started
        return receipt

    def _placed(self, first: int, piece: Piece) -> Piece:
        if piece.rows is None:
            return piece
        table = piece.rows.table
        if self.limit is not None:
            table = table.slice(0, max(0, self.limit - first - len(piece.skipped or ())))
        if self.replayed is not None:
            table = table.set_column(
                0, table.column_names[0], pa.array(np.arange(first, first + table.num_rows))
            )
            if done := min(max(0, self.replayed - first), table.num_rows):
                piece.probes = [replace(piece.rows, table=table.take([row])) for row in {0, done - 1}]
                piece.skipped, table = table.column(0)[:done].combine_chunks(), table.slice(done)
        piece.rows.table = table
        return piece


def _numbered(payloads: Iterable[bytes | pa.Table], first: int) -> Iterator[tuple[int, Piece]]:
    for payload in payloads:
        if isinstance(payload, bytes):
            count = len(piece := pickle.loads(payload))
            yield first, piece
        elif count := payload.num_rows:
            yield from ((first + row, piece) for row, piece in pieces_in(payload[PIECE]))
        first += count


def _long(some: Sequence[Rows]) -> list[str]:
    texts = ((name, rows.table[name]) for rows in some for name in rows.optional)
    return sorted(
        {
            name
            for name, column in texts
            if column.type == pa.string() and (pc.max(pc.utf8_length(column)).as_py() or 0) > SHORT_TEXT
        }
    )
