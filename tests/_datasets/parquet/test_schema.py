import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from ray_torchsource import ParquetDataset

NOON = pd.Timestamp("2024-01-01 12:00")
LATER = NOON + pd.Timedelta(1)


def parts(folder, *frames):
    for number, frame in enumerate(frames):
        path = folder / f"{number}.parquet"
        frame.to_parquet(path) if isinstance(frame, pd.DataFrame) else pq.write_table(pa.table(frame), path)
    return folder


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([1], [0.5], [1.0, 0.5]),
        (pa.array([2**24 + 1], pa.int32()), pa.array([0.5], pa.float32()), [2.0**24 + 1, 0.5]),
        (pa.array([-1], pa.int8()), pa.array([255], pa.uint8()), [np.int16(-1), np.int16(255)]),
        (pa.array([NOON], pa.timestamp("us")), pa.array([LATER], pa.timestamp("ns")), [NOON, LATER]),
        ([Decimal("10.5")], [Decimal("0.25")], [Decimal("10.50"), Decimal("0.25")]),
        (pa.array([None], pa.float64()), ["a"], [None, "a"]),
        ([[]], [["a"]], [[], ["a"]]),
        ([[1], None], [[0.5]], [np.array([1.0]), None, np.array([0.5])]),
        (pa.array([[1]], pa.list_(pa.int64(), 1)), [[2, 3]], [np.array([1]), np.array([2, 3])]),
        ([{"a": 1}, None], [{"b": "x", "a": 0.5}], [{"a": 1.0, "b": None}, None, {"a": 0.5, "b": "x"}]),
    ],
)
def test_parts_are_read_in_their_common_type(tmp_path, first, second, expected):
    rows = ParquetDataset(parts(tmp_path, {"x": first}, {"x": second}))
    assert repr([row["x"] for row in rows]) == repr(expected)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([[2**53 + 1]], [[0.5]]),
        (pa.array([2**63], pa.uint64()), [-1]),
        ([dt.datetime(9999, 1, 1)], pa.array([LATER], pa.timestamp("ns"))),
        ([NOON], [NOON.tz_localize("UTC")]),
        ([Decimal("0.1")], [0.5]),
        (["a"], [b"a"]),
        ([True], [2]),
    ],
)
def test_parts_are_refused_at_once_if_a_value_would_change(tmp_path, first, second):
    with pytest.raises(ValueError, match=r"\d\.parquet holds column 'x' as"):
        ParquetDataset(parts(tmp_path, {"x": first}, {"x": second}))


def test_an_added_column_is_null_before_and_row_labels_in_some_parts_are_no_column(tmp_path):
    frame = pd.DataFrame({"id": range(4)})
    folder = parts(tmp_path, frame[:1], frame.iloc[[3, 1, 2]].assign(note="new"))
    assert "__index_level_0__" in pq.read_schema(folder / "1.parquet").names
    assert list(ParquetDataset(folder)) == [{"id": 0, "note": None}] + [
        {"id": n, "note": "new"} for n in (3, 1, 2)
    ]
    assert len(ParquetDataset(folder, filters=pc.field("note").is_null())) == 1


def test_a_named_index_is_a_column_even_where_pandas_stored_only_its_range(tmp_path):
    for name, index in {"a": pd.RangeIndex(10, 16, 2), "b": pd.Index([1, 9, 2])}.items():
        pd.DataFrame({"x": 0}, index.rename("id")).to_parquet(tmp_path / name, row_group_size=2)
    assert [row["id"] for row in ParquetDataset(tmp_path)] == [10, 12, 14, 1, 9, 2]
    assert list(ParquetDataset(tmp_path / "a", filters=[("id", ">", 12)])) == [{"x": 0, "id": 14}]


def test_files_that_share_no_column_are_not_one_table(tmp_path):
    with pytest.raises(ValueError, match=r"share no column.*\['user'\].*\['order'\]"):
        ParquetDataset(parts(tmp_path, {"user": [1]}, {"order": [2]}))


def test_a_nan_that_pandas_wrote_is_a_nan_and_its_null_is_a_null(tmp_path):
    values = [0.5, np.nan]
    frame = pd.DataFrame({"a": values, "b": np.float32(values), "c": [np.array(values)] * 2})
    (batch,) = DataLoader(ParquetDataset(parts(tmp_path, frame.assign(d=pd.array(values, "Float64")))), 2)
    for name in "abc":
        torch.testing.assert_close(
            batch[name], torch.from_numpy(np.stack(frame[name].values)), equal_nan=True
        )
    assert batch["d"] == [0.5, None]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ([("month", "=", 9)], [0]),
        ([("month", "in", [9, 11])], [0, 2]),
        ([("month", "not in", [9])], [1, 2]),
        ([("month", "in", ["09"])], [0]),
        ([("month", ">", 9), ("code", "=", "007")], [2]),
        ([("year", "=", "2024"), ("day", "<", dt.date(2024, 10, 2))], [0, 1]),
        ([[("month", "=", 9)], [("id", "=", 1)]], [0, 1]),
    ],
)
def test_a_filter_takes_a_folders_name_in_the_type_that_it_compares(tmp_path, filters, expected):
    months = ["09", "10", "11"]
    frame = pd.DataFrame({"id": range(3), "year": 2024, "month": months, "code": ["007", "7", "007"]})
    frame["day"] = [f"2024-{month}-01" for month in months]
    frame.to_parquet(tmp_path, partition_cols=["year", "month", "code", "day"])
    rows = ParquetDataset(tmp_path, filters=filters)
    assert [(row["id"], row["month"]) for row in rows] == [(n, months[n]) for n in expected]


NUMBERS = st.lists(st.none() | st.integers(0, 3), min_size=1, max_size=5)
X = pc.field("x")


@settings(max_examples=40)
@given(
    first=NUMBERS,
    second=NUMBERS | st.lists(st.sampled_from([None, 1.0, 1.5, np.nan]), min_size=1, max_size=5),
    keep=st.sampled_from([X > 1, X != 1, ~(X <= 1), X.isin([1]), ~X.isin([1]), X.is_null() | (X == 2)]),
)
def test_statistics_never_change_what_a_filter_keeps(tmp_path_factory, first, second, keep):
    folder = tmp_path_factory.mktemp("parts")
    table = pa.table({"id": range(len(first + second)), "x": pa.array([*first, *second, 0])[:-1]})
    pq.write_table(table[: len(first)].cast(pa.schema({"id": "int64", "x": "int64"})), folder / "a", 2)
    pq.write_table(table[len(first) :], folder / "b", 2)
    assert [row["id"] for row in ParquetDataset(folder, filters=keep)] == table.filter(keep)["id"].to_pylist()
