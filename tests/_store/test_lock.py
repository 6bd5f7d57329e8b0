"""One writer at a time, on any store, whatever becomes of the writer before."""

import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from pyarrow import fs

import ray_torchsource as rts
from ray_torchsource._core.storage import locate
from ray_torchsource._store import lock
from ray_torchsource._store.place import Place
from tests._jobs.data import Numbers, column, linear, predict
from tests._jobs.killing import at_step, kill
from tests._jobs.ranks.launching import (
    Fork,
    Gate,
    Rows,
    counting,
    held_at_its_first_part,
    is_tidy,
    tripled,
)

pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture
def other_machines(monkeypatch):
    """Only the folder shows who is alive, as between two machines that have mounted one bucket."""
    monkeypatch.setattr(lock, "_is_running_here", lambda writer: None)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)


@pytest.fixture
def no_times(monkeypatch):
    def listing(place, real=Place.listing):
        return {name: fs.FileInfo(info.path, info.type, size=info.size) for name, info in real(place).items()}

    monkeypatch.setattr(Place, "listing", listing)


@pytest.mark.parametrize("has_times", [pytest.param(True, marks=pytest.mark.release), False])
def test_a_job_on_another_machine_holds_the_folder_through_a_long_upload_until_it_is_killed(
    has_times, other_machines, tmp_path, request
):
    if not has_times:
        request.getfixturevalue("no_times")
    with held_at_its_first_part(lambda: predict(linear(), Numbers(), tmp_path) and kill()):
        time.sleep(12 * lock.BEAT_SECONDS)  # Longer than a silent job may be.
        with pytest.raises(ValueError, match="Another job is writing"):
            predict(linear(), Numbers(), tmp_path)
    assert Fork(lambda: (at_step(6, kill), predict(linear(), Numbers(60), tmp_path))).outcome() is None
    assert any(path.name.endswith("-job") for path in tmp_path.iterdir())
    assert column(predict(linear(), Numbers(60), tmp_path)) == tripled(counting(60)) and is_tidy(tmp_path)


def paused_job(step, gate, out, values, options):
    """It falls silent at a step, as a process that is stopped does."""

    def pause():
        with lock._BEATING:
            gate.stop_here()

    lock.BEAT_SECONDS = 1000
    at_step(step, pause)
    try:
        return predict(linear(), Rows(values), out, key="id", batch_size=4, **options).complete
    finally:
        gate.pass_by()


EVERY_STEP = pytest.param(1, marks=pytest.mark.release)


@pytest.mark.parametrize("stride", [19, EVERY_STEP])
@pytest.mark.parametrize("second", [pytest.param("overwrites", marks=pytest.mark.release), "keeps the rows"])
def test_a_job_that_is_paused_at_any_step_harms_no_row_of_the_job_that_takes_over(
    second, stride, other_machines, tmp_path, monkeypatch
):
    monkeypatch.setattr(lock, "_BEATS_TO_EXPIRE", 1)
    monkeypatch.setattr("ray_torchsource._jobs.writing.PART_BYTES", 1)
    monkeypatch.setattr("ray_torchsource._jobs.sizing._SMALL_BATCHES", 1)
    values = counting(12)
    edited = {n: n + 100 * (n == 5) for n in range(4, 12)}  # One part goes, and one is written again.
    model = linear((2.0, 2.0)) if second == "overwrites" else linear()
    expected = column(predict(model, Rows(values), key="id"))
    for step in itertools.count(stride // 2, stride):
        out = tmp_path / str(step)
        predict(linear(), Rows(values), out, key="id", batch_size=4)
        gate = Gate()
        first = Fork(partial(paused_job, step, gate, out, edited, {"prune": True}))
        if not gate.wait():
            assert first.outcome() is True and step > 20
            break
        try:
            predict(model, Rows(values), out, key="id", overwrite=second == "overwrites")
        finally:
            gate.open()
        outcome = first.outcome()
        found = column(rts.Result.from_folder(out))
        if outcome is True and found != expected:  # It had not yet claimed the folder, so it came second.
            assert step < 4 and found == tripled(edited)
        else:
            assert found == expected, (step, outcome)


def test_of_jobs_that_start_at_once_one_gets_the_folder(tmp_path):
    place = Place(*locate(tmp_path))
    barrier = threading.Barrier(8)

    def claim(_):
        with lock.leased(place) as lease:
            barrier.wait(60)
            rival = lease.claim(lock.JOB, rivals=lock.EVERY_ROLE)
            barrier.wait(60)
        return rival

    with ThreadPoolExecutor(8) as threads:
        for _ in range(10):
            assert list(threads.map(claim, range(8))).count(None) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [".lock", ".lock-0123456789abcdef0123456789abcdef"])
def test_what_a_killed_job_of_an_earlier_release_has_left_is_cleared(name, tmp_path):
    (tmp_path / name).touch()
    os.utime(tmp_path / name, (time.time() - 30,) * 2)
    (tmp_path / ".staged-0123456789abcdef0123456789abcdef").touch()
    assert predict(linear(), Numbers(), tmp_path).complete and is_tidy(tmp_path)


@pytest.mark.release
def test_a_job_needs_neither_fcntl_nor_lockf(tmp_path):
    script = """if True:
        import os, sys, torch
        sys.modules["fcntl"] = None
        del os.lockf
        import ray_torchsource as rts
        print(rts.export([{"n": 1}], sys.argv[1], engine="local", num_workers=0).rows)
    """
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "1\n"
