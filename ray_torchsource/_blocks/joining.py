"""Joining blocks, and cutting them into batches. Neither copies a tensor."""

from collections.abc import Iterable, Iterator
from functools import reduce

import pyarrow as pa

from ray_torchsource._blocks.ray_types import FIXED_TYPES, has_extension, to_plain, to_ray
from ray_torchsource._columns import Mismatch, conform, unify


def concat(tables: Iterable[pa.Table]) -> pa.Table:
    """Joins tables whose columns may be null or ragged in some. Refuses another dtype or rank."""
    tables = list(tables)
    filled = [table for table in tables if table.num_rows] or tables[:1]
    if len(filled) < 2:
        return filled[0] if filled else pa.table({})
    names = filled[0].column_names
    for table in filled:
        if set(table.column_names) != set(names):
            raise ValueError(
                f"Some rows have the columns {names} and others {table.column_names}. "
                "Give every row the same columns."
            )
    return pa.table({name: _join(name, [c for t in filled for c in t[name].chunks]) for name in names})


def _join(name: str, chunks: list[pa.Array]) -> pa.ChunkedArray:
    first = chunks[0].type
    # Ray's ragged types compare equal whatever their ranks, so they always take the long way.
    comparable = isinstance(first, FIXED_TYPES) or not has_extension(first)
    if comparable and all(chunk.type == first for chunk in chunks):
        return pa.chunked_array(chunks)
    plain = [to_plain(chunk) for chunk in chunks]
    try:
        type_ = reduce(unify, [chunk.type for chunk in plain])
        return pa.chunked_array([to_ray(conform(chunk, type_)) for chunk in plain])
    except Mismatch as mismatch:
        raise ValueError(
            f"Column {name!r}{mismatch.path} has {mismatch.expected} in some rows and {mismatch.found} in "
            "others. A column has one dtype and one rank: give every row the same."
        ) from None


def rebatch(tables: Iterable[pa.Table], size: int | None) -> Iterator[pa.Table]:
    """Batches of `size` rows, of which only the last is short. None passes each table whole."""
    pending: list[pa.Table] = []
    rows = 0
    for table in tables:
        if size is None:
            if table.num_rows:
                yield table
            continue
        start = 0
        while start < table.num_rows:
            pending.append(table.slice(start, size - rows))
            start += pending[-1].num_rows
            rows += pending[-1].num_rows
            if rows == size:
                yield concat(pending)
                pending, rows = [], 0
    if pending:
        yield concat(pending)
