"""Joining blocks, and cutting them into batches. Neither copies a tensor."""

from collections.abc import Iterable, Iterator
from functools import reduce

import pyarrow as pa

from ray_torchsource._columns.unify import Mismatch, conform, unify
from ray_torchsource._ray.blocks.ray_types import FIXED_TYPES, has_extension, to_plain, to_ray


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


def align(tables: Iterable[pa.Table], size: int | None) -> Iterator[pa.Table]:
    """The same rows, in tables that each hold whole batches of `size`, but for a short last one.

    The batch that a table's tail leaves short is filled from the tables that follow.
    """
    tail: list[pa.Table] = []
    for table in tables:
        step = size or table.num_rows
        if tail and table.num_rows:
            missing = step - sum(piece.num_rows for piece in tail)
            tail.append(table.slice(0, missing))
            if table.num_rows < missing:
                continue
            yield concat(tail)
            tail, table = [], table.slice(missing)
        if whole := table.num_rows and table.num_rows - table.num_rows % step:
            yield table.slice(0, whole)
        if whole < table.num_rows:
            tail.append(table.slice(whole))
    if tail:
        yield concat(tail)


def rebatch(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Batches of `size` rows, of which only the last is short."""
    return (table.slice(at, size) for table in align(tables, size) for at in range(0, table.num_rows, size))
