"""Whatever the data, the call and the folder's history, a complete folder holds what a plain loop gives."""

import copy
import itertools
import os
import signal
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info

import ray_torchsource as rts
from ray_torchsource._jobs import sizing, writing
from ray_torchsource._store.place import Place
from tests import examples
from tests._jobs.data import column, contents, in_a_fork, predict

# A sample's number says where it fails.
BAD_IN_FETCH, BAD_IN_COLLATE, BAD_IN_MODEL, BAD_IN_POSTPROCESS = BAD = (101, 102, 103, 104)
MAX_ERRORS = 99


def sample_of(name, number):
    if number == BAD_IN_FETCH:
        raise OSError("cannot be read")
    return {
        "id": f"r{name}",
        "x": torch.full((1 + number % 4 * (number < 50),), float(number)),
        "number": number,
    }


class InMemory:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return sample_of(*self.rows[index])


class InAFile(InMemory):
    """It opens its file once."""

    def __init__(self, rows, path):
        super().__init__(rows)
        np.array(rows, np.int64).tofile(path)
        self.file = path.open("rb", buffering=0)

    def __getitem__(self, index):
        self.file.seek(16 * index)
        time.sleep(0.002 * (get_worker_info() is not None))
        return sample_of(*np.frombuffer(self.file.read(16), np.int64).tolist())


class Streamed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (None if number == BAD_IN_FETCH else sample_of(name, number) for name, number in self.rows)


def from_a_row(row):
    return sample_of(int(row["id"][1:]), int(row["number"]))


def dataset_of(kind, rows, folder):
    if kind == "file":
        return InAFile(rows, folder / "rows.bin")
    if kind == "parquet":
        table = pd.DataFrame({"id": [f"r{name}" for name, _ in rows], "number": [n for _, n in rows]})
        table.to_parquet(folder / "rows.parquet", row_group_size=5)
        return rts.ParquetDataset(folder / "rows.parquet", transform=from_a_row)
    return Streamed(rows) if kind == "stream" else InMemory(rows)


def padded(samples):
    if any(sample["number"] == BAD_IN_COLLATE for sample in samples):
        raise ValueError("cannot be collated")
    return {"x": pad_sequence([sample["x"] for sample in samples], batch_first=True)}


def sorting(samples):
    samples.sort(key=lambda sample: -len(sample["x"]))
    return padded(samples)


def masking(samples):
    batch = padded(samples)
    return {**batch, "attention_mask": batch["x"] > 0}


def doubling(samples):
    batch = padded([{**sample, "x": sample["x"].mul_(2)} for sample in samples])
    return {"x": batch["x"] / 2}


COLLATORS = [None, padded, sorting, masking, doubling, lambda samples: padded(samples[::-1])]


class Net(nn.Module):
    """Padding with zeros changes no output. It writes to its input, and draws unless it is in eval mode."""

    def __init__(self, kind, scale):
        super().__init__()
        self.layer, self.dropout = nn.Linear(1, 2), nn.Dropout()
        self.layer.weight.data = torch.tensor([[1.0], [0.5]])
        self.layer.bias.data.zero_()
        self.high = scale  # Only rare samples show it.
        if kind == "pruned":
            prune.identity(self.layer, "weight")
        if kind == "hooked":
            self.layer.register_forward_hook(lambda layer, inputs, output: output + 1)

    def forward(self, x, attention_mask=None):
        if (x.sub_(200) == BAD_IN_MODEL - 200).any():
            raise IndexError("cannot be scored")
        total = x.add_(200).sum(1, keepdim=True)
        return self.dropout(self.layer(torch.where(x[:, :1] > 90, self.high * total, total)))


def checked(output, batch):
    if (batch["x"] == BAD_IN_POSTPROCESS).any():
        raise KeyError("cannot be postprocessed")
    return output


POSTPROCESSES = [None, checked, lambda output, batch: output.squeeze(), lambda output, batch: list(output)]
NAMINGS = {
    "index": {},
    "field": {"key": "id"},
    "fields": {"key": "id", "stamp": "number"},
    "function": {"key": lambda data, index: f"r{data.rows[index][0]}"},
    "functions": {
        "key": lambda data, index: f"r{data.rows[index][0]}",
        "stamp": lambda data, index: data.rows[index][1],
    },
}


def loop(model, collate_fn, postprocess, name, number):
    """One sample's output, or None if it is bad."""
    try:
        sample = sample_of(name, number)
        batch = collate_fn([sample]) if collate_fn else {"x": sample["x"][None]}
        with torch.no_grad():
            output = model.eval()(**batch)
        return (postprocess(output, batch) if postprocess is checked else output)[0].tolist()
    except (OSError, ValueError, IndexError, KeyError):
        return None


def killed_at(step, call):
    """Runs the call in a process that is killed before or after one of its writes, if it makes so many."""

    def dying(function):
        def run(*given, **options):
            for is_after in False, True:
                result = function(*given, **options) if is_after else None
                if next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
            return result

        return run

    def run():
        for name in "publish", "delete", "touch":
            setattr(Place, name, dying(getattr(Place, name)))
        try:
            call()
        except (ValueError, rts.SampleError):
            return

    steps = itertools.count()
    assert in_a_fork(run) in (0, -signal.SIGKILL)


@dataclass
class History:
    """Today's data, and all that the folder may still hold of other days'."""

    rows: list
    scale: float = 1.0
    has_changed: bool = False  # In another way than by appending.
    is_in_an_update: bool = False  # Some run has completed the folder.
    names: itertools.count = field(default_factory=lambda: itertools.count(1000))
    stored: dict = field(default_factory=dict)  # After the last complete run.
    possible: dict = field(default_factory=dict)  # For each key, what a killed run may have stored.

    def change(self, kind, at, number):
        at %= len(self.rows)
        self.has_changed |= kind != "append"
        name = next(self.names)
        if kind == "edit":
            self.rows[at] = self.rows[at][0], number
        elif kind == "insert":
            self.rows.insert(at, (name, number))
        elif kind == "append":
            self.rows.append((name, number))
        elif kind == "remove" and len(self.rows) > 1:
            del self.rows[at]


NUMBERS = st.integers(1, 99) | st.integers(1, 99) | st.sampled_from(BAD)
CHANGES = st.tuples(
    st.sampled_from(["edit", "edit", "insert", "append", "remove"]), st.integers(0, 40), NUMBERS
)
RUNS = st.fixed_dictionaries(
    {
        "changes": st.lists(CHANGES, max_size=3),
        "killed": st.none() | st.integers(0, 14),
        "prune": st.booleans(),
        "other_model": st.sampled_from([False] * 4 + [True]),
        "batch_size": st.sampled_from([None, 1, 2, 3, 8]),
        "num_workers": st.sampled_from([0, 0, 2]),
    }
)


def history_of(*runs, kind="memory", naming="field", numbers=range(50, 62)):
    usual = {
        "changes": [],
        "killed": None,
        "prune": False,
        "other_model": False,
        "batch_size": 3,
        "num_workers": 0,
    }
    call = {"collate_fn": None, "model_kind": "plain", "postprocess": None}
    return example(
        kind=kind, naming=naming, numbers=list(numbers), runs=[usual | run for run in runs], **call
    )


EDITS = [("edit", at, 70 + at) for at in (4, 6, 9, 10)]
FAR_EDITS = [("edit", at, 99) for at in (10, 11, 12, 31, 37, 43)]  # None is at an even step through the data.


# Random draws seldom reach these: updates that are killed halfway, and a refusal after rows were added.
@history_of({}, {"changes": EDITS, "killed": 7}, {}, naming="function")
@history_of({}, {"changes": FAR_EDITS, "killed": 3}, {}, naming="function", numbers=range(50, 99))
@history_of({}, {"changes": EDITS, "killed": 9}, {}, naming="function")
@history_of(
    {},
    {"changes": [("edit", 0, 70), ("edit", 9, 70)]},
    kind="stream",
    naming="index",
    numbers=[103, *range(50, 61)],
)
@history_of({"num_workers": 2}, {}, kind="file", numbers=range(50, 90))
@settings(max_examples=examples(20, release=100))
@given(
    kind=st.sampled_from(["memory", "file", "parquet", "stream"]),
    naming=st.sampled_from(list(NAMINGS)),
    collate_fn=st.sampled_from(COLLATORS),
    model_kind=st.sampled_from(["plain", "pruned", "hooked"]),
    postprocess=st.sampled_from(POSTPROCESSES),
    numbers=st.lists(NUMBERS, min_size=6, max_size=30),
    runs=st.lists(RUNS, min_size=2, max_size=5),
)
def test_a_complete_folder_equals_the_loop(kind, naming, collate_fn, model_kind, postprocess, numbers, runs):
    if kind in ("parquet", "stream") and naming.startswith("function"):
        naming = "field"
    history = History(list(enumerate(numbers)))
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "PART_BYTES", 1)
        patch.setattr(sizing, "_SMALL_BATCHES", 1)
        folder = Path(name)
        for run in runs:
            for change in run["changes"]:
                history.change(*change)
            has_rows = any(pd.read_parquet(part).size for part in folder.glob("out/part-*"))
            scale = history.scale + (run["other_model"] and has_rows)
            model, data = Net(model_kind, scale), dataset_of(kind, list(history.rows), folder)
            options = {name: run[name] for name in ("prune", "batch_size", "num_workers")} | NAMINGS[naming]
            options |= {"collate_fn": collate_fn, "postprocess": postprocess, "max_errors": MAX_ERRORS}
            call = partial(predict, model, data, folder / "out", inputs=None, keep=[], **options)
            if collate_fn is None:
                call = partial(call, inputs="x")
            today = {
                index if naming == "index" else f"r{row[0]}": loop(
                    Net(model_kind, scale), collate_fn, postprocess, *row
                )
                for index, row in enumerate(history.rows)
            }
            if run["killed"] is None:
                check_a_run(call, history, today, folder / "out", is_other_model=scale != history.scale)
            else:
                killed_at(run["killed"], call)
                for key, output in today.items() if scale == history.scale else ():
                    history.possible.setdefault(key, []).append(output)
            assert all(layer.training for layer in model.modules())
            torch.testing.assert_close(
                model.state_dict(), Net(model_kind, scale).state_dict(), rtol=0, atol=0
            )
            assert getattr(data, "rows", history.rows) == history.rows
            if kind == "file":
                data.file.close()


def visible(out):
    """A killed run's lock and staged files are no part of what a folder holds."""
    files = contents(out) if out.exists() else {}
    return {name: content for name, content in files.items() if not name.startswith((".lock", ".staged"))}


def check_a_run(call, history, today, out, *, is_other_model):
    before = visible(out)
    earlier = copy.deepcopy(history.possible)
    for key, output in history.stored.items():
        earlier.setdefault(key, []).append(output)
    try:
        result = call()
        if not history.is_in_an_update and any("call it once more" in note for note in result.notes):
            # As the manual says, a killed job goes on without looking at the rows that it has.
            before = visible(out)
            for key, output in today.items():
                earlier.setdefault(key, []).append(output)
                history.possible.setdefault(key, []).append(output)
            history.stored = {}
            result = call()
    except rts.SampleError as error:
        assert "No row is good" in str(error) and not any(today.values())
        assert visible(out) == before
        return
    except ValueError as error:
        if is_other_model:
            assert "This differs: the model" in str(error)
        else:
            assert "as its keys, and the data has changed" in str(error)
            assert "key" not in call.keywords and history.has_changed
        assert visible(out) == before
        return

    assert not is_other_model
    found = column(result) if result.rows else {}
    good = {key: output for key, output in today.items() if output is not None}
    assert {key: found.get(key) for key in good} == good
    assert len(result.failed) == len(today) - len(good)
    # A sample that cannot be fetched does not show its key, so its row counts as gone.
    others = {key: output for key, output in found.items() if key not in good}
    assert not others.keys() & result.failed.keys()
    if call.keywords["prune"]:
        assert not others
    else:
        assert all(output in earlier[key] for key, output in others.items())
        if not history.possible:
            assert others.keys() >= history.stored.keys() - today.keys()
    if "key" not in call.keywords:  # An index may be that of other data, so its row is never replaced.
        assert (
            all(history.stored.get(key, output) == output for key, output in found.items())
            or history.possible
        )
    history.stored, history.possible, history.is_in_an_update = found, {}, True
