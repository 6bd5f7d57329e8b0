"""The same call again does only what is missing, and never mixes two models."""

import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision.transforms import v2

import ray_torchsource as rts
from ray_torchsource._store import lock
from ray_torchsource._store.place import Place
from tests._jobs.data import (
    Numbers,
    Photos,
    Shade,
    Stream,
    column,
    contents,
    in_a_fork,
    linear,
    predict,
    sharded,
    snapshot,
    write_photo,
)
from tests._jobs.killing import at_step, kill


def killed_after(parts):
    publish, published = Place.publish, []

    def counting(self, staged, name):
        publish(self, staged, name)
        published.extend([name] * name.startswith("part"))
        if len(published) == parts:
            os.kill(os.getpid(), signal.SIGKILL)

    Place.publish = counting


def test_600_photos_killed_at_half_then_50_added_and_one_replaced(engine, tmp_path, small_parts):
    root, out, log = tmp_path / "photos", tmp_path / "out", tmp_path / "log"
    expected = {write_photo(root, n): n for n in range(650) if n % 13}
    first_run = f"from tests._jobs.test_resume import *; half_of({str(root)!r}, {str(out)!r})"
    if engine == "local":
        assert in_a_fork(lambda: half_of(root, out)) == -signal.SIGKILL
    else:  # A process that holds Ray must not go on in a fork.
        assert subprocess.run([sys.executable, "-c", first_run]).returncode == -signal.SIGKILL
    done = set(pd.read_parquet(out)["key"])
    assert len(done) == 300 and not (out / "_SUCCESS").exists()
    with pytest.raises(ValueError, match="has left no _SUCCESS"):
        rts.ParquetDataset(out)

    expected |= {write_photo(root, n): n for n in range(0, 650, 13)} | {write_photo(root, 2, shade=999): 999}
    result = predict(Shade(), photos := Photos(root, log), out, engine=engine)
    assert column(result) == expected and (result.rows, result.new_rows) == (650, 351)
    finished = {Path(key).stem for key in done} - {"0002"}
    assert len(finished.intersection(photos.fetched())) <= 50  # One batch is scored again.

    before = snapshot(out)
    again = predict(Shade(), photos, out, engine=engine)
    assert (again.rows, again.new_rows, len(set(photos.fetched()))) == (650, 0, 50)
    with pytest.raises(ValueError, match=r"the model's weights.*overwrite=True"):
        predict(Shade(2.0), photos, out, engine=engine)
    assert snapshot(out) == before


def half_of(root, out):
    from ray_torchsource._jobs import sizing, writing

    writing.PART_BYTES = sizing._SMALL_BATCHES = 1
    killed_after(6)
    predict(Shade(), Photos(root), out, batch_size=50)


@pytest.mark.parametrize("seed", range(4))
def test_a_job_that_is_killed_at_random_steps_ends_with_each_key_once(seed, tmp_path, small_parts):
    root, out, rng = tmp_path / "photos", tmp_path / "out", random.Random(seed)
    expected = {write_photo(root, n): n for n in range(40)}

    def widening(output, batch):  # Later rows make every earlier part be written again.
        return {"predictions": output, "extra": [[0.5] * (1 + (n > 30)) if n > 10 else None for n in output]}

    def until(step):
        at_step(step, kill)
        predict(Shade(), Photos(root), out, batch_size=8, postprocess=widening, num_workers=0)

    kills = 0
    for round_ in range(3):
        while code := in_a_fork(partial(until, rng.randrange(60))):
            assert code == -signal.SIGKILL
            kills += 1
            if (out / "_SUCCESS").exists() and not round_:
                assert len(pd.read_parquet(out)) == len(expected)
        table = pd.read_parquet(out)
        assert sorted(zip(table["key"], table["predictions"], strict=True)) == sorted(expected.items())
        assert {path.name[:5] for path in out.iterdir()} == {"part-", "_SUCC", ".job."}
        for n in rng.sample(range(50), 12):
            shade = rng.randrange(1000)
            expected[write_photo(root, n, shade)] = shade
    assert kills


@pytest.mark.parametrize(
    "change",
    [
        {
            "data": lambda root: Photos(
                root, transform=v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
            )
        },
        {"postprocess": lambda output, batch: output + 1},
        {"keep": []},
        {"key": lambda dataset, index: dataset.samples[index][0]},
    ],
)
@pytest.mark.parametrize("probes_gone", [False, True])
@pytest.mark.usefixtures("no_workers")
def test_a_changed_transform_postprocess_keep_or_key_is_refused(change, probes_gone, tmp_path):
    root, out, change = tmp_path / "photos", tmp_path / "out", dict(change)
    keys = sorted(write_photo(root, n) for n in range(1, 12))
    predict(Shade(), Photos(root), out)
    write_photo(root, 20)
    for key in keys[::5] * probes_gone:
        (root / key).unlink()
    before, data = snapshot(out), change.pop("data", Photos)(root)
    with pytest.raises(ValueError, match="overwrite=True"):
        predict(Shade(), data, out, **change)
    assert snapshot(out) == before
    same = predict(Shade(), Photos(root), out)
    assert (same.rows, same.new_rows, same.gone_rows) == (12, 1, 3 * probes_gone)
    assert predict(Shade(), data, out, overwrite=True, **change).rows == len(data)


def test_changed_samples_are_scored_again_even_where_their_classes_stay(tmp_path):
    data, positive = [torch.full((2,), n + 1.0) for n in range(9)], lambda output, batch: output[:, 0] > 0
    options = {"key": lambda _, index: index, "postprocess": positive}
    predict(linear(), data, tmp_path / "out", **options)
    assert predict(linear(), [2 * x for x in data], tmp_path / "out", **options).new_rows == 9


def test_random_transforms_and_outputs_that_depend_on_their_batch_still_resume(tmp_path):
    class Noisy(nn.Module):
        def forward(self, images):
            return images.mean((1, 2, 3)) + images.mean() + torch.rand(len(images))

    def photos():
        return Photos(
            tmp_path / "in", transform=lambda image: v2.functional.pil_to_tensor(image) + torch.rand(1)
        )

    for count in 10, 15:
        for n in range(20 - count, 20)[: count - 10 or None]:
            write_photo(tmp_path / "in", n)
        result = predict(Noisy(), photos, tmp_path / "out", batch_size=count // 2)
    assert (result.rows, result.new_rows) == (15, 5)


def test_a_subset_has_its_files_paths_as_keys_and_a_new_class_changes_the_labels(tmp_path):
    root, out = tmp_path / "photos", tmp_path / "out"
    keys = sorted(write_photo(root, n) for n in range(6))
    assert list(column(predict(Shade(), Subset(Photos(root), [4, 1]), out))) == [keys[4], keys[1]]
    shutil.copytree(root / "a", root / "aa")
    labels = column(predict(Shade(), Photos(root), out), "item_1")
    assert {(key.split("/")[0], label) for key, label in labels.items()} == {("a", 0), ("aa", 1), ("b", 2)}


@pytest.mark.parametrize("change", [lambda x: x[1:], lambda x: x.index_fill(0, torch.tensor([17]), 0)])
def test_indices_as_keys_refuse_changed_data(change, tmp_path):
    x = torch.rand(100, 2)
    predict(linear(), TensorDataset(x), tmp_path / "out")
    assert predict(linear(), TensorDataset(x.clone()), tmp_path / "out").new_rows == 0
    with pytest.raises(ValueError, match="indices as its keys"):
        predict(linear(), TensorDataset(change(x)), tmp_path / "out")


def test_hugging_face_columns_as_key_and_stamp_fetch_no_finished_row(tmp_path, monkeypatch):
    import datasets

    def reviews(ids):
        return datasets.Dataset.from_dict({"id": list(ids), "x": [[float(n)] * 2 for n in ids]}).with_format(
            "torch"
        )

    options = {"key": "id", "stamp": "id", "batch_size": 5, "num_workers": 0}
    predict(linear(), reviews(range(30)), tmp_path / "out", **options)
    fetched, fetch = set(), datasets.Dataset.__getitems__
    monkeypatch.setattr(
        datasets.Dataset, "__getitems__", lambda self, at: fetched.update(at) or fetch(self, at)
    )
    result = predict(linear(), reviews(range(40, 4, -1)), tmp_path / "out", **options)
    assert 10 <= len(fetched) <= 11 + 5
    assert column(result) == {n: [3.0 * n] for n in range(41)} and result.gone_rows == 5


@pytest.mark.parametrize("key", ["id", None])
def test_a_stream_resumes_by_its_key_or_by_replay_on_either_engine(key, engine, tmp_path):
    with pytest.raises(rts.SampleError, match="cannot go on"):
        predict(linear(), Stream(range(40), fail_at=25), tmp_path / "out", key=key, max_errors=5)
    result = predict(linear(), Stream(range(40)), tmp_path / "out", key=key, engine=engine)
    assert list(column(result).values()) == [[3.0 * n] for n in range(40)]
    assert (result.new_rows, result.gone_rows) == (15, 0)


def test_a_replayed_stream_with_an_inserted_sample_or_other_shards_is_refused(tmp_path):
    predict(linear(), Stream(range(20)), tmp_path / "out")
    with pytest.raises(ValueError, match="the data has changed"):
        predict(linear(), Stream([*range(10), 99, *range(10, 30)]), tmp_path / "out")
    predict(linear(), sharded, tmp_path / "shards", num_shards=3)
    assert predict(linear(), sharded, tmp_path / "shards").new_rows == 0
    with pytest.raises(ValueError, match="count through 3 shards"):
        predict(linear(), sharded, tmp_path / "shards", num_shards=4)


def test_rows_that_came_before_the_first_finished_batch_are_taken_back(engine, tmp_path, small_parts):
    def scaled(output, batch):
        return output * float((tmp_path / "scale").read_text())

    out, options = tmp_path / "out", {"key": "id", "batch_size": 4, "postprocess": scaled, "engine": engine}
    (tmp_path / "scale").write_text("1")
    predict(linear(), Stream(range(1, 20)), out, **options)
    before = contents(out)
    (tmp_path / "scale").write_text("-1")
    with pytest.raises(ValueError, match=r"'predictions' differs for keys such as 'r\d+'.*overwrite=True"):
        predict(linear(), Stream(range(60, 0, -1)), out, **options)
    assert contents(out) == before
    (tmp_path / "scale").write_text("1")
    assert predict(linear(), Stream(range(60, 0, -1)), out, **options).new_rows == 41


@pytest.mark.parametrize("name", ["notes.txt", "part-000000.parquet"])
def test_a_folder_that_is_not_ours_is_never_touched(name, tmp_path):
    (tmp_path / name).write_text("mine")
    for out, words in (tmp_path, "never overwritten"), (tmp_path / name, "cannot be written"):
        with pytest.raises(ValueError, match=words):
            predict(linear(), Numbers(), out, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_overwrite_keeps_the_old_rows_until_it_has_new_ones(tmp_path):
    predict(linear(), Numbers(), out := tmp_path / "out")
    before = snapshot(out)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        predict(nn.Linear(5, 1), Numbers(), out, overwrite=True)
    assert snapshot(out) == before
    with pytest.raises(ValueError, match="written by predict, not by export"):
        rts.export(Numbers(), out, engine="local")


@pytest.fixture(params=["disk", "s3"])
def out(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    return (
        str(tmp_path / "a b") if request.param == "disk" else request.getfixturevalue("s3").uri(tmp_path.name)
    )


def test_a_second_job_is_refused_while_the_first_lives(out):
    began, refused = threading.Event(), threading.Event()

    def waiting(output, batch):
        began.set()
        refused.wait(20)
        return output

    (first := threading.Thread(target=lambda: predict(linear(), Numbers(), out, postprocess=waiting))).start()
    began.wait(20)
    try:
        with pytest.raises(ValueError, match="Another job is writing"):
            predict(linear(), Numbers(), out)
    finally:
        refused.set()
        first.join()
    assert (
        predict(linear(), Numbers(), out, postprocess=waiting).new_rows,
        len(rts.ParquetDataset(out)),
    ) == (0, 50)


def test_a_killed_job_holds_its_folder_no_longer(out, small_parts):
    assert in_a_fork(lambda: (killed_after(2), predict(linear(), Numbers(), out, batch_size=10)))
    result = predict(linear(), Numbers(), out)
    assert column(result) == {n: [3.0 * n] for n in range(50)} and result.new_rows == 30
    assert "test:test" not in repr(result)


def test_parts_appear_by_the_clock_while_the_model_is_busy(tmp_path, monkeypatch):
    def slow(output, batch):
        deadline = time.monotonic() + 20
        while len(output) > 1 and batch[0][0, 0] == 10 and not list((tmp_path / "out").glob("part-*")):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return output

    assert predict(linear(), Numbers(20), tmp_path / "out", batch_size=10, postprocess=slow).files == 2
