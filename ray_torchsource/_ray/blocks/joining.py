"""Joining blocks, and cutting them into batches. Neither copies a tensor."""

from collections.abc import Iterable, Iterator
from functools import reduce

import pyarrow as pa

from ray_torchsource._columns.unify import Mismatch, conform, unify
from ray_torchsource._ray.blocks.categories import can_be_categories, is_categorical, join_categoricals
from ray_torchsource._ray.blocks.packing import packed, unpacked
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
    filled = [unpacked(table) for table in filled]
    columns = {name: _join(name, [c for t in filled for c in t[name].chunks]) for name in names}
    return packed(pa.table(columns))


def _join(name: str, chunks: list[pa.Array]) -> pa.ChunkedArray:
    if any(is_categorical(chunk) for chunk in chunks):
        return _join_with_categories(name, chunks)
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


def _join_with_categories(name: str, chunks: list[pa.Array]) -> pa.ChunkedArray:
    """One categorical chunk where every value has a category, and else an ordinary column."""
    # A chunk of nothing but nulls may have any type, so it has no say in the column's.
    typed = [chunk for chunk in chunks if not _is_blank(chunk)] or list(filter(is_categorical, chunks))
    type_ = typed[0].type
    if not all(is_categorical(chunk) and chunk.type.value_type == type_.value_type for chunk in typed):
        return _join(name, [_decoded(chunk) for chunk in chunks])
    chunks = [pa.nulls(len(chunk), type_) if _is_blank(chunk) else chunk for chunk in chunks]
    if not can_be_categories(type_.value_type):
        return pa.chunked_array([chunk.cast(type_) for chunk in chunks])
    # Ray stores the dictionary again with each chunk, so many chunks would multiply a large one.
    return pa.chunked_array([join_categoricals(chunks)])


def _is_blank(chunk: pa.Array) -> bool:
    """Whether it has neither values nor categories."""
    return len(chunk.dictionary) == 0 if is_categorical(chunk) else chunk.null_count == len(chunk)


def _decoded(chunk: pa.Array) -> pa.Array:
    if _is_blank(chunk):
        return pa.nulls(len(chunk))
    return chunk.dictionary_decode() if is_categorical(chunk) else chunk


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
