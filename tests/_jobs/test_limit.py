"""`limit=` does the first samples, and leaves a folder that nobody takes for the whole."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ray_torchsource as rts
from ray_torchsource._store.status import Status
from tests import examples
from tests._jobs.data import Numbers, Stream, column, linear, predict, read_by_all, sharded, snapshot

pytestmark = pytest.mark.usefixtures("no_workers")


def markers(out):
    return sorted(path.name for path in out.glob("_*"))


def tripled(numbers):
    return {n: [3.0 * n] for n in numbers}


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def endless():
    return Stream(itertools.count())


@pytest.mark.release_on_ray
def test_a_limit_does_the_first_samples_and_a_later_call_the_rest(engine, tmp_path):
    out = tmp_path / "out"
    data = Numbers(30, log=tmp_path / "log")
    first = predict(linear(), data, out, limit=7, engine=engine)
    assert (column(first), first.complete, markers(out)) == (tripled(range(7)), False, ["_LIMITED"])
    assert max(map(int, data.fetched())) == 6 and "not complete" in repr(first)
    rest = predict(linear(), data, out, engine=engine)
    assert (column(rest), rest.new_rows) == (tripled(range(30)), 23)
    assert (rest.complete, markers(out)) == (True, ["_SUCCESS"])


@pytest.mark.release_on_ray
@pytest.mark.parametrize("data", [endless, sharded])
def test_a_stream_ends_at_the_limit(data, engine, tmp_path):
    for limit, new_rows in (7, 7), (7, 0), (20, 13), (3, 0):
        result = rts.export(data, tmp_path, key="id", limit=limit, engine=engine)
        assert (result.new_rows, result.gone_rows, result.complete) == (new_rows, 0, False)


@pytest.mark.parametrize(("data", "limit"), [(Numbers(10), 10), (Stream(range(10)), 11)])
def test_a_limit_that_cuts_nothing_off_completes_the_folder(data, limit, tmp_path):
    assert predict(linear(), data, limit=limit).complete
    assert not predict(linear(), data, limit=9).complete
    assert predict(linear(), data, tmp_path, limit=limit).complete and markers(tmp_path) == ["_SUCCESS"]


def test_rows_past_the_limit_are_not_gone_and_only_a_change_unmarks_a_complete_folder(tmp_path):
    rows = [{"id": f"r{n}", "x": torch.full((2,), float(n))} for n in range(20)]
    predict(linear(), rows, tmp_path, key="id")
    before = snapshot(tmp_path)
    result = predict(linear(), rows, tmp_path, key="id", limit=5)
    assert (result.rows, result.gone_rows, result.complete) == (20, 0, True)
    assert snapshot(tmp_path) == before

    rows[2]["x"] = rows[11]["x"] = torch.zeros(2)
    result = predict(linear(), rows, tmp_path, key="id", limit=5)
    assert (result.rows, result.new_rows, result.gone_rows, markers(tmp_path)) == (20, 1, 0, ["_LIMITED"])
    assert predict(linear(), rows, tmp_path, key="id").new_rows == 1
    assert predict(linear(), rows[:15], tmp_path, key="id", limit=99).gone_rows == 5


def test_the_call_after_a_limited_one_compares_every_row(tmp_path):
    rows = [{"id": f"r{n}", "x": torch.full((2,), float(n))} for n in range(100)]
    predict(linear(), rows, tmp_path, key="id", limit=60, batch_size=2)
    rows[41]["x"] = torch.zeros(2)
    assert column(predict(linear(), rows, tmp_path, key="id"))["r41"] == [0.0]


@pytest.mark.parametrize("data", [list, Streamed])
def test_a_limit_counts_samples_and_not_their_chunks(data, tmp_path):
    def chunks(sample):
        return ({"n": n} for n in range(sample["length"]))

    samples = data([{"length": length} for length in (3, 0, 5000, 2, 1)])
    result = rts.export(samples, tmp_path, expand=chunks, limit=3, engine="local")
    assert (result.to_arrow()["key"].to_pylist(), result.complete) == ([0] * 3 + [2] * 5000, False)
    assert Status.of(tmp_path).progress.samples == 3
    assert rts.export(samples, tmp_path, expand=chunks, engine="local").new_rows == 3


def test_a_limit_counts_bad_samples_and_keeps_the_failures_past_it(tmp_path):
    predict(linear(), Numbers(30, bad=[1, 2, 20]), tmp_path, max_errors=3)
    result = predict(linear(), Numbers(30, bad=[2, 20]), tmp_path, max_errors=3, limit=5)
    assert (result.new_rows, list(result.failed)) == (1, [2])
    assert sorted(rts.Result.from_folder(tmp_path).failed) == [2, 20]


def test_every_reader_opens_a_limited_folder_and_ours_says_what_it_is(tmp_path, caplog):
    result = predict(linear(), Numbers(30), tmp_path / "out", limit=3)
    assert all([row["key"] for row in rows] == [0, 1, 2] for rows in read_by_all(tmp_path / "out").values())
    assert "since the job had a limit" in caplog.text
    assert column(predict(torch.nn.Identity(), result, inputs="predictions")) == tripled(range(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 5, "prune": True}, "every row past limit=5"),
        ({"limit": 0}, "1 or more"),
        ({"limit": 0.1}, "whole"),
    ],
)
def test_a_wrong_limit_is_refused(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        rts.export(Numbers(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@settings(max_examples=examples(10, release=150))
@given(
    is_stream=st.booleans(),
    calls=st.lists(
        st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=8), st.integers(1, 9)), max_size=4
    ),
)
def test_limited_calls_over_changing_data_touch_only_their_first_rows(is_stream, calls, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    expected = {}
    for values, limit in calls:
        rows = [{"id": n, "x": torch.full((2,), float(value))} for n, value in enumerate(values)]
        data = Streamed(rows) if is_stream else rows
        result = predict(linear(), data, out, key="id", limit=limit, batch_size=2)
        expected |= {n: [3.0 * value] for n, value in enumerate(values[:limit])}
        seen = rts.Result.from_folder(out)
        assert column(seen) == expected and (seen.rows, seen.complete) == (result.rows, result.complete)
        if limit > len(values) or (result.new_rows and limit < len(values)):
            assert result.complete == (limit > len(values))
