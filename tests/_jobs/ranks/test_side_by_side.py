"""Ranks that are alive at the same time, each in a process of its own."""

import subprocess
import sys
from functools import partial

import pandas as pd
import pytest
import torch

import ray_torchsource as rts
from ray_torchsource._store import lock
from ray_torchsource._store.shared_folder import SharedFolder
from tests._jobs.data import Numbers, column, linear, predict
from tests._jobs.ranks.launching import (
    FORK,
    Fork,
    Rows,
    before_first,
    counting,
    held_at_its_first_part,
    is_tidy,
    names,
    score,
    tripled,
)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.release)])
def out(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return tmp_path / "out"
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.5)
    return request.getfixturevalue("s3").uri(f"ranks/{tmp_path.name}")


def completes(*given, **options):
    return score(*given, **options).complete


def together(functions, method):
    """Each runs in a fork, and all call this method of the folder at the same moment."""
    barrier = FORK.Barrier(len(functions))

    def meeting(function):
        before_first(SharedFolder, method, partial(barrier.wait, 60))
        return function()

    return [fork.outcome() for fork in [Fork(partial(meeting, function)) for function in functions]]


@pytest.mark.parametrize(
    "method", ["turn_to_read", pytest.param("agree", marks=pytest.mark.release), "hand_in"]
)
def test_ranks_that_race_leave_one_record_and_one_of_them_completes(method, out):
    data = [{"x": torch.full((2,), float(n)), "text": "a" * (1 + 300 * (n >= 8))} for n in range(16)]
    outcomes = together([partial(completes, rank, 4, data, out) for rank in range(4)], method)
    result = rts.Result.from_folder(out)
    assert sorted(outcomes) == [False, False, False, True] and is_tidy(out)
    assert column(result) == tripled(counting(16))
    assert "text" not in result.to_arrow().column_names or not result.to_arrow()["text"].null_count


def test_of_ranks_that_race_with_two_models_one_is_refused(out):
    models = [linear(), linear((2.0, 2.0))]
    ranks = [partial(completes, rank, 2, Numbers(8), out, model) for rank, model in enumerate(models)]
    outcomes = together(ranks, "turn_to_read")
    outcomes.remove(False)
    assert "was made in another way" in outcomes[0] and rts.Result.from_folder(out).rows == 4


def test_while_a_rank_lives_only_ranks_that_agree_may_join(out):
    data = Rows(counting(12))
    with held_at_its_first_part(lambda: completes(0, 2, data, out)) as outcomes:
        with pytest.raises(ValueError, match=r'Another job is writing.*pass engine="ranks"'):
            predict(linear(), data, out)
        with pytest.raises(ValueError, match=r"Another process is writing to .* as rank 0 of 2"):
            score(0, 2, data, out)
        with pytest.raises(ValueError, match="the model's weights"):
            score(1, 2, data, out, linear((2.0, 2.0)))
        for other in Rows(counting(13)), Rows({n: n + 1 for n in range(12)}):
            with pytest.raises(ValueError, match="The ranks' datasets differ"):
                score(1, 2, other, out)
        assert not completes(1, 2, data, out)
    assert outcomes == [True] and column(rts.Result.from_folder(out)) == tripled(counting(12))


def test_a_rank_is_refused_while_another_engine_writes(out):
    job = held_at_its_first_part(lambda: predict(linear(), Numbers(), out, num_workers=0).complete)
    with job as outcomes, pytest.raises(ValueError, match="Another job is writing"):
        score(0, 2, Numbers(), out)
    assert outcomes == [True]


def test_the_straggler_of_one_launch_completes_what_another_has_scored(out):
    with held_at_its_first_part(lambda: completes(1, 5, Numbers(30), out)) as outcomes:
        assert [completes(rank, 2, Numbers(30), out) for rank in range(2)] == [False, False]
        assert "_SUCCESS" not in names(out)
    result = rts.Result.from_folder(out)
    assert outcomes == [True] and column(result) == tripled(counting(30)) and is_tidy(out)


@pytest.mark.release
def test_three_ranks_under_torchrun(tmp_path):
    (tmp_path / "score.py").write_text(
        """if True:
        import os, sys
        import ray_torchsource as rts
        from tests._jobs.data import Numbers, linear
        result = rts.predict(linear(), Numbers(300), sys.argv[1], engine="ranks")
        os.write(1, f"{result.new_rows},{result.complete}\\n".encode())
        """
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    printed = subprocess.check_output([*torchrun, tmp_path / "score.py", tmp_path / "out"], timeout=300)
    assert sorted(printed.decode().split()) == ["100,False", "100,False", "100,True"]
    table = pd.read_parquet(tmp_path / "out").sort_values("key")
    assert [row.tolist() for row in table["predictions"]] == [[3.0 * n] for n in range(300)]
