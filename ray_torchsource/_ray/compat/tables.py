"""Mends how Ray rebuilds an Arrow table that another process has sent.

A worker that has not imported this package reads our nested type from Parquet as its storage. The table's
schema still names the type, so here Ray casts the column to it. PyArrow 25 spoils such a cast if the
storage holds extension types itself. Wrapping the storage gives the same column on every PyArrow.
"""

from functools import wraps
from typing import Any

import pyarrow as pa
from ray._private import arrow_serialization

_rays_reconstruct_table = arrow_serialization._reconstruct_table


# Under Ray's name, so that a process which gets a table from this one need not import this package.
@wraps(_rays_reconstruct_table)
def _reconstruct_table(columns: list[tuple[list[Any], pa.DataType]], schema: pa.Schema) -> pa.Table:
    typed = [_as_type(wanted, *column) for wanted, column in zip(schema.types, columns, strict=True)]
    return _rays_reconstruct_table(typed, schema)


def _as_type(wanted: pa.DataType, chunks: list[Any], sent: pa.DataType) -> tuple[list[Any], pa.DataType]:
    if not isinstance(wanted, pa.BaseExtensionType) or sent != wanted.storage_type:
        return chunks, sent
    payload = arrow_serialization.PicklableArrayPayload
    return [payload(wanted, chunk.length, [], chunk.null_count, 0, [chunk]) for chunk in chunks], wanted


arrow_serialization._reconstruct_table = _reconstruct_table
