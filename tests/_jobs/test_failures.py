"""Bad samples, dead workers, Ctrl-C and a full disk."""

import errno
import json
import os
import resource
import signal

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import ray_torchsource as rts
from tests._jobs.data import Numbers, Photos, Shade, Stream, column, in_a_fork, linear, predict, write_photo

TRIPLED = {n: [3.0 * n] for n in range(50)}


def recorded_failures(out):
    return json.loads(pq.read_metadata(out / ".job.parquet").metadata[b"ray_torchsource.record"])["failed"]


def test_a_bad_file_is_named_by_its_key_saved_with_its_reason_and_tried_again(engine, tmp_path):
    root, out = tmp_path / "photos", tmp_path / "out"
    expected = {write_photo(root, n): n for n in range(12)}
    (root / "a/0000.png").write_bytes(b"no photo")
    with pytest.raises(
        rts.SampleError, match=r"(?s)the key 'a/0000.png'.*UnidentifiedImageError.*max_errors"
    ):
        predict(Shade(), Photos(root), out, engine=engine)
    result = predict(Shade(), Photos(root), out, engine=engine, max_errors=1)
    assert (result.rows, list(result.failed)) == (11, ["a/0000.png"])
    assert recorded_failures(out) == [{"key": "a/0000.png", "reason": result.failed["a/0000.png"]}]
    write_photo(root, 0)
    result = predict(Shade(), Photos(root), out)
    assert (column(result), result.new_rows, recorded_failures(out)) == (expected, 1, [])


def test_an_image_that_is_opened_but_cut_off_is_a_bad_sample(engine, tmp_path):
    paths = [tmp_path / write_photo(tmp_path, n) for n in range(6)]
    paths[4].write_bytes(paths[4].read_bytes()[:45])

    class Opening(Numbers):
        def __getitem__(self, index):
            return {"x": torch.full((2,), float(index)), "photo": Image.open(paths[index])}

    result = predict(linear(), Opening(6), engine=engine, inputs="x", max_errors=1)
    assert (sorted(column(result)), list(result.failed)) == ([0, 1, 2, 3, 5], [4])


def test_a_replaced_file_that_fails_loses_its_outdated_row(tmp_path):
    keys = [write_photo(tmp_path / "in", n) for n in range(4)]
    predict(Shade(), Photos(tmp_path / "in"), tmp_path / "out")
    (tmp_path / "in" / keys[1]).write_bytes(b"")
    result = predict(Shade(), Photos(tmp_path / "in"), tmp_path / "out", max_errors=1)
    assert (set(column(result)), list(result.failed)) == ({*keys} - {keys[1]}, [keys[1]])


@pytest.mark.parametrize(
    ("engine", "options"),
    [("local", {}), ("local", {"io_threads": 4}), pytest.param("ray", {}, marks=pytest.mark.release)],
    indirect=["engine"],
)
def test_a_sample_that_kills_its_worker_is_named_and_skipped(engine, options):
    with pytest.raises(rts.SampleError, match=r"the key 'n31'.*ends the process"):
        predict(linear(), Numbers(fatal=[31]), key=lambda _, n: f"n{n}", engine=engine, **options)
    result = predict(
        linear(), Numbers(fatal=[0, 31], bad=[32]), max_errors=3, batch_size=4, engine=engine, **options
    )
    assert list(result.failed) == [0, 31, 32]
    assert column(result) == {n: row for n, row in TRIPLED.items() if n not in result.failed}


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_worker_that_is_killed_once_costs_no_row(kind, tmp_path):
    def collate(samples):
        x = torch.stack([sample[0] if kind == "indexed" else sample["x"] for sample in samples])
        if len(x) > 1 and x[0, 0] > 30 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    result = predict(
        linear(), Numbers() if kind == "indexed" else Stream(range(50)), collate_fn=collate, batch_size=2
    )
    assert column(result) == TRIPLED and (tmp_path / "killed").exists()


def test_a_collate_fn_that_always_kills_its_worker_ends_the_job():
    with pytest.raises(RuntimeError, match="died 4 times in a row"):
        predict(linear(), Numbers(), collate_fn=lambda _: os._exit(1))


def test_a_none_is_a_bad_sample_and_a_retry_can_mend_one(tmp_path):
    class Flaky(Numbers):
        def __getitem__(self, index):
            if index == 20 and not (tmp_path / "tried").exists():
                (tmp_path / "tried").touch()
                raise TimeoutError
            return None if index == 30 else super().__getitem__(index)

    assert list(predict(linear(), Flaky(), retries=1, max_errors=1).failed) == [30]


def test_ctrl_c_keeps_every_scored_row(tmp_path, request):
    # A shell starts its background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupting(output, batch):
        if batch[0][0, 0] == 30 and not (tmp_path / "interrupted").exists():
            (tmp_path / "interrupted").touch()
            signal.raise_signal(signal.SIGINT)
        return output

    with pytest.raises(KeyboardInterrupt):
        predict(linear(), Numbers(), tmp_path / "out", batch_size=10, postprocess=interrupting)
    assert list(pd.read_parquet(tmp_path / "out")["key"]) == list(range(30))
    result = predict(linear(), Numbers(), tmp_path / "out", postprocess=interrupting)
    assert (column(result), result.new_rows) == (TRIPLED, 20)


def test_a_full_disk_keeps_the_finished_parts(tmp_path, small_parts):
    def growing(output, batch):
        return {
            "y": output,
            "blob": [os.urandom(50_000) if n >= 90 and len(output) > 1 else b"" for n in output],
        }

    def on_a_small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(OSError, match="finished parts are kept") as raised:
            predict(linear(), Numbers(), tmp_path / "out", batch_size=10, postprocess=growing)
        assert raised.value.errno == errno.EFBIG

    assert in_a_fork(on_a_small_disk) == 0
    assert sorted(path.name[:6] for path in (tmp_path / "out").iterdir()) == [".job.p", *["part-0"] * 3]
    result = predict(linear(), Numbers(), tmp_path / "out", postprocess=growing)
    assert (column(result, "y"), result.new_rows) == (TRIPLED, 20)


@pytest.mark.parametrize("model", [torch.nn.Conv2d(3, 1, 1), torch.nn.Linear(4, 1), v2.Normalize([0], [1])])
def test_a_model_that_refuses_uint8_pixels_is_told_how_to_convert_them(model):
    with pytest.raises(rts.SampleError, match=r"v2\.ToDtype"):
        predict(model, [torch.zeros(3, 4, 4, dtype=torch.uint8)], num_workers=0)
