"""One schema that every reader takes, however late the types settle."""

import datetime

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils.data import TensorDataset

import ray_torchsource as rts
from ray_torchsource._columns.column import encode_column
from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.stored import from_stored, to_stored
from ray_torchsource._store.keys import KeySet, SeenKeys, digests_of, key_array
from tests._jobs.data import read_by_all

LATE = 600  # Past the first parts.
SETTLING = {
    "none_first": (None, "text"),
    "none_last": (np.ones(2), None),
    "none_then_tensor": (None, np.ones((2, 3))),
    "int_then_float": (1, 0.5),
    "longer": (np.ones(2, np.int32), np.ones(3, np.int32)),
    "wider": (np.ones((2, 2)), np.ones((2, 5))),
    "no_boxes": (np.ones((0, 4)), np.ones((2, 4))),
    "empty_list": ([], ["tag"]),
    "inner_none": ({"a": None, "t": np.ones(1)}, {"a": 1.5, "t": np.ones(2)}),
}


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def test_types_that_settle_late_give_one_schema_that_all_readers_take(tmp_path, small_parts):
    data = [{name: values[n >= LATE] for name, values in SETTLING.items()} for n in range(LATE + 300)]
    data[-1]["late_key"] = "here"
    rts.export(data, out := tmp_path / "out", engine="local")
    assert (
        len(files := list(out.glob("*.parquet"))) > 3
        and len({pq.read_schema(f).remove_metadata() for f in files}) == 1
    )
    expected = [{"key": n, "late_key": None, **plain(sample)} for n, sample in enumerate(data)]
    for reader, rows in read_by_all(out).items():
        rows = [{name: None if value != value else value for name, value in row.items()} for row in rows]
        assert rows == expected, reader
    first, *_, last = rts.ParquetDataset(out)
    assert (first["no_boxes"].shape, last["wider"].shape, last["longer"].dtype) == ((0, 4), (2, 5), np.int32)


def test_types_with_no_common_one_are_refused_and_the_rows_before_stay(tmp_path, small_parts):
    with pytest.raises(ValueError, match="Column 'v' is int64 in some rows and string"):
        rts.export(({"v": n if n < 512 else "text"} for n in range(600)), tmp_path / "out", engine="local")
    assert pq.read_table(tmp_path / "out").num_rows == 512


def test_an_export_gives_every_value_back_on_either_engine(engine, tmp_path):
    def sample(n):
        return {
            "image": torch.full((3, 4, 5), n, dtype=torch.uint8),
            "wave": np.arange(n + 1) * 1j,
            "pair": (np.ones((n, 2), np.float16), "a"),
            "words": ["a"] * n,
            "day": datetime.date(2020, 1, n + 1),
        }

    rts.export([sample(n) for n in range(9)], tmp_path / "out", engine=engine, index_column="at")
    for n, row in enumerate(rts.ParquetDataset(tmp_path / "out")):
        np.testing.assert_equal(
            dict(row), {"key": n, **sample(n), "image": sample(n)["image"].numpy(), "at": n}
        )
    assert (n, row["image"].dtype, row["pair"][0].dtype) == (8, np.uint8, np.float16)


def test_tensors_in_memory_are_exported_in_the_shuffled_order_of_a_read(engine, tmp_path):
    data = TensorDataset(torch.arange(200).reshape(100, 2), torch.arange(100))
    table = rts.export(data, tmp_path / "out", engine=engine, shuffle=True, seed=3).to_arrow()
    keys = table["key"].to_pylist()
    assert sorted(keys) == list(range(100)) != keys == table["item_1"].to_pylist()
    assert table["item_0"].to_pylist() == [[2 * n, 2 * n + 1] for n in keys]


def test_no_rows_give_a_folder_that_readers_open_and_that_can_grow(tmp_path):
    assert (
        rts.export([], tmp_path / "out", engine="local", key="id").rows
        == pq.read_table(tmp_path / "out").num_rows
        == 0
    )
    rts.export([{"id": "a"}], tmp_path / "out", engine="local", key="id")
    assert pq.read_table(tmp_path / "out").to_pylist() == [{"key": "a", "id": "a"}]


@given(st.data(), st.integers(1, 3), st.sampled_from(["u1", "i8", "f4", "?", "c8"]), st.booleans())
def test_tensors_of_any_shapes_come_back_from_their_nested_lists(data, rank, dtype, ragged):
    shapes = st.tuples(st.integers(0, 3), *[st.integers(1, 3)] * (rank - 1))
    rows = data.draw(st.lists(st.none() | arrays.arrays(dtype, shapes), min_size=1, max_size=6))
    found = decode(from_stored(to_stored(encode_column("x", rows), ragged=ragged)[1:]))
    for row, back in zip(rows[1:], found, strict=True):
        assert (row is None) == (back is None)
        if row is not None:
            assert (back.dtype, back.tobytes()) == (row.dtype, row.tobytes())
            assert back.shape == row.shape or not row.size


@given(
    st.sampled_from([st.integers(-3, 9), st.text("ab\0é", max_size=2)]).flatmap(
        lambda keys: st.tuples(st.lists(keys), st.lists(keys))
    )
)
def test_a_key_set_finds_the_last_place_of_each_key(keys):
    held, asked = keys
    found, places = KeySet(digests_of(key_array(held))), {key: place for place, key in enumerate(held)}
    assert found.find(digests_of(key_array(asked))).tolist() == [places.get(key, -1) for key in asked]
    assert sorted(found.repeats) == sorted({*range(len(held))} - {*places.values()})
    seen, distinct = SeenKeys(), list(places)
    assert all(
        seen.add(digests_of(key_array(distinct[at : at + 2]))) is None for at in range(0, len(distinct), 2)
    )
    assert (seen.add(digests_of(key_array(asked[:1]))) == 0) == bool(asked and asked[0] in places)
