import dataclasses
import datetime as dt
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray._private import arrow_serialization
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowTensorArray, TensorArray

from ray_torchsource._ray.blocks.digests import digest
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.importing import from_batch
from ray_torchsource._ray.blocks.joining import align, concat, rebatch
from ray_torchsource._ray.blocks.ray_types import NestedType
from tests import SAMPLES
from tests._columns.cases import assert_same, grid, target

SAMPLE = SAMPLES / "nested_v1.parquet"


@dataclasses.dataclass
class Tagged:
    tags: set
    tensor: torch.Tensor


def table(*values):
    return from_batch({"x": list(values)})


def test_the_stored_sample_of_the_nested_type_opens():
    rows = pq.read_table(SAMPLE)["item"].to_pylist()
    assert_same(rows, [(grid(i, 2) * 1j, target(i), {}) for i in range(3)])


def test_a_nested_column_arrives_whole_from_a_process_that_lacks_its_type():
    """As from a worker of `read_parquet`. Ray's own cast of such a column fails on PyArrow 25."""
    script = (
        "import pickle, sys, ray.data, pyarrow.parquet as pq\n"
        "from ray._private.arrow_serialization import _arrow_table_reduce\n"
        "_, (columns, schema) = _arrow_table_reduce(pq.read_table(sys.argv[1]).slice(1))\n"
        "assert 'ray_torchsource' not in sys.modules\n"
        "sys.stdout.buffer.write(pickle.dumps((columns, schema.serialize())))"
    )
    columns, schema = pickle.loads(subprocess.check_output([sys.executable, "-c", script, SAMPLE]))
    arrived = arrow_serialization._reconstruct_table(columns, pa.ipc.read_schema(schema))
    arrived.validate(full=True)
    assert_same(arrived["item"].to_pylist(), [(grid(i, 2) * 1j, target(i), {}) for i in (1, 2)])


def test_a_process_that_gets_a_table_from_this_one_need_not_import_this_package():
    rebuild, _ = arrow_serialization._arrow_table_reduce(table(1))
    assert b"ray_torchsource" not in pickle.dumps(rebuild)


def test_a_newer_nested_type_is_refused():
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        NestedType.__arrow_ext_deserialize__(pa.null(), b'{"version": 2}')


def test_a_nested_column_that_lost_its_type_still_converts():
    bare = pa.table({"x": table(target(1), target(2))["x"].chunk(0).storage})
    assert_same(to_batch(bare, "torch")["x"], [target(1), target(2)])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([grid(0, 2, 2)], [grid(0, 3, 2, 2)], "rank 2 in some rows and float32, rank 3"),
        ([grid(0, 1), grid(0, 2)], [grid(0, 1, 1), grid(0, 2, 1)], "rank 1 in some rows and float32, rank 2"),
        ([{"a": grid(0, 1)}], [{"a": grid(0, 1, 1)}], r"'x'\['a'\] has float32, rank 1"),
        ([grid(0, 2)], [grid(0, 2).double()], "float64"),
        ([2**53 + 1], [0.5], "9007199254740993"),
        ([1], ["a"], "string"),
    ],
)
def test_joining_refuses_another_dtype_or_rank(first, second, message):
    with pytest.raises(ValueError, match=message):
        concat([table(*first), table(*second)])


def test_joining_refuses_other_columns():
    with pytest.raises(ValueError, match=r"\['x'\] and others \['y'\]"):
        concat([table(1), pa.table({"y": [1]})])


@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 12))
def test_only_the_last_batch_is_short(lengths, size):
    numbers = iter(range(100))
    tables = [pa.table({"x": pa.array([next(numbers) for _ in range(n)], pa.int64())}) for n in lengths]
    everything = list(range(sum(lengths)))
    expected = [everything[start : start + size] for start in range(0, len(everything), size)]
    assert [batch["x"].to_pylist() for batch in rebatch(tables, size)] == expected
    assert [batch.num_rows for batch in align(tables, None)] == [n for n in lengths if n]


@pytest.mark.parametrize("batch_format", ["numpy", "torch", "pandas"])
def test_columns_of_other_sources_get_their_arrow_types_back(batch_format):
    source = pa.table(
        {
            "int8": pa.array([1, None], pa.int8()),
            "float32": pa.array([float("nan"), None], pa.float32()),
            "large": pa.array(["a", "b"], pa.large_string()),
            "category": pa.array(["a", "b"]).dictionary_encode(),
            "price": pa.array([Decimal("1.5"), None], pa.decimal128(5, 2)),
            "nanos": pa.array([1, None], pa.timestamp("ns", "Asia/Tokyo")),
            "seconds": pa.array([dt.datetime(2020, 1, 1), None], pa.timestamp("s")),
            "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
            "struct": pa.array(
                [{"a": 1, "b": None}, None], pa.struct([("a", pa.int16()), ("b", pa.string())])
            ),
            "nulls": pa.nulls(2, pa.int32()),
        }
    )
    back = from_batch(to_batch(source, batch_format), like=source)
    assert back.schema == source.schema
    assert repr(back.to_pylist()) == repr(source.to_pylist())


def test_changed_values_are_not_forced_into_the_old_type():
    like = pa.table(
        {"f": pa.array([1, None], pa.float32()), "i": pa.array([1, None], pa.int8()), "s": ["1", "2"]}
    )
    changed = {"f": [0.1, None], "i": [1000, None], "s": [1, 2]}
    assert from_batch(changed, like).to_pydict() == changed


def test_lists_of_equal_length_are_one_tensor_in_torch():
    source = pa.table({"ids": [[1, 2], [3, 4]], "grid": [[[1.0]], [[2.0]]], "ragged": [[1], [2, 3]]})
    batch = to_batch(source, "torch")
    assert torch.equal(batch["ids"], torch.tensor([[1, 2], [3, 4]]))
    assert batch["grid"].shape == (2, 1, 1)
    assert [row.tolist() for row in batch["ragged"]] == [[1], [2, 3]]


def test_tensor_columns_that_others_made_convert():
    rows = grid(0, 4, 2, 3).numpy()
    for block in (
        pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(rows)}),
        pa.table(
            {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(rows.swapaxes(1, 2).copy().swapaxes(1, 2))}
        ),
        pa.table({"x": ArrowTensorArray.from_numpy(rows)}),
        BlockAccessor.for_block(pd.DataFrame({"x": TensorArray(rows)})).to_arrow(),
        from_batch(pd.DataFrame({"x": TensorArray(rows)})),
    ):
        assert_same(to_batch(block.slice(1), "numpy")["x"], rows[1:])
        joined = concat([block.slice(3), table(grid(0, 1, 1))])
        assert_same(to_batch(joined, "torch")["x"], [rows[3], grid(0, 1, 1)])


def test_a_function_may_reuse_the_memory_of_its_output():
    reused = torch.zeros(2, 2)
    first = from_batch({"x": reused, "y": reused[0].numpy()})
    reused += 1
    assert not any(column.any() for column in to_batch(first, "numpy").values())


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([1, 2], "must be a dict of columns.*got list"),
        ({"a": [1], "b": [1, 2]}, "equally long.*'b': 2"),
        ({"a": "text"}, "'a' must have one value for each row"),
        ({"a": np.float32(1)}, "one value for each row"),
        ({"a": torch.tensor(1)}, "one value for each row"),
        ({"a": [grid(0, 1), grid(0, 1, 1)]}, "rank 2 in column 'a'"),
    ],
)
def test_a_malformed_batch_is_refused(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_batch(batch)


def test_the_digest_of_objects_follows_their_contents_not_their_pickles():
    # 0 and 8 collide in a small set, so these two iterate in different orders.
    first, second = Tagged({0, 8}, grid(0, 2)), Tagged({8, 0}, grid(0, 2))
    assert digest(table(first)) == digest(table(second))
    assert digest(table(first)) != digest(table(Tagged({0, 8}, grid(1, 2))))
    assert digest(table("ab", "c")) != digest(table("a", "bc"))
