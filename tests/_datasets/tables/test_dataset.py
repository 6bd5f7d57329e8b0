import datetime
import decimal
import gzip
import json
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._datasets.tables import paths, text_file
from ray_torchsource._datasets.tables.file_blocks import FileBlocks
from ray_torchsource._datasets.tables.frames import frame_as_dataset
from ray_torchsource._datasets.tables.paths import open_table

ROWS = [{"id": n, "text": f'é"{n}\n' * (n % 3 + 1), "x": n / 2} for n in range(30)]


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def never_held(monkeypatch):
    """Every table is read as a large one is, in blocks of a few rows."""
    monkeypatch.setattr(paths, "HELD_BYTES", 0)
    monkeypatch.setattr(text_file, "CHUNK_CHARACTERS", 60)


def rows_of(table):
    return table.__getitems__(range(len(table)))


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def test_a_pandas_frames_values_keep_their_types():
    image = torch.ones(2, 2, dtype=torch.uint8)
    frame = pd.DataFrame(
        {
            "half": np.array([0.5, np.nan], np.float16),
            "count": pd.array([2**60 + 1, None], "Int64"),
            "text": ["NA", None],
            "object text": pd.Series([np.nan, "a"], dtype=object),
            "class": pd.Categorical(["b", None]),
            "time": pd.to_datetime(["2024-01-02 00:00:00.000000001", None], utc=True),
            "month": pd.period_range("2024-01", periods=2, freq="M"),
            "any": [{"a": (1,)}, image],
            7: [1j, 2j],
        },
        index=pd.Index(["x", "y"], name="name"),
    )
    first, second = rows_of(pickle.loads(pickle.dumps(frame_as_dataset(frame))))
    assert first == {
        "name": "x",
        "half": 0.5,
        "count": 2**60 + 1,
        "text": "NA",
        "object text": None,
        "class": "b",
        "time": pd.Timestamp("2024-01-02 00:00:00.000000001", tz="UTC"),
        "month": pd.Period("2024-01"),
        "any": {"a": (1,)},
        "7": 1j,
    }
    assert type(first["half"]) is np.float16
    assert np.isnan(second["half"])
    assert [second[name] for name in ("count", "text", "class", "time")] == [None] * 4
    torch.testing.assert_close(second["any"], image)


def test_a_filtered_frames_rows_go_by_their_place():
    frame = pd.DataFrame(ROWS)
    assert rows_of(frame_as_dataset(frame[frame.id > 27])) == ROWS[28:]


def test_a_polars_frames_values_keep_their_types():
    frame = pl.DataFrame(
        [
            pl.Series("vector", [[[1, 2]], [[3, 4]]], pl.Array(pl.Float32, (1, 2))),
            pl.Series("tokens", [[1], [2, 3]], pl.List(pl.Int32)),
            pl.Series("class", ["a", None], pl.Categorical),
            pl.Series("day", [datetime.date(2024, 1, 2), None]),
            pl.Series("price", [decimal.Decimal("1.10"), None]),
            pl.Series("any", [{1}, {2}], pl.Object),
        ]
    )
    row = frame_as_dataset(frame)[0]
    np.testing.assert_array_equal(row.pop("vector"), np.array([[1, 2]], np.float32), strict=True)
    np.testing.assert_array_equal(row.pop("tokens"), np.array([1], np.int32), strict=True)
    assert row == {
        "class": "a",
        "day": datetime.date(2024, 1, 2),
        "price": decimal.Decimal("1.10"),
        "any": {1},
    }


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "2 columns .* named 'a'"),
        (pd.DataFrame(index=range(3)), "no columns"),
        (pl.LazyFrame({"a": [1]}), r"collect\(\)"),
    ],
)
def test_a_frame_that_has_no_rows_as_dicts_is_refused(frame, message):
    with pytest.raises((TypeError, ValueError), match=message):
        frame_as_dataset(frame)


@given(st.lists(st.integers(0, 29)), st.integers(1, 30))
def test_any_indices_give_their_rows_however_the_table_is_cut(indices, cut):
    whole = pa.Table.from_pylist(ROWS)
    table = frame_as_dataset(pa.concat_tables([whole[:cut], whole[:0], whole[cut:]]))
    assert table.__getitems__(indices) == [ROWS[index] for index in indices]
    assert table.values("text", np.array(indices, np.int64)) == [ROWS[index]["text"] for index in indices]
    assert list(table) == ROWS


def test_a_slice_is_pickled_without_the_rest_of_its_table():
    table = frame_as_dataset(pa.table({"n": np.arange(100_000)})[5:7])
    assert len(pickle.dumps(table)) < 2000
    assert list(pickle.loads(pickle.dumps(table))) == [{"n": 5}, {"n": 6}]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.csv.gz", "a.jsonl.xz"])
@pytest.mark.usefixtures("never_held")
def test_a_large_file_gives_any_rows_in_any_process(name):
    if "json" in name:
        pd.DataFrame(ROWS).to_json(name, orient="records", lines=True, force_ascii=False)
    else:
        separator = "\t" if "tsv" in name else ","
        pd.DataFrame(ROWS).to_csv(
            name, sep=separator, index=False, encoding="utf-8-sig", lineterminator="\r\n"
        )
    table = open_table(name)
    assert isinstance(table.blocks, FileBlocks)
    assert len(table.blocks.lengths) > 5
    assert repr(rows_of(table)) == repr(ROWS)
    backwards = range(29, -1, -4)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(pickle.loads(pickle.dumps(table)).__getitem__, backwards)) == ROWS[::-4]
    with pytest.raises(ValueError, match="Leave out shuffle=True"):
        open_table(name, shuffle=True)


@pytest.mark.usefixtures("never_held")
def test_a_large_file_that_changes_is_noticed():
    write({"a.csv": "n\n1\n2\n"})
    table = open_table("a.csv")
    for content in "n\n1\n3\n", "":
        write({"a.csv": content})
        with pytest.raises(OSError, match=r"a\.csv has changed"):
            table[0]


def test_a_large_file_takes_little_memory(monkeypatch):
    monkeypatch.setattr(paths, "HELD_BYTES", 2**18)
    monkeypatch.setattr(text_file, "CHUNK_CHARACTERS", 2**17)
    monkeypatch.setattr(text_file, "_BUFFER_BYTES", 2**16)
    Path("a.jsonl.gz").write_bytes(gzip.compress((json.dumps({"x": "y" * 10_000}) + "\n").encode() * 2000, 1))
    tracemalloc.start()
    try:
        assert sum(len(row["x"]) for row in open_table("a.jsonl.gz")) == 20_000_000
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("held_bytes", [0, 1000])
def test_a_columns_type_follows_from_all_files(held_bytes, monkeypatch):
    monkeypatch.setattr(paths, "HELD_BYTES", held_bytes)
    write(
        {
            "t/1.csv": "zip,x\n10,1\n",
            "t/2.CSV": "x;zip;note\n0.5;007;a\n",
            "t/3.tsv": "zip\tx\n",
            "t/4.csv": "",
        }
    )
    write({"t/README.md": "", "t/info.json": "{}", "t/_SUCCESS": "", "t/.1.csv": "zip\n0\n"})
    expected = [{"zip": "10", "x": 1.0, "note": None}, {"zip": "007", "x": 0.5, "note": "a"}]
    assert repr(rows_of(open_table("t"))) == repr(rows_of(open_table("t/*.[ctC]*"))) == repr(expected)


def test_a_folder_of_json_is_read_whole_whatever_the_ending():
    write({"t/a.jsonl": '{"n": 1}', "t/b.json": '[{"n": 2}]'})
    assert rows_of(open_table("t")) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "does not exist"),
        ({"t/README.md": ""}, "holds no table"),
        ({"t/a.csv": "n\n1", "t/a.jpg": ""}, r"a\.jpg is no table.*ImageFolder"),
        ({"t/a.csv": "n\n1", "t/b.jsonl": '{"n": 1}'}, "differ in their format"),
        ({"t/a.csv": "n\n1", "t/b.csv": "m\n1"}, r"b\.csv: it has the columns \['m'\]"),
        ({"t/train.csv": "n\n1", "t/test.csv": "n\n1"}, "several splits"),
        ({"t/a.csv": "n\n1", "t/_temporary/b.csv": "n\n1"}, "unfinished"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(files, message):
    write(files)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        open_table("t")


@pytest.mark.release
def test_polars_is_imported_only_by_its_user():
    write({"a.csv": "n\n1\n"})
    script = "import sys, ray_torchsource as r; r.export('a.csv', 'out'); assert 'polars' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
