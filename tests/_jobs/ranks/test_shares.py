"""Ranks that run one after the other end with the local engine's rows, and each does only its share."""

import json
import os
import shutil
from collections import Counter

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner

import ray_torchsource as rts
from ray_torchsource._jobs.local.engine import LocalEngine
from ray_torchsource.cli import main
from tests import SAMPLES, kinds
from tests._jobs.data import Numbers, Stream, column, linear, predict, read_by_all, sharded, snapshot
from tests._jobs.ranks.launching import (
    KEYING,
    Rows,
    as_rank,
    counting,
    id_of,
    is_tidy,
    launch,
    names,
    score,
    tripled,
)

keyings = pytest.mark.parametrize("keying", KEYING.values(), ids=KEYING)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def slurm(monkeypatch):
    """Runs a whole array of SLURM, whose tasks know that they belong together."""

    def run(job_id, tasks, data, out, only=None, **options):
        monkeypatch.setenv("SLURM_ARRAY_JOB_ID", job_id)
        monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", str(tasks))
        for task in only or range(tasks):
            monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
            yield predict(linear(), data, out, engine="ranks", num_workers=0, **options)

    return run


@keyings
def test_each_rank_fetches_its_share_and_the_last_completes_the_folder(keying, out, tmp_path):
    data = Rows(counting(90), tmp_path / "log")
    for rank in 2, 0, 1:
        assert not (out / "_SUCCESS").exists()
        result = score(rank, 3, data, out, **keying)
        share = set(range(30 * rank, 30 * rank + 30))
        assert share <= set(map(int, data.fetched())) <= share | {0, 44, 89}
        assert (result.new_rows, result.complete) == (30, rank == 1)
    assert column(result) == tripled(counting(90)) and result.rows == 90 and is_tidy(out)
    assert predict(linear(), data, out, num_workers=0, **keying).new_rows == 0


@keyings
def test_what_eight_ranks_have_left_is_divided_evenly_among_three(keying, out):
    data = Rows(counting(96))
    for rank in 0, 1:
        score(rank, 8, data, out, **keying)
    results = launch(3, data, out, **keying)
    assert [(result.new_rows, result.complete) for result in results] == [
        (24, False),
        (24, False),
        (24, True),
    ]
    assert column(results[-1]) == tripled(counting(96)) and is_tidy(out)


def test_a_second_array_of_the_same_size_divides_what_is_left_anew(out, slurm):
    next(slurm("1", 2, Numbers(40), out))
    assert [result.new_rows for result in slurm("2", 2, Numbers(40), out)] == [10, 10] and is_tidy(out)


@pytest.mark.release_on_ray
def test_another_engine_finishes_what_ranks_began(engine, out):
    score(1, 4, Numbers(40), out)
    result = predict(linear(), Numbers(40), out, engine=engine)
    assert (result.new_rows, column(result)) == (30, tripled(counting(40))) and is_tidy(out)


def test_batches_are_those_of_the_plain_loop(out):
    def first_of_the_batch(output, batch):
        return output[:1].expand(len(output), 1)

    results = launch(3, Numbers(50), out, batch_size=8, postprocess=first_of_the_batch)
    assert column(results[-1]) == {n: [3.0 * (n - n % 8)] for n in range(50)}


@keyings
@pytest.mark.parametrize("prune", [pytest.param(False, marks=pytest.mark.release), True])
def test_an_update_replaces_adds_and_prunes_only_at_its_end(keying, prune, out, slurm, tmp_path):
    predict(linear(), Rows(counting(60)), out, num_workers=0, batch_size=4, **keying)
    values = {n: n for n in range(5, 66)} | {7: 100, 31: 101, 50: None}
    data = Rows(values, tmp_path / "log")
    options = {"prune": prune, "max_errors": 1, "batch_size": 4, "retries": 0, **keying}
    for rank, result in enumerate(slurm("1", 3, data, out, **options)):
        assert result.complete == (out / "_SUCCESS").exists() == (rank == 2)
        assert (0 in column(result)) == (rank < 2 or not prune)
        assert len(set(data.fetched())) <= 32
    # A sample that cannot be fetched cannot tell its key either, so its row counts as gone.
    gone = counting(5) | ({50: 50} if keying["key"] == "id" else {})
    assert column(result) == tripled(values | ({} if prune else gone)) and is_tidy(out)
    assert (result.gone_rows + result.pruned_rows, len(result.failed)) == (len(gone), 1)
    assert len(pd.read_parquet(out)) == result.rows and len(rts.Result.from_folder(out).failed) == 1


def test_a_launch_that_finds_nothing_to_do_leaves_the_folder_as_it_is(out):
    keying = KEYING["fetched"]
    launch(2, Rows(counting(20)), out, **keying)
    before = snapshot(out)
    first = score(0, 2, Rows(counting(20)), out, **keying)
    assert not first.complete and (out / "_SUCCESS").exists()
    assert all(len(rows) == 20 for rows in read_by_all(out).values())
    assert score(1, 2, Rows(counting(20)), out, **keying).complete and snapshot(out) == before


def test_a_rank_without_work_still_takes_away_a_stale_success(out):
    launch(2, Rows(counting(20)), out, key=id_of)
    assert score(1, 2, Rows(counting(21)), out, key=id_of).new_rows == 0
    assert "_SUCCESS" not in names(out)


@keyings
@pytest.mark.parametrize("order", [(2, 0, 1), pytest.param((1, 2, 0), marks=pytest.mark.release)])
def test_reports_of_an_earlier_launch_never_vouch_for_changed_samples(keying, order, out):
    values = counting(30)
    predict(linear(), Rows(values), out, num_workers=0, **keying)
    values |= {3: 103, 25: 125}
    for rank in 0, 1:
        score(rank, 3, Rows(values), out, **keying)
    values |= {4: 104, 12: 112}
    for rank in order:
        result = score(rank, 3, Rows(values), out, **keying)
        if "_SUCCESS" in names(out):
            assert column(result) == tripled(values)
    assert "_SUCCESS" in names(out)


def test_a_limit_marks_the_folder_as_limited_and_a_later_launch_does_the_rest(out):
    results = launch(3, Numbers(30), out, limit=12)
    assert [result.new_rows for result in results] == [4, 4, 4] and not results[-1].complete
    assert {"_LIMITED", "_SUCCESS"} & names(out) == {"_LIMITED"}
    results = launch(3, Numbers(30), out)
    assert [result.new_rows for result in results] == [6, 6, 6] and is_tidy(out)


def test_a_rank_may_begin_the_whole_job_before_another_has_begun_the_trial(out):
    for rank in 0, 1:
        score(rank, 2, Numbers(30), out, limit=12)
        result = score(rank, 2, Numbers(30), out)
    assert result.complete and column(result) == tripled(counting(30)) and is_tidy(out)


def test_max_errors_counts_the_failures_of_all_ranks_and_a_later_launch_tries_them_again(out, slurm):
    ranks = slurm("1", 3, Numbers(30, bad=[1, 11, 28]), out, retries=0, max_errors=2)
    assert [list(next(ranks).failed) for _ in range(2)] == [[1], [11]]
    assert list(rts.Result.from_folder(out).failed) == [1, 11]
    with pytest.raises(rts.SampleError, match=r"3 samples have failed on all ranks(.|\n)*max_errors=2"):
        next(ranks)
    assert "_SUCCESS" not in names(out)
    result = score(0, 3, Numbers(30, bad=[28]), out, retries=0, max_errors=2)
    assert (result.complete, result.rows, list(result.failed)) == (True, 29, [28])
    assert launch(3, Numbers(30), out)[-1].rows == 30 and not rts.Result.from_folder(out).failed


def test_a_change_that_one_rank_finds_in_a_first_run_has_every_share_compared(out):
    for rank in 0, 1:
        score(rank, 3, Rows(counting(30)), out, key=id_of)
    values = counting(30) | {n: 100 + n for n in [*range(1, 10), 17]}
    score(0, 3, Rows(values), out, key=id_of)
    assert column(score(2, 3, Rows(values), out, key=id_of)) == tripled(values) and is_tidy(out)


def test_a_share_may_fail_whole_but_not_the_job(out, tmp_path):
    options = {"retries": 0, "max_errors": 500}
    assert launch(2, Numbers(240, bad=range(120)), out, **options)[-1].rows == 120
    with pytest.raises(rts.SampleError, match="No row is good"):
        launch(2, Numbers(6, bad=range(6)), tmp_path / "bad", **options)


@pytest.mark.parametrize("length", [0, 2])
def test_there_may_be_more_ranks_than_samples(length, out):
    results = launch(4, Numbers(length), out)
    assert [result.complete for result in results] == [False, False, False, True]
    assert len(pd.read_parquet(out)) == length and is_tidy(out)


def test_expanded_samples_are_replaced_whole(out):
    def as_many_as_its_value(sample):
        return [{"x": sample["x"]}] * int(sample["x"][0])

    for values in {n: n % 4 for n in range(12)}, {n: n % 3 for n in range(14)}:
        result = launch(3, Rows(values), out, key=id_of, expand=as_many_as_its_value)[-1]
        assert Counter(pd.read_parquet(out)["key"]) == +Counter(values) and result.complete


@pytest.mark.parametrize("key", [None, pytest.param("id", marks=pytest.mark.release)])
def test_each_shard_of_a_stream_is_read_by_one_rank(key, out):
    expected = column(predict(linear(), sharded, key=key, num_workers=0))
    results = launch(4, sharded, out, key=key)
    assert [result.new_rows for result in results] == [15] * 4 and column(results[-1]) == expected
    results = launch(3, sharded, out, key=key)
    assert [result.new_rows for result in results] == [0] * 3 and results[-1].complete and is_tidy(out)


def test_a_stream_that_cannot_be_split_or_has_a_limit_is_read_by_rank_0(out, tmp_path, caplog):
    assert [result.new_rows for result in launch(2, Stream(range(9)), out)] == [9, 0] and is_tidy(out)
    assert "the others of the 2 stay idle. It is not split, since nothing shows" in caplog.text
    results = launch(2, sharded, tmp_path / "trial", limit=7)
    assert [result.new_rows for result in results] == [7, 0] and "_LIMITED" in names(tmp_path / "trial")


def test_each_tar_shard_is_read_by_one_rank(out, tmp_path):
    data = rts.TarDataset(kinds.write_files(tmp_path) / "{0..3}.tar")
    readers = {}
    for rank in range(3):
        with as_rank(rank, 3):
            result = rts.export(data, out, engine="ranks", shuffle=True, num_workers=0)
        for key in result.to_arrow()["key"].to_pylist():
            readers.setdefault(key, rank)
    by_shard = {(key.split("/")[0], rank) for key, rank in readers.items()}
    assert len(readers) == kinds.N and sorted(rank for _, rank in by_shard) == [0, 0, 1, 2]


def hugging_face(folder):
    import datasets

    return datasets.Dataset.from_dict({"n": range(kinds.N)}).to_iterable_dataset(num_shards=4)


def test_a_web_dataset_that_would_split_itself_by_rank_is_refused(out, tmp_path):
    with as_rank(0, 2), pytest.raises(ValueError, match='Pass sharding="worker_info"'):
        rts.export(kinds.web_dataset(kinds.write_files(tmp_path)), out, engine="ranks", sharding="none")


@pytest.mark.parametrize("kind", [kinds.web_dataset, hugging_face, kinds.datapipe, kinds.parquet])
def test_every_kind_of_stream_gives_each_sample_once(kind, out, tmp_path):
    options = {"sharding": "worker_info"} if kind is kinds.web_dataset else {}
    kinds.write_files(tmp_path)
    for rank in range(2):
        with as_rank(rank, 2):
            result = rts.export(kind(tmp_path), out, engine="ranks", num_workers=0, **options)
        assert result.new_rows == kinds.N // 2
    rows = result.to_arrow().drop_columns("key").to_pylist()
    assert sorted(kinds.numbers(rows)) == list(range(kinds.N)) and result.complete


def test_parts_whose_columns_differ_between_ranks_end_in_one_schema(out):
    def widening(output, batch):
        return {"y": output, "extra": [[0.5] * int(y) if y > 12 else None for y in output]}

    data = [{"x": torch.full((2,), float(n)), "text": "a" * (1 + 100 * n)} for n in range(9)]
    launch(3, data, out, postprocess=widening)
    assert len({pq.read_schema(part).remove_metadata() for part in out.glob("part-*")}) == 1
    table = pq.read_table(out).sort_by("key")
    assert table["text"].to_pylist() == [sample["text"] for sample in data]
    assert table["extra"].to_pylist() == [None] * 5 + [[0.5] * 3 * n for n in range(5, 9)]


def test_a_rank_whose_column_has_another_type_adds_nothing(out):
    data = [{"value": 1}, {"value": "one"}]
    with as_rank(0, 2):
        rts.export(data, out, engine="ranks", num_workers=0)
    with as_rank(1, 2), pytest.raises(ValueError, match="a folder has one schema"):
        rts.export(data, out, engine="ranks", num_workers=0)
    assert pd.read_parquet(out)["value"].tolist() == [1]


def test_a_key_that_two_ranks_have_fetched_is_an_error_on_any_engine(out):
    data = [{"id": n - 21 * (n == 28), "x": torch.ones(2)} for n in range(40)]
    with pytest.raises(ValueError, match="Two samples have the key 7"):
        launch(2, data, out, key="id")
    with pytest.raises(ValueError, match="Two samples have the key 7"):
        predict(linear(), data, out, key="id", num_workers=0)
    assert "_SUCCESS" not in names(out)


def test_a_key_that_two_ranks_have_read_from_a_stream_is_an_error(out):
    def overlapping(shard_index, num_shards):
        return Stream([*range(10 * shard_index, 10 * shard_index + 9), 99])

    with pytest.raises(ValueError, match="Two samples have the key 'r99'"):
        launch(2, overlapping, out, key="id", num_shards=2)
    assert "_SUCCESS" not in names(out)


def test_a_sample_that_has_moved_to_another_share_is_no_repeated_key(out):
    score(0, 2, Rows(counting(40)), out, key="id")
    order = list(range(40))
    order[7], order[28] = 28, 7
    result = score(1, 2, Rows({n: n for n in order}), out, key="id")
    assert column(result) == tripled(counting(40)) and is_tidy(out)


def test_a_share_without_a_finished_batch_still_notices_another_helper(out, tmp_path):
    def scaled(output, batch):
        return output * float((tmp_path / "scale").read_text())

    (tmp_path / "scale").write_text("1")
    predict(linear(), Numbers(4), out, postprocess=scaled, num_workers=0)
    before = {path.name for path in out.glob("part-*")}
    (tmp_path / "scale").write_text("2")
    with pytest.raises(ValueError, match="holds other rows than this call gives"):
        score(3, 4, Numbers(40), out, postprocess=scaled)
    assert {path.name for path in out.glob("part-*")} == before


def test_what_ranks_refuse(out):
    with pytest.raises(ValueError, match="refuses overwrite=True"):
        score(0, 2, Numbers(), out, overwrite=True)
    with pytest.raises(ValueError, match="needs out"):
        score(0, 2, Numbers(), None)
    with pytest.raises(ValueError, match="RANK='2' and WORLD_SIZE='2' name no rank"):
        score(2, 2, Numbers(), out)
    assert not out.exists()
    score(0, 2, Numbers(), out)
    with pytest.raises(ValueError, match=r"the model's weights.*delete this one before the ranks start"):
        score(1, 2, Numbers(), out, linear((5.0, 5.0)))


@pytest.mark.parametrize("keying", [{}, *KEYING.values()], ids=["indices", *KEYING])
def test_a_task_of_an_array_whose_dataset_differs_is_refused(keying, out, slurm):
    next(slurm("7", 2, Rows(counting(20)), out, **keying))
    backwards = Rows(dict(reversed(counting(20).items())))
    with pytest.raises(ValueError, match="The ranks' datasets differ: rank 1 of 2"):
        next(slurm("7", 2, backwards, out, only=[1], **keying))


def test_a_stream_that_each_rank_has_split_already_is_refused(out, slurm):
    next(slurm("7", 2, Stream(range(0, 20, 2)), out))
    with pytest.raises(ValueError, match="Give every rank the whole dataset"):
        next(slurm("7", 2, Stream(range(1, 20, 2)), out, only=[1]))


def test_samples_that_differ_at_each_fetch_are_no_other_dataset(out, slurm):
    class Noisy(Numbers):
        def __getitem__(self, index):
            return torch.tensor([float(index), 0.0]), int.from_bytes(os.urandom(4))

    assert list(slurm("7", 2, Noisy(20), out))[-1].complete


def test_a_rank_takes_its_part_of_the_cores_and_gives_it_back(out, monkeypatch):
    for module in "local", "ranks":
        monkeypatch.setattr(f"ray_torchsource._jobs.{module}.engine.cores", lambda: 4)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    seen = set()
    read = LocalEngine.read

    def noting(self, preparer):
        seen.add((self._workers.count, torch.get_num_threads()))
        return read(self, preparer)

    monkeypatch.setattr(LocalEngine, "read", noting)
    threads = torch.get_num_threads()
    assert score(0, 1, Numbers(), out, num_workers=None).complete
    assert seen == {(1, 1)} and torch.get_num_threads() == threads


def test_the_command_runs_ranks_and_status_shows_who_is_missing(out, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text("\n".join(["n", *map(str, range(12))]))

    def command(*words):
        result = CliRunner().invoke(main, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return result.output

    def export(rank):
        with as_rank(rank, 3):
            return command("export", table, out, "--engine", "ranks", "--num-workers", 0)

    assert "The share of rank 1 of 3 is done" in export(1)
    assert "1 of 3 done, and not yet 0, 2" in command("status", out)
    found = json.loads(command("status", out, "--json"))
    assert (found["state"], found["ranks"], found["rows"]) == ("waiting", {"count": 3, "done": [1]}, 4)
    assert (found["progress"]["samples"], found["progress"]["total"]) == (4, 12)
    export(0)
    assert "share" not in export(2)
    found = json.loads(command("status", out, "--json"))
    assert (found["state"], found["ranks"], found["progress"]["new_rows"]) == ("complete", None, 12)


def test_the_sample_of_a_folder_that_waits_for_a_rank_is_completed(out):
    shutil.copytree(SAMPLES / "folder-v2-ranks", out)
    with as_rank(1, 2):
        result = rts.export([{"n": n} for n in range(6)], out, engine="ranks", num_workers=0)
    assert (result.complete, result.new_rows, column(result, "n")) == (True, 3, counting(6))
