import io
import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest
from ray.data.block import BlockAccessor

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._columns.dense import Recycler
from ray_torchsource._ray.blocks.digests import digest
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.importing import from_batch
from ray_torchsource._ray.blocks.joining import concat
from ray_torchsource._ray.blocks.ray_types import to_block
from tests._columns.cases import CASES, assert_same

ROWS = 12
each_case = pytest.mark.parametrize("case", CASES)


def block_of(values, run=5):
    builder = BlockBuilder()
    for start in range(0, len(values), run):
        samples = [{"x": value} for value in values[start : start + run]]
        builder.add(samples, range(start, start + len(samples)))
    block = to_block(builder.finish())
    block.validate(full=True)
    return block


def given_and_expected(case):
    return ([make(i) for i in range(ROWS)] for make in CASES[case])


def rows_of(block, batch_format="torch"):
    return list(to_batch(block, batch_format)["x"])


@each_case
def test_values_are_exact_in_every_format_and_come_back_from_it(case):
    given, expected = given_and_expected(case)
    block = block_of(given)
    for batch_format in ("numpy", "torch", "pandas"):
        assert_same(rows_of(block, batch_format), expected, batch_format)
        assert_same(rows_of(block.slice(3, 7), batch_format), expected[3:10], batch_format)
        back = from_batch(to_batch(block, batch_format), like=block)
        assert_same(rows_of(back), expected, batch_format)
        if (case, batch_format) != ("token_ids", "torch"):
            assert back.schema == block.schema, batch_format
        assert from_batch(to_batch(block.slice(0, 0), batch_format), like=block).num_rows == 0


@each_case
def test_rays_own_rows_and_data_frames_hold_the_values(case):
    given, expected = given_and_expected(case)
    block = BlockAccessor.for_block(pickle.loads(pickle.dumps(block_of(given).slice(1))))
    assert_same([row["x"] for row in block.iter_rows(public_row_format=True)], expected[1:])
    if case in ("empty", "target", "pair", "crops", "complex", "audio"):
        assert_same(list(block.to_pandas()["x"]), expected[1:])
        assert_same(list(block.to_numpy()["x"]), expected[1:])


@each_case
def test_values_survive_parquet(case):
    given, expected = given_and_expected(case)
    file = io.BytesIO()
    pq.write_table(block_of(given), file)
    stored = pq.read_table(file)
    assert_same(rows_of(stored), expected)
    assert_same(rows_of(concat([stored, block_of(given)])), expected * 2)


@each_case
def test_blocks_of_one_row_join_to_the_same_rows_and_digest(case):
    given, expected = given_and_expected(case)
    joined = concat(block_of([value]) for value in given)
    assert_same(rows_of(joined), expected)
    assert digest(joined) == digest(block_of(given)) == digest(block_of(given[:1] + given).slice(1))
    if case != "empty":
        assert digest(block_of(given[1:] + given[:1])) != digest(joined)


@each_case
def test_writing_to_a_batch_leaves_the_block_alone(case):
    def spoil(value):
        if isinstance(value, np.ndarray) and value.dtype != object:
            value[...] = 1
        elif isinstance(value, dict | list | tuple | np.ndarray):
            for item in value.values() if isinstance(value, dict) else value:
                spoil(item)

    given, expected = given_and_expected(case)
    block = block_of(given)
    spoil(to_batch(block, "numpy"))
    assert_same(rows_of(block), expected)


def test_memory_is_reused_only_once_nothing_refers_to_its_block(monkeypatch):
    monkeypatch.setattr("ray_torchsource._columns.dense._RECYCLED_BYTES", range(2**20))
    monkeypatch.setattr("ray_torchsource._columns.column.MEMORY", Recycler())

    def build(number):
        builder.add([np.full(4, number)] * 8, range(8))
        return to_block(builder.finish())["item"].chunk(0).storage.values.slice(30)

    builder = BlockBuilder()
    kept = [build(number) for number in range(6)]
    assert [values.to_pylist() for values in kept] == [[number] * 2 for number in range(6)]
    address = kept.pop().buffers()[1].address
    decoy = np.empty(8 * 4, np.int64)  # It would get the address, had the builder let go of the memory.
    assert build(6).buffers()[1].address == address != decoy.ctypes.data
