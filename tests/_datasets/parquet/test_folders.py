import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from ray_torchsource import ParquetDataset


def write(folder, files):
    """Lists of ids become Parquet files, and text stays text."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content) if isinstance(content, str) else pq.write_table(
            pa.table({"id": content}), path
        )
    return folder


def ids(path):
    return [row["id"] for row in ParquetDataset(path)]


def commit(version, *actions):
    return {f"_delta_log/{version:020}.json": "\n".join(map(json.dumps, actions))}


DELTA = {
    "p=a b/old.parquet": [1, 2, 3],
    "p=a b/new.parquet": [1, 3],
    "p=a b/uncommitted.parquet": [4],
    **commit(0, {"metaData": {"partitionColumns": ["p"]}}, {"add": {"path": "p=a%20b/old.parquet"}}),
    **commit(1, {"add": {"path": "p=a%20b/new.parquet"}}, {"remove": {"path": "p=a%20b/old.parquet"}}),
}


@pytest.mark.parametrize("path", ["table", "table/p=a b", "table/*/*.parquet", "**/*.parquet", "."])
def test_a_delta_table_gives_its_current_rows(tmp_path, path):
    write(tmp_path / "table", DELTA)
    assert ids(tmp_path / path) == [1, 3]


def test_a_delta_log_may_start_at_a_checkpoint(tmp_path):
    write(tmp_path, {"a": [1], "b": [2], "c": [3], **commit(8, {"add": {"path": "c"}})})
    with pytest.raises(ValueError, match="lacks commits"):
        ParquetDataset(tmp_path)
    checkpoint = pa.table({"add": [{"path": "b"}, None], "protocol": [None, {"minReaderVersion": 1}]})
    pq.write_table(checkpoint, tmp_path / f"_delta_log/{7:020}.checkpoint.parquet")
    assert ids(tmp_path) == [2, 3]


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ({"add": {"path": "p=a%20b/new.parquet", "deletionVector": {"cardinality": 1}}}, "deletion vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "column mapping"),
        ({"protocol": {"readerFeatures": ["v2Checkpoint"]}}, "v2Checkpoint"),
        ({"add": {"path": "p=c/gone.parquet"}}, "missing"),
    ],
)
def test_a_delta_table_that_its_files_cannot_give_is_refused(tmp_path, action, cause):
    with pytest.raises(ValueError, match=f"is a Delta table with .*{cause}"):
        ParquetDataset(write(tmp_path, DELTA | commit(2, action)))


@pytest.mark.parametrize("path", [".", "data", "data/2024", "data/*/*.parquet"])
@pytest.mark.parametrize(
    ("marker", "kind"), [(".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_other_table_formats_are_refused(tmp_path, path, marker, kind):
    write(tmp_path, {"data/2024/a.parquet": [1], marker: "{}"})
    with pytest.raises(ValueError, match=f"is an Apache {kind} table"):
        ParquetDataset(tmp_path / path)
    assert ids(tmp_path / "data/2024/a.parquet") == [1]


def test_a_spark_stream_gives_the_files_that_it_committed(tmp_path):
    log = 'v1\n{"path": "file:///elsewhere/a.parquet", "action": "add"}'
    assert ids(write(tmp_path, {"a.parquet": [1], "b.parquet": [1], "_spark_metadata/0": log})) == [1]


def advised(path):
    with pytest.raises(ValueError) as refusal:
        ParquetDataset(path)
    return re.findall("'(.*?)'", str(refusal.value))


@pytest.mark.parametrize(
    "staged", ["_temporary/0/b.parquet", ".spark-staging-1/b.parquet", "b.parquet.tmp", "_started_12"]
)
def test_an_unfinished_write_is_refused(tmp_path, staged):
    (pattern,) = advised(write(tmp_path, {"a.parquet": [1], staged: [2]}))
    assert ids(pattern) == [1]


def test_parts_that_the_writers_own_list_disowns_are_refused(tmp_path):
    write(tmp_path / "a", {"old": [1], "new": [2], "_committed_2": '{"added": ["new"], "removed": ["old"]}'})
    with pytest.raises(ValueError, match="old was replaced"):
        ParquetDataset(tmp_path / "a")
    table, written = pa.table({"id": [1, 2], "p": [1, 2]}), []
    pq.write_to_dataset(table, tmp_path / "b", partition_cols=["p"], metadata_collector=written)
    pq.write_metadata(table.schema.remove(1), tmp_path / "b/_metadata", written)
    assert ids(tmp_path / "b") == [1, 2]
    with pytest.raises(ValueError, match=r"_metadata lacks .*p=1/old"):
        ParquetDataset(write(tmp_path / "b", {"p=1/old": [1]}))


def test_an_export_to_an_object_store_is_refused_until_it_has_its_marker(s3):
    filesystem, path = fs.FileSystem.from_uri(s3.uri("stopped-export"))
    pq.write_table(pa.table({"id": [1]}), f"{path}/part-000000.parquet", filesystem=filesystem)
    with pytest.raises(ValueError, match=r"^bucket/stopped-export is unfinished.*no _SUCCESS"):
        ParquetDataset(s3.uri("stopped-export"))
    filesystem.open_output_stream(f"{path}/_SUCCESS").close()
    assert ids(s3.uri("stopped-export")) == [1]


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet"),
        ("data/Train/0.parquet", "data/Validation/0.parquet"),
        ("pretrain_train.parquet", "pretrain_val.parquet"),
        ("train_test_split/train.parquet", "train_test_split/test.parquet"),
    ],
)
def test_splits_are_not_mixed_and_the_advised_patterns_work(tmp_path, train, held_out):
    one, everything = advised(write(tmp_path / "in[1]", {train: [1], held_out: [2]}))
    assert ids(one) == [1]
    assert sorted(ids(everything)) == [1, 2]


def test_a_split_that_is_a_column_or_a_word_in_every_name_is_read(tmp_path):
    assert ids(write(tmp_path / "a", {"split=test/0": [2], "split=train/0": [1]})) == [2, 1]
    assert ids(write(tmp_path / "b", {"train_test_0": [1], "train_test_1": [2]})) == [1, 2]


def test_a_pattern_keeps_the_columns_of_the_folders_that_it_matches(tmp_path):
    write(
        tmp_path, {"y=1/a.parquet": [1], "y=2/deep/b.parquet": [2], "y=3/c.parquet": [3], "y=1/_SUCCESS": ""}
    )
    assert list(ParquetDataset(tmp_path / "y=[12]")) == [{"id": 1, "y": 1}, {"id": 2, "y": 2}]
    assert ids(tmp_path / "*/*.parquet") == [1, 3]
    with pytest.raises(FileNotFoundError, match=r"x\* holds no Parquet files"):
        ParquetDataset(tmp_path / "x*")
