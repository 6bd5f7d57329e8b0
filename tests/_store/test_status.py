"""`Result.from_folder` and the command `status` show a folder as it is, and leave it so."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import ray_torchsource as rts
from ray_torchsource._core.storage import locate
from ray_torchsource._jobs import progress, sizing, writing
from ray_torchsource._store import lock
from ray_torchsource._store import status as status_module
from ray_torchsource._store.place import Place
from ray_torchsource.cli import main
from tests._jobs.data import Numbers, column, in_a_fork, linear, predict, snapshot

SAMPLES = Path(__file__).parents[1] / "samples"
pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture
def a_note_for_each_batch(monkeypatch):
    monkeypatch.setattr(writing, "PART_BYTES", 1)
    monkeypatch.setattr(sizing, "_SMALL_BATCHES", 1)
    monkeypatch.setattr(progress.ProgressMeter, "is_due", True)


def status(out, *flags, exit_code=0):
    result = CliRunner().invoke(main, ["status", str(out), *flags])
    assert result.exit_code == exit_code, result.output
    return result.output


def fields(out):
    return json.loads(status(out, "--json"))


def at_row_20(out, action):
    """A `postprocess` that acts once the rows before that one are in the folder, with their note."""

    def postprocess(output, batch):
        if output[0, 0] == 3 * 20:
            while ((fields(out)["progress"] or {}).get("samples")) != 20:
                time.sleep(0.01)
            action()
        return output

    return postprocess


@pytest.mark.parametrize(
    ("name", "rows", "failed"),
    [("folder-v1", 19, ["n7"]), ("folder-v1-write-parquet", 12, []), ("folder-v2", 19, ["n7"])],
)
def test_a_folder_without_a_note_opens_unchanged(name, rows, failed, tmp_path):
    out = shutil.copytree(SAMPLES / name, tmp_path / "out")
    before = snapshot(out)
    result = rts.Result.from_folder(out)
    assert (result.rows, len(result.to_pandas()), list(result.failed)) == (rows, rows, failed)
    assert (result.complete, result.new_rows) == (True, 0)
    assert "no timings" in str(result.report()) and "<table>" in result._repr_html_()
    assert (fields(out)["state"], fields(out)["progress"]) == ("complete", None)
    assert snapshot(out) == before


def test_the_sample_of_a_note_is_read():
    found = fields(SAMPLES / "folder-v2-progress")
    assert (found["state"], found["rows"], found["failed"][0]["key"]) == ("limited", 19, 7)
    assert [found["progress"][name] for name in ("samples", "total", "new_rows")] == [20, 20, 19]
    assert found["progress"]["samples_per_second"] == 20 / found["progress"]["seconds"]


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_running_job_is_shown_and_keeps_its_lock(where, a_note_for_each_batch, tmp_path, request):
    out = tmp_path if where == "disk" else request.getfixturevalue("s3").uri("status/running")
    seen = []

    def look():
        seen.extend([fields(out), status(out), column(rts.Result.from_folder(out))])
        if where == "disk":  # Another process finds the lock held, after this one has looked at it.
            seen.append(in_a_fork(lambda: os._exit(7 * lock.is_held(place))))

    place = Place(*locate(out))
    options = {"postprocess": at_row_20(out, look), "batch_size": 10, "version": "1"}
    result = predict(linear(), Numbers(40), out, **options)
    found, text, rows, *held = seen
    assert (found["state"], found["complete"], found["rows"]) == ("running", False, 20)
    assert "20 of 40 samples" in text and "to go" in text and "test:test" not in text
    assert rows == {n: [3.0 * n] for n in range(20)} and held == [7] * (where == "disk")
    again = rts.Result.from_folder(out)
    assert (again.out, again.rows, again.new_rows, again.files) == (result.out, 40, 40, result.files)
    assert again.complete and again.to_arrow() == result.to_arrow()


def test_a_killed_job_is_told_from_one_that_an_error_stopped(a_note_for_each_batch, tmp_path):
    kill = at_row_20(tmp_path, lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert in_a_fork(
        lambda: predict(linear(), Numbers(), tmp_path, postprocess=kill, batch_size=10, version="1")
    )
    before = snapshot(tmp_path)
    assert (fields(tmp_path)["state"], fields(tmp_path)["rows"]) == ("killed", 20)
    assert not rts.Result.from_folder(tmp_path).complete and snapshot(tmp_path) == before
    with pytest.raises(rts.SampleError):
        predict(linear(), Numbers(bad=[45]), tmp_path, batch_size=10, version="1")
    assert fields(tmp_path)["state"] == "stopped"


def as_many_as_its_value(sample):
    return [{"x": sample["x"]}] * int(sample["x"][0])


@pytest.mark.parametrize("expand", [None, as_many_as_its_value])
def test_a_killed_update_shows_only_the_later_rows_of_a_key(expand, a_note_for_each_batch, tmp_path):
    def score(values, out=tmp_path):
        rows = [{"id": n, "x": torch.full((2,), value)} for n, value in enumerate(values)]
        return predict(linear(), rows, out, key="id", batch_size=10, expand=expand)

    def killed_as_it_ends():
        Place.restage = Place.delete = lambda self, name, *_: name.startswith("part") and os._exit(9)
        score(edited)

    edited = [0.0] * 5 + [3.0] * 10 + [2.0] * 15
    score([2.0] * 30)
    (tmp_path / "_SUCCESS").unlink()
    assert in_a_fork(killed_as_it_ends) == 9
    result = rts.Result.from_folder(tmp_path)
    expected = score(edited, None).to_arrow()
    assert (
        result.rows == len(expected) and result.to_arrow().sort_by("key").to_pylist() == expected.to_pylist()
    )


def test_a_part_that_is_rewritten_during_the_look_loses_no_row(tmp_path, monkeypatch):
    def score(values):
        rows = [{"id": n, "x": torch.full((2,), value)} for n, value in enumerate(values)]
        return predict(linear(), rows, tmp_path, key="id")

    score([1.0, 1.0, 1.0])
    (first,) = tmp_path.glob("part-*")
    unsettled = first.read_bytes()
    result = score([2.0, 1.0, 1.0])
    settled = first.read_bytes()
    first.write_bytes(unsettled)
    (tmp_path / "_SUCCESS").unlink()

    def and_then_the_job_settles(*given, replaced_rows=status_module._replaced_rows):
        rows = replaced_rows(*given)
        if rows:
            first.write_bytes(settled)
        return rows

    monkeypatch.setattr(status_module, "_replaced_rows", and_then_the_job_settles)
    assert column(result) == {0: [6.0], 1: [3.0], 2: [3.0]}


def test_a_lease_counts_while_it_is_renewed_whatever_our_clock_says(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    lease = tmp_path / ".lock-0"
    lease.touch()

    def renewed(seconds_ago):
        os.utime(lease, (time.time() - seconds_ago,) * 2)

    renewed(-60)
    assert (fields(tmp_path)["state"], fields(tmp_path)["rows"]) == ("running", 0)
    renewed(60)
    assert fields(tmp_path)["state"] == "killed"
    monkeypatch.setattr(time, "sleep", lambda _: renewed(59))
    assert fields(tmp_path)["state"] == "running"


def test_a_part_that_goes_during_the_look_is_no_error(a_note_for_each_batch, tmp_path, monkeypatch):
    predict(linear(), Numbers(20), tmp_path, batch_size=10)
    first = min(tmp_path.glob("part-*"))
    real_open = Place.open
    monkeypatch.setattr(Place, "open", lambda *given: first.unlink(missing_ok=True) or real_open(*given))
    assert rts.Result.from_folder(tmp_path).rows == 10


def test_keys_and_reasons_stay_text(tmp_path):
    class Odd(Numbers):
        def __getitem__(self, index):
            if index:
                raise OSError("\x1b[2Jcleared\rFailed    0")
            return super().__getitem__(index)

    predict(linear(), Odd(26), tmp_path, key=lambda _, n: f"é\x1b[31m\n{{{n}}}%s", max_errors=25)
    text = status(tmp_path)
    assert r"'é\x1b[31m\n{1}%s': OSError: \x1b[2Jcleared" in text and "and 5 more" in text
    assert all(line.isprintable() for line in text.split("\n"))
    assert [failure["key"] for failure in fields(tmp_path)["failed"]][-1] == "é\x1b[31m\n{25}%s"


def test_what_is_no_jobs_folder_is_a_wrong_argument(tmp_path):
    (tmp_path / "a.txt").touch()
    assert "does not exist" in status(tmp_path / "none", exit_code=2)
    assert "is a file" in status(tmp_path / "a.txt", exit_code=2)
    assert "no job has stored rows" in status(tmp_path, exit_code=2)
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_the_command_and_from_folder_import_neither_torch_nor_ray():
    script = """if True:
        import sys, ray_torchsource.cli
        ray_torchsource.cli.main(["status", sys.argv[1]], standalone_mode=False)
        ray_torchsource.Result.from_folder(sys.argv[1]).to_arrow()
        print({"ray", "torch"} & set(sys.modules))
    """
    printed = subprocess.check_output([sys.executable, "-c", script, SAMPLES / "folder-v2"], text=True)
    assert "19 in 1 file" in printed and printed.endswith("set()\n")
