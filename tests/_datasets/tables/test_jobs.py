from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import ray_torchsource as rts
from ray_torchsource._core.storage import locate
from ray_torchsource._datasets.parquet.numbered import NumberedRows
from ray_torchsource._datasets.tables import paths, text_file
from ray_torchsource._datasets.tables.dataset import Table

ROWS = [{"id": f"00{n}", "x": n + 0.5, "edited": n % 2, "note": "NA" if n else None} for n in range(9)]
SCORED = [{"key": row["id"], "predictions": row["x"], "note": row["note"]} for row in ROWS]
on_each_engine = pytest.mark.parametrize(
    "engine", ["local", pytest.param("ray", marks=pytest.mark.release)], indirect=True
)


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_file, "CHUNK_CHARACTERS", 30)


def saved(name, rows=ROWS):
    frame = pd.DataFrame(rows)
    if ".parquet" in name:
        frame.to_parquet(name, row_group_size=4)
    elif ".jsonl" in name:
        frame.to_json(name, orient="records", lines=True)
    else:
        frame.to_csv(name, index=False, sep="\t" if ".tsv" in name else ",")
    return name


def in_two_files(ending):
    saved(f"1{ending}", ROWS[:4])
    saved(f"2{ending}", ROWS[4:])
    return f"?{ending}"


def score(data, out=None, **options):
    options = {"inputs": "x", "keep": "note", "key": "id", "engine": "local", "num_workers": 0} | options
    return rts.predict(torch.nn.Identity(), data, out, **options)


TABLES = {
    "pandas": lambda: pd.DataFrame(ROWS),
    "Polars": lambda: pl.DataFrame(ROWS),
    "Arrow": lambda: pa.Table.from_pylist(ROWS),
    "record batch": lambda: pa.RecordBatch.from_pylist(ROWS),
    "factory of a frame": lambda: lambda: pd.DataFrame(ROWS),
    "Result": lambda: rts.export(ROWS, "rows", engine="local", num_workers=0),
    "CSV": lambda: Path(saved("a.csv")),
    "TSV": lambda: saved("a.tsv"),
    "JSON Lines": lambda: in_two_files(".jsonl"),
    "Parquet": lambda: in_two_files(".parquet"),
}


@on_each_engine
@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_is_scored_by_its_columns(kind, engine):
    assert score(TABLES[kind](), "out", engine=engine).to_arrow().to_pylist() == SCORED


@on_each_engine
@pytest.mark.parametrize("ending", [".csv", ".jsonl.gz"])
def test_large_files_on_a_store_are_read_by_the_workers(ending, engine, s3, monkeypatch):
    monkeypatch.setattr(paths, "HELD_BYTES", 0)
    pattern = in_two_files(ending)
    filesystem, folder = locate(s3.uri(f"tables/{engine}"))
    for path in Path().glob(pattern):
        with filesystem.open_output_stream(f"{folder}/{path}", compression=None) as file:
            file.write(path.read_bytes())
    result = score(s3.uri(f"tables/{engine}/*{ending}"), "out", engine=engine, num_workers=2)
    assert result.to_arrow().to_pylist() == SCORED


def test_a_result_on_a_store_is_read_with_its_credentials(s3):
    exported = rts.export(ROWS, s3.uri("tables/result"), engine="local", num_workers=0)
    assert score(exported).to_arrow().to_pylist() == SCORED


@pytest.mark.parametrize("out", [None, "first"])
def test_one_model_scores_the_tensors_of_another(out):
    images = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    first = score([{"id": f"n{n}", "x": image} for n, image in enumerate(images)], out, keep=[])
    second = score(first, inputs="predictions", key="key", keep=[]).to_pandas()
    assert list(second["key"]) == ["n0", "n1", "n2", "n3"]
    np.testing.assert_array_equal(np.stack(second["predictions"]), images, strict=True)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_the_default_key_is_the_rows_number_and_appended_rows_are_added(name):
    rts.export(saved(name, ROWS[:5]), "out", engine="local", num_workers=0)
    result = rts.export(saved(name), "out", engine="local", num_workers=0)
    assert result.new_rows == 4
    assert result.to_arrow().to_pylist() == [{"key": n, **row} for n, row in enumerate(ROWS)]


def test_an_edited_row_is_scored_again():
    score(saved("a.csv"), "out")
    result = score(saved("a.csv", [*ROWS[:0:-1], ROWS[0] | {"x": 7.5}]), "out")
    assert result.new_rows == 1
    assert result.to_pandas().set_index("key")["predictions"]["000"] == 7.5


@pytest.mark.parametrize(("name", "held_bytes"), [("a.csv", 1000), ("a.jsonl", 0), ("a.parquet", 0)])
def test_keys_and_stamps_are_listed_without_fetching_rows(name, held_bytes, monkeypatch):
    monkeypatch.setattr(paths, "HELD_BYTES", held_bytes)
    score(saved(name), "out", stamp="edited", batch_size=1)
    fetched = set()
    many, one = Table.__getitems__, NumberedRows.__getitem__
    monkeypatch.setattr(Table, "__getitems__", lambda self, at: fetched.update(at) or many(self, at))
    monkeypatch.setattr(NumberedRows, "__getitem__", lambda self, at: fetched.add(at) or one(self, at))
    edited = saved(name, [*ROWS[:8], ROWS[8] | {"edited": 5}])
    assert score(edited, "out", stamp="edited", batch_size=1).new_rows == 1
    assert len(fetched - {8}) == 1  # One finished batch is scored again, to compare.


def test_listed_stamps_are_those_that_the_samples_hold():
    table = pa.table({"id": [1, 2, 3], "x": [1, 2, 3], "edited": pa.array([0.1, 0.2, None], pa.float32())})
    pq.write_table(table, "a.parquet")
    samples = list(rts.ParquetDataset("a.parquet"))
    score(samples, "out", keep=[], stamp="edited")
    for data in table, "a.parquet":
        assert score(data, "out", keep=[], stamp="edited").new_rows == 0


def test_a_filtered_parquet_dataset_lists_the_keys_of_its_own_rows():
    data = rts.ParquetDataset(saved("a.parquet"), columns=["id", "x", "note"], filters=[("edited", "=", 1)])
    assert score(data).to_arrow().to_pylist() == SCORED[1::2]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_row_without_a_key_is_a_bad_sample(name):
    saved(name, [*ROWS, ROWS[0] | {"id": None}])
    with pytest.raises(rts.SampleError, match="'id' is missing"):
        score(name)
    assert score(name, max_errors=1).to_arrow().to_pylist() == SCORED


@pytest.mark.parametrize("held_bytes", [0, 1000])
@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "x,y\n1,1\n2\n3,3\n"), ("a.jsonl", '{"x":1}\n\n{"x\n{"x":3}')]
)
def test_a_malformed_line_is_a_bad_sample_that_keeps_its_number(name, content, held_bytes, monkeypatch):
    monkeypatch.setattr(paths, "HELD_BYTES", held_bytes)
    Path(name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}: line 3"):
        score(name, key=None, keep=[])
    result = score(name, key=None, keep=[], max_errors=1)
    assert result.to_arrow().to_pylist() == [{"key": 0, "predictions": 1}, {"key": 2, "predictions": 3}]
    assert f"{name}: line 3" in result.failed[1]


def test_a_job_never_overwrites_its_own_data():
    result = score(saved("a.csv"), "out")
    for data in result, "out/*.parquet":
        with pytest.raises(ValueError, match="out holds the data"):
            rts.export(data, "out", overwrite=True)
    assert result.to_arrow().to_pylist() == SCORED


def test_a_table_without_rows_gives_none():
    Path("a.csv").write_text("id,x,note\n")
    result = score("a.csv", "out")
    assert result.rows == score(result).rows == score(pd.DataFrame()).rows == 0


def test_a_list_of_paths_is_a_dataset_of_texts():
    rows = rts.export([saved("a.csv")], "out", engine="local", num_workers=0).to_arrow().to_pylist()
    assert rows == [{"key": 0, "item": "a.csv"}]
