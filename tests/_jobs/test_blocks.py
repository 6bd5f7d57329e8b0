"""Segments as Arrow blocks."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._jobs.blocks import segments_in, to_blocks
from ray_torchsource._jobs.ray_steps import Collate
from ray_torchsource._jobs.segments import Failed, Rows, Segment
from ray_torchsource._jobs.settings import Batching
from ray_torchsource._jobs.work import Purpose
from ray_torchsource._scoring.collating import Collated
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._store.entries import Entries

FATES = st.sampled_from(["row", "two rows", "no row", "skipped", "failed"])


def rows_at(positions):
    positions = np.array(positions, np.int64)
    keys = pa.array([f"k{n}" for n in positions], pa.string())
    return Rows(Entries(keys, positions.astype(np.uint64) + 2**63, positions * 10, positions // 2), positions)


def segment_of(start, fates):
    def having(*wanted):
        return [position for position, fate in enumerate(fates, start) if fate in wanted]

    rows = rows_at(sorted(having("row", "two rows") + having("two rows")))
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(rows.positions.repeat(2), pa.float32()), 2)
    rows = replace(rows, table=pa.table({"row.key": rows.positions, "y": vectors}), optional=["y"])
    return Segment(
        shard=3,
        span=range(start, start + len(fates)),
        rows=rows or None,
        skipped=rows_at(having("skipped")) or None,
        failed=[Failed(None, n, 10 * n, "read", "OSError: gone") for n in having("failed")],
        timings={"reader": {"getitem": 0.5}},
    )


def in_plain(segment):
    def listed(rows):
        if rows is None:
            return None
        entries = rows.entries
        numbers = [rows.positions, entries.stamps, entries.indices, entries.batches]
        return entries.keys, [array.tolist() for array in numbers], rows.table, list(rows.optional)

    rows = listed(segment.rows), listed(segment.skipped)
    return segment.shard, segment.span, rows, segment.failed, segment.timings


@given(st.lists(st.lists(FATES, min_size=1, max_size=5), max_size=5), st.sampled_from([0, 0.5, 1]))
def test_segments_come_back_as_they_were_from_a_row_for_each_sample(fates, share):
    starts = np.cumsum([0, *map(len, fates)]).tolist()
    segments = list(map(segment_of, starts, fates))
    blocks = list(to_blocks(segments, lambda _: share))
    assert [n for block in blocks for n in block["position"].to_pylist()] == list(range(starts[-1]))
    found = [segment for block in blocks for segment in segments_in(block.combine_chunks())]
    assert list(map(in_plain, found)) == list(map(in_plain, segments))


def test_keys_values_and_failures_are_columns_and_only_batches_are_pickled():
    segment = segment_of(4, ["row", "failed", "row"])
    segment.failed[0] = segment.failed[0]._replace(reason="no file \udcff")
    segment.rows.batches = [Collated([0, 1], Batch(torch.tensor([4, 6]), 2))]
    (block,) = to_blocks([segment], lambda _: 1)
    assert block["row.key"].to_pylist() == [["k4"], [], ["k6"]]
    assert block["value.y"].to_pylist() == [[[4, 4]], [], [[6, 6]]]
    assert block["failure.reason"].to_pylist() == [[], ["no file \\udcff"], []]
    (found,) = segments_in(block)
    assert found.rows.batches[0].batch.value.tolist() == [4, 6]
    with pytest.raises(RuntimeError, match="cut a job's block"):
        list(segments_in(block[:2]))


@given(
    length=st.integers(1, 3000),
    start=st.integers(0, 600),
    block_rows=st.integers(20, 1500),
    row_bytes=st.sampled_from([8, 2**18, 2**20, 2**26]),
    gpus=st.integers(1, 8),
)
def test_a_gpus_calls_are_whole_batches_within_64_mib(length, start, block_rows, row_bytes, gpus):
    stop = start + length
    preparer = SimpleNamespace(
        batching=Batching(on_gpu=True),
        work=SimpleNamespace(purpose=Purpose.STORE, total=stop, source=SimpleNamespace(length=stop)),
        expands=False,
        rows_together=1,
        from_samples=lambda shard, first, samples, *_: (first, samples),
    )
    read = [range(at, min(at + block_rows, stop)) for at in range(start, stop, block_rows)]
    sample = np.broadcast_to(np.uint8(0), row_bytes)
    blocks = [
        SimpleNamespace(
            start=rows.start,
            num_rows=len(rows),
            values=[sample] * len(rows),
            nbytes=row_bytes * len(rows),
            stacked=[],
        )
        for rows in read
    ]
    calls = list(Collate(preparer, gpus)._segments(0, ((block, {}) for block in blocks), Stopwatch()))
    ends = [first + len(samples) for first, samples in calls]
    assert [first for first, _ in calls] == [start, *ends[:-1]]
    assert ends[-1] == stop
    assert all(len(samples) * row_bytes <= 2**26 for _, samples in calls)
    assert not any(end % min(256, 2**26 // row_bytes) for end in ends[:-1])
