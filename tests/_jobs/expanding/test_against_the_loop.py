"""Whatever the documents, the call and the folder's history, each has the rows of a plain loop, or none."""

import itertools
import os
import signal
import tempfile
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ray_torchsource as rts
from ray_torchsource._jobs import scoring, sizing, writing
from ray_torchsource._jobs.expanding import pieces
from tests import examples
from tests._jobs.data import in_a_fork, predict
from tests._jobs.expanding.data import (
    BAD,
    Doubles,
    Streamed,
    by_the_loop,
    chunks_of,
    documents,
    masked,
    outputs_in,
    padded,
    with_rows,
)
from tests._jobs.test_against_the_loop import killed_at

GOOD = st.lists(st.integers(0, 99), max_size=5) | st.integers(6, 60).map(lambda count: list(range(count)))
NUMBERS = GOOD | GOOD | GOOD | st.builds(lambda a, bad, b: [*a, bad, *b], GOOD, st.sampled_from(BAD), GOOD)
NAMES = st.sampled_from("abcdefghij")
RUNS = st.fixed_dictionaries(
    {
        "changes": st.dictionaries(NAMES, st.none() | NUMBERS, max_size=4),  # None removes the document.
        "killed": st.none() | st.none() | st.integers(0, 14),
        "prune": st.booleans(),
        "batch_size": st.sampled_from([None, 1, 3, 8]),
        "num_workers": st.sampled_from([0, 0, 2]),
    }
)
NAMINGS = {
    "field": {"key": "id"},
    "fields": {"key": "id", "stamp": "numbers"},
    "functions": {"key": lambda data, at: data[at]["id"], "stamp": lambda data, at: data[at]["numbers"]},
}
USUAL_RUN = {"changes": {}, "killed": None, "prune": False, "batch_size": 3, "num_workers": 0}


def small_steps(patch):
    """Every segment is one batch, every sample a part, and all rows that wait are on disk."""
    patch.setattr(writing, "PART_BYTES", 1)
    patch.setattr(sizing, "_SMALL_BATCHES", 1)
    patch.setattr(sizing, "_SORTED_BATCHES", 4)
    patch.setattr(pieces, "_MOST_HELD_BYTES", 0)


def check_each_part_has_whole_samples(out, versions):
    """As any reader sees the folder, even an unfinished one."""
    for part in out.glob("part-*"):
        for key, outputs in outputs_in(pq.read_table(part)).items():
            assert outputs in versions[key]


@example(
    holder=list,
    naming="functions",
    collate_fn=padded,
    is_cut_up=False,
    first={"a": [1, 2, 3, 4, 5], "b": [6], "c": [7, 8]},
    runs=[USUAL_RUN, USUAL_RUN | {"changes": {"a": [9, 9], "b": []}, "killed": 7}, USUAL_RUN],
)
@settings(max_examples=examples(5, release=100))
@given(
    holder=st.sampled_from([list, list, Streamed]),
    naming=st.sampled_from(list(NAMINGS)),
    collate_fn=st.sampled_from([None, padded, masked]),
    is_cut_up=st.booleans(),
    first=st.dictionaries(NAMES, NUMBERS, min_size=3),
    runs=st.lists(RUNS, min_size=2, max_size=4),
)
def test_a_folder_equals_the_loop(holder, naming, collate_fn, is_cut_up, first, runs):
    if holder is Streamed and naming == "functions":
        naming = "fields"
    numbers = {"always good": [1], **first}
    versions = {}  # For each key, all outputs that it has ever had.
    stored = {}  # After the last run, unless that was killed.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        small_steps(patch)
        if is_cut_up:  # The scorer passes a segment on in several parts.
            patch.setattr(scoring, "OUTPUT_BYTES", 1)
        out = Path(folder)
        for run in runs:
            numbers = {name: own for name, own in (numbers | run["changes"]).items() if own is not None}
            today = by_the_loop(documents(**numbers))
            for key, outputs in today.items():
                versions.setdefault(key, []).append(outputs)
            options = {name: run[name] for name in ("prune", "batch_size", "num_workers")} | NAMINGS[naming]
            options |= {"expand": chunks_of, "collate_fn": collate_fn, "keep": "note", "max_errors": 99}
            call = partial(predict, Doubles(), holder(documents(**numbers)), out, **options)
            if collate_fn is None:
                call = partial(call, inputs="x")
            if run["killed"] is not None:
                killed_at(run["killed"], call)
                check_each_part_has_whole_samples(out, versions)
                stored = None
                continue

            result = call()
            if any("call it once more" in note for note in result.notes):
                result = call()
            found = outputs_in(pq.read_table(out))
            assert {key: own for key, own in found.items() if key in numbers} == with_rows(today)
            assert result.failed.keys() == numbers.keys() - today.keys()
            gone = {key: own for key, own in found.items() if key not in numbers}
            assert (result.rows, result.gone_rows) == (rows_of(found), rows_of(gone))
            if run["prune"]:
                assert not gone
            elif stored is not None:
                assert gone == {key: own for key, own in stored.items() if key not in numbers}
            if stored is not None:
                assert result.new_rows == rows_of(
                    {k: own for k, own in today.items() if stored.get(k) != own}
                )
            stored = found


def rows_of(outputs):
    return sum(map(len, outputs.values()))


def test_a_job_that_is_killed_inside_a_long_sample_has_none_of_its_rows(tmp_path):
    samples = documents(a=range(20), b=[], c=range(400), d=range(9))
    out = tmp_path / "out"
    score = partial(predict, Doubles(), samples, out, key="id", collate_fn=padded, batch_size=4, version="v1")

    def dying(document):
        for number, chunk in enumerate(chunks_of(document)):
            if number == 300:
                os.kill(os.getpid(), signal.SIGKILL)
            yield chunk

    def first_run():
        small_steps(pytest.MonkeyPatch())
        add = writing.Writer.add
        writing.Writer.add = lambda writer, ref: add(writer, ref._replace(urgent=True))
        score(expand=dying, num_workers=0)

    assert in_a_fork(first_run) == -signal.SIGKILL
    assert outputs_in(pq.read_table(out)) == by_the_loop(samples[:1])
    result = score(expand=chunks_of)
    assert list(outputs_in(result.to_arrow()).items()) == list(with_rows(by_the_loop(samples)).items())
    assert result.new_rows == 409


def test_an_update_that_is_killed_at_any_step_shows_old_rows_or_new(tmp_path):
    def score(out, **numbers):
        options = {"key": "id", "expand": chunks_of, "collate_fn": padded, "num_workers": 0}
        return predict(Doubles(), documents(**numbers), out, **options)

    for step in itertools.count(1, 2):
        out = tmp_path / str(step)
        score(out, a=range(5), b=[7], c=[8])
        update = partial(score, out, a=[3, 4], b=[], c=[8])
        killed_at(step, update)
        seen = rts.Result.from_folder(out)
        found = outputs_in(seen.to_arrow())
        assert found in ({"a": [0, 2, 4, 6, 8], "b": [14], "c": [16]}, {"a": [6, 8], "c": [16]})
        assert seen.rows == rows_of(found)
        assert outputs_in(update().to_arrow()) == {"a": [6, 8], "c": [16]}
        if seen.complete and seen.rows == 3:
            break
