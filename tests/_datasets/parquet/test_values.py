import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from ray_torchsource import ParquetDataset
from ray_torchsource._columns.decode import decode

WHEN = pd.Timestamp("2024-02-29 12:00:00.123456789", tz="Asia/Tokyo")
NUMBERS = [
    (pa.bool_(), True),
    (pa.int8(), np.int8(-128)),
    (pa.uint16(), np.uint16(65535)),
    (pa.int32(), np.int32(-5)),
    (pa.int64(), 2**63 - 1),
    (pa.uint64(), np.uint64(2**64 - 1)),
    (pa.float16(), np.float16(0.1)),
    (pa.float32(), np.float32(0.1)),
    (pa.float64(), 0.1),
]
OTHERS = [
    (pa.string(), "ü\0"),
    (pa.string_view(), "view"),
    (pa.dictionary(pa.int8(), pa.string()), "word"),
    (pa.binary(), b"\0\xff\0"),
    (pa.binary(2), b"a\0"),
    (pa.decimal128(38, 10), Decimal("1234567890123456789012345678.0123456789")),
    (pa.decimal256(50, 1), Decimal("9" * 49 + ".5")),
    (pa.date32(), dt.date(1, 1, 1)),
    (pa.time64("us"), dt.time(1, 2, 3, 4)),
    (pa.timestamp("us"), dt.datetime(9999, 12, 31, 1, 2, 3, 4)),
    (pa.timestamp("ns", "Asia/Tokyo"), WHEN),
    (pa.duration("ns"), pd.Timedelta(1)),
    (pa.uuid(), uuid.UUID(int=5)),
    (pa.null(), None),
    (pa.list_(pa.string()), ["a", None]),
    (pa.list_(pa.int64()), [2**62 + 1, None]),
    (pa.list_(pa.float32()), np.array([0.1, 2], np.float32)),
    (pa.large_list(pa.uint8()), np.array([], np.uint8)),
    (pa.list_(pa.list_(pa.int16())), [np.array([1], np.int16), None]),
    (pa.map_(pa.string(), pa.int64()), [("a", 1), ("b", None)]),
    (
        pa.struct({"n": pa.int32(), "when": pa.timestamp("ns", "Asia/Tokyo")}),
        {"n": np.int32(1), "when": WHEN},
    ),
]


def written(tmp_path, **columns):
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    return tmp_path


@pytest.mark.parametrize(("kind", "value"), NUMBERS + OTHERS, ids=[str(kind) for kind, _ in NUMBERS + OTHERS])
def test_each_type_is_exact_beside_a_null(tmp_path, kind, value):
    folder = written(tmp_path, id=[0, 1, 2, 3], x=pa.array([None, value, None, value], kind))
    for filters in (None, [("id", "!=", 9)]):
        # repr() shows the type, the dtype and the zone too.
        assert repr([row["x"] for row in ParquetDataset(folder, filters=filters)]) == repr([None, value] * 2)


def test_a_time_keeps_its_nanoseconds(tmp_path):
    (row,) = ParquetDataset(written(tmp_path, x=pa.array([1_000_000_001], pa.time64("ns"))))
    assert row["x"] == pd.Timedelta(seconds=1, nanoseconds=1)


def test_tensors_keep_their_shape_and_are_safe_to_write_to(tmp_path):
    tensors = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    turned = tensors.transpose(0, 2, 1)
    make = pa.FixedShapeTensorArray.from_numpy_ndarray
    pairs = pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))
    rows = list(ParquetDataset(written(tmp_path, plain=make(tensors), turned=make(turned), pair=pairs)))
    for name, expected in {"plain": tensors, "turned": turned, "pair": np.int8([[1, 2], [3, 4]])}.items():
        np.testing.assert_array_equal(np.stack([row[name] for row in rows]), expected, strict=True)
        assert rows[0][name].flags.writeable


def as_python(value):
    if isinstance(value, dict):
        return {name: as_python(item) for name, item in value.items()}
    return [as_python(item) for item in value] if isinstance(value, list | np.ndarray) else value


NUMBER_LISTS = st.none() | st.lists(st.none() | st.integers(-(2**63), 2**63 - 1), max_size=3)
RECORDS = st.none() | st.fixed_dictionaries({"a": st.none() | st.lists(NUMBER_LISTS, max_size=3)})


@given(records=st.lists(RECORDS, max_size=6), start=st.integers(0, 3))
def test_any_slice_of_nested_data_keeps_its_values(records, start):
    array = pa.array(records, pa.struct({"a": pa.list_(pa.list_(pa.int64()))}))
    assert as_python(decode(array[start:], typed=True)) == records[start:]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_collate_makes_tensors_where_it_can_and_lists_elsewhere(tmp_path, workers):
    lists = {
        "text": ["a", "b"],
        "price": [Decimal("0.10"), Decimal("2.25")],
        "when": [WHEN.floor("us")] * 2,
        "gap": [2**62 + 1, None],
        "words": [["a"], ["b", "c"]],
    }
    folder = written(
        tmp_path,
        id=[1, 2],
        ratio=pa.array([0.5, 1.5], pa.float32()),
        pair=pa.array([[1, 2], [3, 4]], pa.list_(pa.uint8())),
        ragged=[[1], [2, 3]],
        record=[{"n": 1, "note": None}, {"n": 2, "note": "x"}],
        **lists,
    )
    context = "fork" if workers else None
    (batch,) = DataLoader(ParquetDataset(folder), 2, num_workers=workers, multiprocessing_context=context)
    assert {name: batch[name] for name in lists} == lists
    torch.testing.assert_close(batch["id"], torch.tensor([1, 2]))
    torch.testing.assert_close(batch["ratio"], torch.tensor([0.5, 1.5]))
    torch.testing.assert_close(batch["pair"], torch.tensor([[1, 2], [3, 4]], dtype=torch.uint8))
    assert as_python(batch["ragged"]) == [[1], [2, 3]]
    assert (batch["record"]["n"].tolist(), batch["record"]["note"]) == ([1, 2], [None, "x"])
