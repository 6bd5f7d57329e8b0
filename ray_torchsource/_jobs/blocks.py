"""Segments as Arrow blocks, which is how they go from one of Ray's operators to the next.

A block has a row for each sample, or for each chunk where samples are expanded. Each other column is a
list, since a sample may give any number of rows:

    row.position, row.key, row.stamp, ...   for each row that is to be stored
    value.<name>                            its outputs and kept fields, in their own types
    skipped.position, skipped.key, ...      if the sample is finished already
    failure.step, failure.reason, ...       if it is bad
    segment.report, segment.objects         on a segment's first sample: its times, and a pickle of what has
                                            no Arrow form, which is the collated batches and their samples
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_torchsource._jobs.segments import Failed, Rows, Segment
from ray_torchsource._store.entries import Entries

_TEXTS = pa.list_(pa.string())
_GAP = pa.struct(
    {"column": pa.string(), "is_equal": pa.bool_(), "difference": pa.float64(), "cosine": pa.float64()}
)
# The attributes of `Segment` that go into the report, and those of its `Rows`.
_OF_THE_SEGMENT = {
    "shard": pa.int64(),
    "has_changes": pa.bool_(),
    "notices": _TEXTS,
    "timings": pa.map_(pa.string(), pa.map_(pa.string(), pa.float64())),
    "weights": pa.string(),
    "tolerance": pa.float64(),
    "gaps": pa.list_(_GAP),
    "backends": pa.map_(pa.string(), pa.string()),
}
_OF_THE_ROWS = {"batch_size": pa.int64(), "optional": _TEXTS, "doubtful": _TEXTS}
_REPORT = pa.struct({"samples": pa.int64()} | _OF_THE_SEGMENT | _OF_THE_ROWS)


def to_blocks(segments: Iterable[Segment], share: Callable[[Segment], float]) -> Iterator[pa.Table]:
    """Joins consecutive segments of one schema. `share` says how much of a block a segment fills.

    Ray replays a failed task and expects the same blocks, so a share must never depend on the time.
    """
    tables: list[pa.Table] = []
    filled = 0.0
    for segment in segments:
        table = _to_table(segment)
        if tables and table.schema != tables[0].schema:
            yield pa.concat_tables(tables)
            tables = []
        tables.append(table)
        filled += share(segment)
        if filled >= 1:
            yield pa.concat_tables(tables)
            tables = []
            filled = 0.0
    if tables:
        yield pa.concat_tables(tables)


def segments_in(block: pa.Table) -> Iterator[Segment]:
    if block.num_rows:
        starts = np.flatnonzero(pc.list_value_length(block["segment.report"])).tolist()
        for start, stop in pairwise([*starts, block.num_rows]):
            yield _from_table(block[start:stop])


def _to_table(segment: Segment) -> pa.Table:
    samples = np.arange(segment.span.start, segment.span.stop)
    columns = {"position": pa.array(samples)}

    def add(group: str, values: dict[str, Any], positions: Any) -> None:
        """Puts each value on the sample at its position."""
        offsets = pa.array(np.r_[0, np.searchsorted(positions, samples[1:]), len(positions)], pa.int32())
        for name, array in values.items():
            columns[f"{group}.{name}"] = pa.ListArray.from_arrays(offsets, array)

    if rows := segment.rows:
        add("row", _entry_columns(rows), rows.positions)
        values = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in rows.table.columns]
        add("value", dict(zip(rows.table.column_names, values, strict=True)), rows.positions)
    if segment.skipped:
        add("skipped", _entry_columns(segment.skipped), segment.skipped.positions)
    if failed := sorted(segment.failed, key=lambda failure: failure.position):
        fields = {name: pa.array([_encodable(getattr(f, name)) for f in failed]) for name in Failed._fields}
        add("failure", fields, [failure.position for failure in failed])
    report = {"samples": len(segment)} | {name: getattr(segment, name) for name in _OF_THE_SEGMENT}
    report |= {name: getattr(rows, name, None) for name in _OF_THE_ROWS}
    add("segment", {"report": pa.array([report], _REPORT), "objects": _pickled(segment)}, samples[:1])
    return pa.table(columns)


def _from_table(table: pa.Table) -> Segment:
    def group(name: str) -> pa.Table:
        columns = [column for column in table.column_names if column.startswith(f"{name}.")]
        return pa.table({column.partition(".")[2]: pc.list_flatten(table[column]) for column in columns})

    own = group("segment")
    report = own["report"][0].as_py()
    report["timings"] = {worker: dict(seconds) for worker, seconds in report["timings"]}
    if report["samples"] != table.num_rows:
        raise RuntimeError("Ray has cut a job's block in two, so this version of Ray cannot run a job.")
    start = table["position"][0].as_py()
    segment = Segment(span=range(start, start + table.num_rows), **{n: report[n] for n in _OF_THE_SEGMENT})
    segment.failed = [Failed(**failure) for failure in group("failure").to_pylist()]
    segment.skipped = _rows(group("skipped"))
    segment.recheck, segment.expansion, collated = _unpickled(own["objects"].chunk(0))
    segment.rows = _rows(
        group("row"), table=group("value"), **{name: report[name] for name in _OF_THE_ROWS}, **collated
    )
    return segment


def _entry_columns(rows: Rows) -> dict[str, pa.Array]:
    entries = rows.entries
    numbers = {"position": rows.positions, "stamp": entries.stamps}
    numbers |= {"index": entries.indices, "batch": entries.batches}
    if entries.digests is not None:
        numbers["digest"] = entries.digests
    return {"key": entries.keys} | {name: pa.array(column) for name, column in numbers.items()}


def _rows(columns: pa.Table, **attributes: Any) -> Rows | None:
    if not columns.num_rows:
        return None
    numbers = {name: columns[name].to_numpy().copy() for name in columns.column_names if name != "key"}
    keys = columns["key"].combine_chunks()
    entries = Entries(keys, numbers["stamp"], numbers["index"], numbers["batch"], numbers.get("digest"))
    return Rows(entries, numbers["position"], **attributes)


def _encodable(value: Any) -> Any:
    """An error's text may name a file in no known encoding."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _pickled(segment: Segment) -> pa.Array:
    """One binary value. `pa.array` would copy it."""
    from ray_torchsource._columns.pickling import dumps  # It imports torch, which a writer does without.

    collated = {}
    if (rows := segment.rows) and rows.batches:
        collated = {"batches": rows.batches, "samples": rows.samples, "alone": rows.alone}
    content = dumps((segment.recheck, segment.expansion, collated))
    offsets = np.array([0, len(content)], np.int64)
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(offsets), pa.py_buffer(content)])


def _unpickled(array: pa.Array) -> Any:
    """Its first value. Taking that as a scalar would copy it."""
    _, offsets, content = array.buffers()
    start, stop = np.frombuffer(offsets, np.int64, 2, 8 * array.offset).tolist()
    return pickle.loads(content[start:stop])
