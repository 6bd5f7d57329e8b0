"""Folders of each version open whole, and take more rows. Each sample was written by its own release."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import ray_torchsource as rts
from tests._jobs.data import Numbers, Photos, Shade, column, contents, linear, predict, read_by_all, snapshot

SAMPLES = Path(__file__).parents[1] / "samples"
TRIPLED = {f"n{n}": [3.0 * n] for n in range(30)}


def named(dataset, index):
    return f"n{index}"


def as_it_is(output, batch):
    return output * 1


class Edited(Numbers):
    def __getitem__(self, index):
        return super().__getitem__(99 if index == 4 else index)


def sample(name, tmp_path):
    return shutil.copytree(SAMPLES / name, tmp_path / "out")


def version_of(out):
    return json.loads(pq.read_metadata(out / ".job.parquet").metadata[b"ray_torchsource.record"])["version"]


@pytest.mark.parametrize("name", ["folder-v1", "folder-v2"])
def test_every_reader_opens_it(name, tmp_path):
    expected = [{"key": f"n{n}", "predictions": [3.0 * n], "item_1": n % 3} for n in range(20) if n != 7]
    assert all(rows == expected for rows in read_by_all(sample(name, tmp_path)).values())


def test_version_2_is_added_to_without_scoring_its_rows_again(tmp_path, caplog):
    out = sample("folder-v2", tmp_path)
    (part,) = out.glob("part-*")
    before = part.read_bytes()
    result = predict(linear(), Numbers(30), out, key=named, postprocess=as_it_is)
    assert (column(result), result.new_rows) == (TRIPLED, 11)
    assert part.read_bytes() == before and not caplog.text


def counted(document):
    return [{"x": torch.full((2,), float(number))} for number in range(document["chunks"])]


def test_version_2_with_expanded_samples_is_updated(tmp_path):
    """It was written with the counts 5, 0 and 3."""
    out = sample("folder-v2-expanded", tmp_path)
    documents = [{"id": name, "chunks": count} for name, count in [("a", 2), ("b", 0), ("c", 3), ("d", 1)]]
    result = predict(linear(), documents, out, key="id", expand=counted)
    expected = [(name, n, [3.0 * n]) for name, count in [("c", 3), ("a", 2), ("d", 1)] for n in range(count)]
    assert [tuple(row.values()) for row in result.to_arrow().to_pylist()] == expected
    assert result.new_rows == 3


def test_version_1_has_its_weights_checked_and_its_rows_scored_again_and_compared(engine, tmp_path, caplog):
    out = sample("folder-v1", tmp_path)
    before = snapshot(out)
    with pytest.raises(ValueError, match="other weights"):
        predict(linear((2.0, 1.0)), Numbers(30), out, key=named, engine=engine)
    assert snapshot(out) == before
    result = predict(linear(), Edited(30), out, key=named, engine=engine)
    assert (column(result), result.new_rows) == (TRIPLED | {"n4": [297.0]}, 12)
    assert caplog.text.count("19 finished rows") == 1 and version_of(out) == 2
    assert predict(linear(), Numbers(30), out, key=named).new_rows == 1
    assert caplog.text.count("finished rows") == 1


def test_version_1_is_adopted_as_it_is_without_verify(tmp_path):
    out = sample("folder-v1", tmp_path)
    result = predict(linear(), Edited(30), out, key=named, verify=False)
    assert (column(result), result.new_rows) == (TRIPLED, 11)
    assert predict(linear(), Edited(30), out, key=named).new_rows == 0


def test_version_1s_stamps_of_files_stay_valid(tmp_path):
    out = sample("folder-v1-files", tmp_path)
    for n in range(13):
        (path := tmp_path / "photos" / "ab"[n % 2] / f"{n:04d}.bmp").parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (99 if n == 11 else n, 0, 7)).save(path)
        os.utime(path, (10**9, 10**9 + (n == 11)))
    photos = Photos(tmp_path / "photos", tmp_path / "log")
    before = contents(out)
    with pytest.raises(ValueError, match="holds other rows than this call gives"):
        predict(Shade(), photos, out, postprocess=lambda output, batch: output + 1)
    assert contents(out) == before
    result = predict(Shade(), photos, out)
    assert (sorted(column(result).values()), result.new_rows) == ([*range(11), 12, 99], 2)
    assert len(set(photos.fetched())) == 8 + 2


def test_version_1_keeps_the_positions_that_it_gave_a_parquet_dataset(tmp_path):
    def rows(numbers):
        pd.DataFrame({"x": [np.full(2, n, np.float32) for n in numbers]}).to_parquet(tmp_path / "in.parquet")
        return rts.ParquetDataset(tmp_path / "in.parquet")

    out = sample("folder-v1-positions", tmp_path)
    stored, before = pd.read_parquet(out), contents(out)
    with pytest.raises(ValueError, match="positions as its keys, and the data has changed"):
        predict(linear(), rows([*range(30), 99, *range(31, 40)]), out)
    assert contents(out) == before
    result = predict(linear(), rows(range(40)), out)
    assert column(result) == {key: list(y) for key, y in zip(stored.key, stored.predictions, strict=True)}
    assert result.new_rows == 0 and stored.key.max() > 2**40


def test_version_1_of_write_parquet_is_added_to(cluster, tmp_path):
    out = sample("folder-v1-write-parquet", tmp_path)
    for length in 15, 18:
        result = rts.write_parquet(cluster.data.from_items([{"n": n} for n in range(length)]), out)
        assert (result.to_arrow()["n"].to_pylist(), result.new_rows) == (list(range(length)), 3)


def test_a_later_version_is_refused_and_a_later_field_is_passed_over(tmp_path):
    out = sample("folder-v2", tmp_path)

    def rewrite(**fields):
        record = json.loads(pq.read_metadata(out / ".job.parquet").metadata[b"ray_torchsource.record"])
        table = pq.read_table(out / ".job.parquet")
        note = {b"ray_torchsource.record": json.dumps(record | fields)}
        pq.write_table(table.replace_schema_metadata(note), out / ".job.parquet")

    rewrite(weather="fair")
    assert predict(linear(), Numbers(20), out, key=named, postprocess=as_it_is).new_rows == 1
    rewrite(version=3)
    with pytest.raises(ValueError, match="format version 3"):
        predict(linear(), Numbers(20), out, key=named, postprocess=as_it_is)


def test_a_disk_that_cannot_rename_takes_a_job(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)
    for length in 20, 30:
        result = predict(linear(), Numbers(length), tmp_path / "out", key=named)
    assert column(result) == TRIPLED and not list((tmp_path / "out").glob(".staged*"))


def test_two_runs_never_pick_one_name_for_a_part(tmp_path):
    names = set()
    for _ in range(2):
        predict(linear(), [torch.ones(2)], tmp_path / "out", overwrite=True)
        names |= {path.name for path in (tmp_path / "out").glob("part-000000-*.parquet")}
    assert len(names) == 2
