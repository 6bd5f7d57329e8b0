"""Text in a store gives the documents that it gives on a disk, and tokens in a store are the same bytes."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_torchsource import Nanoset
from ray_torchsource._jobs.tokenize import opening
from ray_torchsource._jobs.tokenize.corpus import Corpus
from ray_torchsource._jobs.tokenize.destination import Destination
from tests._jobs.tokenize.conftest import files

TEXTS = [f"document {number} é" for number in range(40)]
SHARDS = ("--shard-size", "300")


@pytest.fixture(autouse=True)
def small_blocks(run, monkeypatch):
    monkeypatch.setattr(opening, "_BLOCK", 256)


def read(name, **options):
    return [document.decode() for document in Corpus([name], **options)]


def test_each_format_as_a_file_a_folder_and_a_pattern(bucket):
    Path("in/more").mkdir(parents=True)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
    Path("in/a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    Path("in/b.json").write_text(json.dumps(TEXTS, indent=1))
    Path("in/c #1.csv").write_text("\n".join(["text", *TEXTS]), encoding="utf-8")
    Path("in/more/d.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    pq.write_table(pa.table({"id": range(40), "text": TEXTS}), "in/more/e.parquet", row_group_size=15)
    for name in "in/.hidden.txt", "in/README.md", "in/empty.txt":
        Path(name).write_text("" if "empty" in name else "no document")
    bucket.upload("in")
    assert read(bucket.uri()) == read("in") == TEXTS * 5
    assert read(bucket.uri("*/*.*")) == TEXTS * 2
    assert read(bucket.uri("c #1.csv")) == TEXTS


def test_hugging_face_folders(bucket, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (TEXTS, ["held out"]))
    datasets.DatasetDict(train=train, test=test).save_to_disk("in/saved")
    train.to_parquet("in/repo/data/train-00000-of-00001.parquet")
    test.to_parquet("in/repo/data/test-00000-of-00001.parquet")
    bucket.upload("in")
    assert read(bucket.uri("saved")) == TEXTS
    assert read(bucket.uri("saved"), split="test") == read(bucket.uri("repo"), split="test") == ["held out"]


def test_bad_input_is_named_without_its_secret(bucket, run):
    bucket.put("a.jsonl", b'{"body": "x"}')
    bucket.put("b.xlsx", b"x")
    for source, prefix, message in [
        (bucket.uri("a.jsonl"), "out/p", r"s3://.*a\.jsonl: line 1 has no column"),
        (bucket.uri("absent"), "out/p", "absent does not exist"),
        (bucket.uri(), "out/p", r"unknown ending, 1 in all: s3://.*b\.xlsx"),
        (bucket.uri("a.jsonl"), bucket.uri(), "ends in a name"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message) as refusal:
            run(source, prefix=prefix)
        assert "test:test" not in str(refusal.value)


def test_an_input_that_changes_meanwhile_is_not_taken_for_a_damaged_one(bucket):
    bucket.put("a.txt.gz", gzip.compress(b"one"))
    corpus = Corpus([bucket.uri()])
    bucket.put("a.txt.gz", gzip.compress(b"another"))
    with pytest.raises(OSError, match=r"a\.txt\.gz has changed"):
        list(corpus)


def test_tokens_go_to_a_store_and_a_failed_run_goes_on_there(bucket, run, monkeypatch):
    Path("a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    shards = run("a.txt", *SHARDS)["shards"]
    prefix = bucket.uri("p")
    with monkeypatch.context() as patch:
        patch.setattr("ray_torchsource._core.retries.PATIENCE_SECONDS", 0)
        bucket.proxy.refuses = lambda request: request.target.endswith("00001.ds.metadata")
        with pytest.raises(OSError, match="busy or out of reach"):
            run("a.txt", *SHARDS, prefix=prefix)
    bucket.proxy.refuses = lambda request: False
    with pytest.raises(FileNotFoundError):
        bucket.get("p_00001.ds")
    with pytest.raises(ValueError, match="unfinished"):
        Nanoset(prefix, sequence_length=4)

    summary = run("a.txt", *SHARDS, prefix=prefix)
    assert (summary["shards"], summary["shards_reused"]) == (shards, 1)
    assert "test:test" not in summary["output_prefix"]
    assert {name: bucket.get(name) for name in files("out")} == files("out")
    with pytest.raises(ValueError, match="was made with --shard-size 300"):
        run("a.txt", prefix=prefix)


def test_a_prefix_in_a_store_has_one_writer_and_its_neighbours_stay_free(bucket, run):
    Path("a.txt").write_text("one")
    with Destination(bucket.uri("p")).locked():
        with pytest.raises(ValueError, match="Another tokenize is writing"):
            run("a.txt", prefix=bucket.uri("p"))
        assert run("a.txt", prefix=bucket.uri("q"))["documents"] == 1
