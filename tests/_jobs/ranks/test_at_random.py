"""Ranks that start, die and change in number at random end with each key once, and no early `_SUCCESS`."""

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
from tests._jobs.ranks.launching import KEYING, Fork, Rows, counting, names, score, tripled

MOST_STEPS = 90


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
    """One folder, whose data is edited between rounds. In each round, launches go on until one completes."""

    def __init__(self, seed, out):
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

    def run_job(self, rank, ranks, last_step):
        """In a fork. Whoever writes `_SUCCESS` first checks every row."""
        publish = Place.publish

        def checking(place, staged, name):
            if name == "_SUCCESS":
                self.check_rows()
            publish(place, staged, name)

        Place.publish = checking
        at_step(last_step, kill)
        if ranks is None:
            return predict(linear(), Rows(self.values), self.out, num_workers=0, **self.options).complete
        return score(rank, ranks, Rows(self.values), self.out, **self.options).complete

    def run_together(self, jobs, chance_of_a_kill):
        """`jobs` has each one's rank and number of ranks. Gives whether each completed, or None if killed."""
        steps = [
            self.rng.randrange(MOST_STEPS) if self.rng.random() < chance_of_a_kill else None for _ in jobs
        ]
        forks = [Fork(partial(self.run_job, *job, step)) for job, step in zip(jobs, steps, strict=True)]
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

    def play_round(self):
        rng = self.rng
        for _ in range(rng.randint(1, 2)):  # Launches that lose ranks, and that may overlap.
            jobs = sorted({*self.some_ranks(), *(self.some_ranks() if rng.random() < 0.3 else ())})
            self.run_together([(0, None)] if rng.random() < 0.15 else jobs, 0.7)

        # A launch whose ranks start in any order, a few at a time, and each again until it has ended.
        ranks = rng.randint(1, 4)
        waiting = [(rank, ranks) for rank in rng.sample(range(ranks), ranks)]
        while waiting:
            jobs = waiting[: rng.randint(1, 3)]
            outcomes = self.run_together(jobs, 0.4)
            killed = [job for job, outcome in zip(jobs, outcomes, strict=True) if outcome is None]
            waiting = waiting[len(jobs) :] + killed
        assert "_SUCCESS" in names(self.out)
        self.check_rows()

    def play(self, rounds):
        for _ in range(rounds):
            self.play_round()
            self.edit()


@pytest.fixture(params=["disk", "s3"])
def out(request, tmp_path, monkeypatch, small_parts):
    if request.param == "disk":
        return tmp_path / "out"
    monkeypatch.setattr(lock, "BEAT_SECONDS", 1.0)
    return request.getfixturevalue("s3").uri(f"at-random/{tmp_path.name}")


def test_a_short_history(out):
    history = History(1, out)
    history.play(1 if isinstance(out, str) else 2)
    assert history.kills


@pytest.mark.release
@pytest.mark.parametrize("seed", range(3))
def test_a_long_history(seed, out):
    history = History(100 + seed, out)
    while history.kills < (10 if isinstance(out, str) else 30):
        history.play(1)
