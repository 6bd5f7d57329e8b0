import collections
import contextlib
import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
import uuid

import pytest

import ray_torchsource as rts
from ray_torchsource._core import hangs
from ray_torchsource._ray import compat
from tests._ray.read.datasets import Calls, die_once, first_time
from tests._ray.read.faulty import KINDS, LENGTH, faulty_read
from tests._ray.read.local import column, read_pass


@pytest.mark.parametrize(
    "kind", [*(pytest.param(kind, marks=pytest.mark.release) for kind in KINDS[:2]), *KINDS[2:]]
)
def test_each_row_arrives_once_through_a_killed_worker(cluster, tmp_path, kind):
    rows = faulty_read(kind, lambda: die_once(tmp_path / "died")).take_all()
    assert (tmp_path / "died").exists()
    assert sorted(row["i"] for row in rows) == list(range(LENGTH))


def test_a_stream_that_replays_other_rows_fails_and_says_why(cluster, tmp_path):
    def drifting():
        offset = (tmp_path / "died").exists()
        for i in range(20_000):
            if i == 15_000:
                die_once(tmp_path / "died")
            yield {"i": i + offset, "padding": bytes(5000)}

    with pytest.raises(RuntimeError, match=r"replay differs at block 0, so rows would be lost or repeated"):
        rts.from_torch(drifting).materialize()


@pytest.mark.release
def test_each_row_arrives_once_through_a_removed_node(tmp_path):
    subprocess.run([sys.executable, "-m", "tests._ray.read.faulty", tmp_path], check=True)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert rows == {kind: list(range(LENGTH)) for kind in KINDS}


def fatal_at(bad):
    return lambda index: os.kill(os.getpid(), signal.SIGKILL) if index in bad else index


def test_a_sample_that_ends_its_process_is_named_and_skipped(cluster):
    monitor = rts.Monitor()
    data = rts.from_torch(lambda: Calls(4000, fatal_at({2777})), max_errors=1, monitor=monitor)
    assert [row["item"] for row in data.iter_rows()] == [i for i in range(4000) if i != 2777]
    assert monitor.skipped == [2777]


@pytest.mark.release
@pytest.mark.parametrize(
    ("factory", "options", "index"),
    [
        (lambda: Calls(4000, fatal_at({2777})), {}, 2777),
        (lambda: Calls(4000, fatal_at({2777})), {"io_threads": 8, "shuffle": True}, 2777),
        (lambda: Calls(4000, fatal_at({5})), {}, 5),
        (lambda: map(fatal_at({2777}), range(4000)), {}, 2777),
    ],
    ids=["map-style", "threads", "met in planning", "stream"],
)
def test_without_a_budget_it_fails_the_read(cluster, factory, options, index):
    with pytest.raises(rts.SampleError, match="ends the process every time") as caught:
        rts.from_torch(factory, **options).materialize()
    assert caught.value.index == index


class Died(BaseException):
    pass


def attempts_until_done(read, monkeypatch):
    """Runs a task as Ray does: again after each death, with the notes that the attempts before it left."""
    notes = {}
    monkeypatch.setattr(compat, "recall", notes.get)
    monkeypatch.setattr(compat, "note", notes.__setitem__)
    task = uuid.uuid4().hex
    for attempt in range(20):
        monkeypatch.setattr(compat, "task_attempt", lambda attempt=attempt: (task, attempt))
        with contextlib.suppress(Died):
            return column(read), attempt
    raise AssertionError("It would go on for ever.")


def dies_at(bad, times=math.inf):
    deaths = collections.Counter()

    def sample(index):
        if index in bad and deaths[index] < times:
            deaths[index] += 1
            raise Died
        return index

    return sample


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"io_threads": 4}])
def test_each_fatal_sample_is_found_and_one_that_dies_by_chance_is_kept(monkeypatch, options):
    fatal, unlucky = dies_at({2777, 2778, 3333}), dies_at({2777}, times=3)
    rows, _ = attempts_until_done(read_pass(lambda: Calls(4000, fatal), max_errors=3, **options), monkeypatch)
    assert rows == [i for i in range(4000) if i not in (2777, 2778, 3333)]
    assert attempts_until_done(read_pass(lambda: Calls(4000, unlucky), **options), monkeypatch) == (
        list(range(4000)),
        3,
    )


def test_a_fatal_sample_of_a_stream_and_a_fatal_factory_are_named(monkeypatch):
    with pytest.raises(rts.SampleError, match=r"sample 2777 .*ends the process every time"):
        attempts_until_done(read_pass(lambda: map(dies_at({2777}), range(4000))), monkeypatch)
    builds = itertools.count()
    with pytest.raises(RuntimeError, match="The dataset factory has ended its process 3 times"):
        attempts_until_done(read_pass(lambda: iter([dies_at(range(1, 99))(next(builds))])), monkeypatch)


@pytest.mark.parametrize("stream", [False, True])
def test_a_sample_that_hangs_is_named_in_the_log(monkeypatch, caplog, stream):
    def sample(index):
        while index == 2777 and not said() and time.monotonic() < deadline:
            time.sleep(0.02)
        return index

    def said():
        return [record.args for record in records if "Sample 2777" in str(record.args)]

    records, deadline = caplog.records, time.monotonic() + 60
    monkeypatch.setattr(hangs, "PATIENCE_SECONDS", 0.1)
    hangs.watch_for_hangs()
    read = read_pass(lambda: map(sample, range(4000)) if stream else Calls(4000, sample))
    assert column(read) == list(range(4000))
    assert re.search(
        r"Sample 2777 of .* has not returned for \d+ s\. It is at .*test_faults\.py", caplog.text
    )


def test_an_error_in_the_retry_of_a_users_own_stage_is_never_lost(cluster, tmp_path):
    def stage(batch):
        if (tmp_path / "died").exists() and first_time(tmp_path / "raised"):
            raise KeyError("only in the retry")
        for start in range(0, len(batch["item"]), 100):
            if batch["item"][start] >= 7800:
                die_once(tmp_path / "died")
            yield {"item": batch["item"][start : start + 100]}

    data = rts.from_torch(lambda: Calls(8000), override_num_blocks=1).map_batches(stage, batch_size=None)
    data.context.target_max_block_size = 700
    with pytest.raises(Exception, match="only in the retry"):
        data.materialize()
