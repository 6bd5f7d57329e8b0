"""Jobs that are killed at random steps end with each key once, and never show `_SUCCESS` early.

The tests that are marked `release` make 200 kills or more: 80 local, 100 of ranks, and 20 on Ray.
"""

import contextlib
import multiprocessing
import os
import random
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_torchsource._core.storage import locate
from ray_torchsource._store import lock
from ray_torchsource._store.place import Place
from tests._jobs.data import linear, predict
from tests._jobs.killing import at_step, kill
from tests._jobs.ranks.launching import FORK, KEYING, Fork, Rows, as_rank, counting, names, tripled

ALONE = [(0, 1)]
MOST_STEPS = {"local": 70, "ranks": 90, "ray": 24}


def widening(output, batch):
    """The ranks' parts get different schemas."""
    return {"predictions": output, "extra": [[0.5] * (1 + (y > 90)) if y > 45 else None for y in output]}


def stored(out):
    """Every row of every part, as any reader of Parquet sees them."""
    place = Place(*locate(out))
    parts = [name for name in place.listing() if name.startswith("part-")]
    table = pa.concat_tables(pq.read_table(pa.BufferReader(place.read_bytes(name))) for name in parts)
    return sorted(zip(table["key"].to_pylist(), table["predictions"].to_pylist(), strict=True))


class History:
    """One folder, whose data is edited between rounds. In each round, jobs go on until one completes it."""

    def __init__(self, seed, out):
        self.context = FORK
        self.ray_address = None
        self.rng = random.Random(seed)
        self.out = out
        self.values = counting(self.rng.randrange(20, 50))
        keying = list(KEYING.values())[seed % len(KEYING)]
        self.options = {"batch_size": 4, "postprocess": widening, "prune": True, **keying}
        self.kills = 0

    def edit(self):
        for key in self.rng.sample(sorted(self.values), 3):
            del self.values[key]
        for key in self.rng.sample(range(70), 10):
            self.values[key] = self.rng.randrange(60)

    def check_rows(self):
        assert stored(self.out) == sorted(tripled(self.values).items())

    def run_job(self, engine, rank, ranks, last_step):
        """In a fork. Whoever writes `_SUCCESS` first checks every row."""
        publish = Place.publish

        def checking(place, staged, name):
            if name == "_SUCCESS":
                self.check_rows()
            publish(place, staged, name)

        Place.publish = checking
        at_step(last_step, kill)
        if engine == "ray":
            os.environ["RAY_ADDRESS"] = self.ray_address
        with as_rank(rank, ranks) if engine == "ranks" else contextlib.nullcontext():
            options = {"engine": engine, "num_workers": None if engine == "ray" else 0, **self.options}
            return predict(linear(), Rows(self.values), self.out, **options).complete

    def run_together(self, engine, jobs, chance_of_a_kill):
        """`jobs` has each one's rank and number of ranks. Gives whether each completed, or None if killed."""
        forks = []
        for job in jobs:
            step = self.rng.randrange(MOST_STEPS[engine]) if self.rng.random() < chance_of_a_kill else None
            forks.append(Fork(partial(self.run_job, engine, *job, step), self.context))
        outcomes = [fork.outcome() for fork in forks]
        assert all(outcome in (True, False, None) for outcome in outcomes), outcomes
        self.kills += outcomes.count(None)
        if True in outcomes:
            assert "_SUCCESS" in names(self.out)
            self.check_rows()
        return outcomes

    def some_ranks(self):
        ranks = self.rng.randint(1, 4)
        return [(rank, ranks) for rank in range(ranks) if self.rng.random() < 0.8]

    def play_with_ranks(self):
        rng = self.rng
        for _ in range(rng.randint(1, 2)):  # Launches that lose ranks, and that may overlap.
            jobs = sorted({*self.some_ranks(), *(self.some_ranks() if rng.random() < 0.3 else ())})
            self.run_together("ranks", jobs, 0.7)
        if rng.random() < 0.2:
            self.run_together("local", ALONE, 0.8)

        # A launch whose ranks start in any order, a few at a time, and each again until it has ended.
        ranks = rng.randint(1, 4)
        waiting = [(rank, ranks) for rank in rng.sample(range(ranks), ranks)]
        while waiting:
            jobs = waiting[: rng.randint(1, 3)]
            outcomes = self.run_together("ranks", jobs, 0.4)
            killed = [job for job, outcome in zip(jobs, outcomes, strict=True) if outcome is None]
            waiting = waiting[len(jobs) :] + killed
        assert "_SUCCESS" in names(self.out)
        self.check_rows()
        self.edit()

    def play_locally(self):
        while self.run_together("local", ALONE, 1) != [True]:
            pass
        self.edit()


@pytest.fixture(params=["disk", "s3"])
def out(request, tmp_path, monkeypatch, small_parts):
    if request.param == "disk":
        return tmp_path / "out"
    monkeypatch.setattr(lock, "BEAT_SECONDS", 1.0)
    return request.getfixturevalue("s3").uri(f"kills/{tmp_path.name}")


def test_ranks_that_start_die_and_change_in_number(out):
    history = History(1, out)
    history.play_with_ranks()
    if not isinstance(out, str):
        history.play_with_ranks()
    assert history.kills


@pytest.mark.release
@pytest.mark.parametrize("seed", range(3))
def test_many_kills_of_ranks(seed, out):
    history = History(100 + seed, out)
    while history.kills < (9 if isinstance(out, str) else 25):
        history.play_with_ranks()


@pytest.mark.release
@pytest.mark.parametrize("seed", range(3))
def test_many_kills_of_local_jobs(seed, out):
    history = History(200 + seed, out)
    while history.kills < (4 if isinstance(out, str) else 23):
        history.play_locally()


@pytest.mark.release
@pytest.mark.parametrize("seed", range(2))
def test_kills_of_a_driver_on_ray_whose_job_any_engine_completes(seed, cluster, tmp_path):
    history = History(300 + seed, tmp_path / "out")
    history.ray_address = cluster.get_runtime_context().gcs_address
    # A process that holds Ray must not go on in a fork, so they come from one that has only imported it.
    history.context = multiprocessing.get_context("forkserver")
    history.context.set_forkserver_preload([__name__, "ray_torchsource._jobs.on_ray"])
    while history.kills < 5:
        history.run_together("ray", ALONE, 1)
        history.run_together("ray", ALONE, 1)
        assert history.run_together(history.rng.choice(["local", "ranks", "ray"]), ALONE, 0) == [True]
        history.edit()


@pytest.mark.release
def test_kills_of_workers_on_ray(cluster, tmp_path):
    fuses = tmp_path / "fuses"
    fuses.mkdir()
    for n in random.Random(0).sample(range(1, 50), 10):
        (fuses / str(3.0 * 4 * n)).touch()

    def dying(output, batch):
        with contextlib.suppress(FileNotFoundError):
            (fuses / str(output[0, 0].item())).unlink()
            kill()
        return output

    predict(linear(), Rows(counting(200)), tmp_path / "out", engine="ray", postprocess=dying, batch_size=4)
    assert stored(tmp_path / "out") == sorted(tripled(counting(200)).items()) and not list(fuses.iterdir())
