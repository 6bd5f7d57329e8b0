"""Jobs whose workers are spawned, as on macOS. Each new worker takes seconds, so most are for a release."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ray_torchsource as rts
from devtools.loopback import ROOT
from ray_torchsource._core import spawning
from ray_torchsource._core.thread_pools import pooled_libraries
from ray_torchsource._datasets.tables.frames import frame_as_dataset
from tests._jobs.data import Numbers, Stream

# It has no guard. It sets things in a module of its own and in torch, after it has imported them.
SCRIPT = """
import collections, json, multiprocessing, os, random, sys
import torch
import ray_torchsource as rts
import helpers

multiprocessing.set_start_method(sys.argv[1])
helpers.SCALE = 3
helpers.Base.offset = 1000
torch.set_default_dtype(torch.float64)
Pair = collections.namedtuple("Pair", "x y")

def check_the_start_method():
    if multiprocessing.parent_process():
        assert hasattr(sys.modules["__main__"], "__file__") == (sys.argv[1] == "fork")

def dataset():
    class Local(helpers.Base):
        def __getitem__(self, index):
            check_the_start_method()
            return Pair(torch.rand(2) + self.transform(index), helpers.scaled(index) + self.offset)

    return Local(lambda index: index * random.random())

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        check_the_start_method()
        for number in range(40):
            yield Pair(torch.rand(2) + number, helpers.scaled(number))

def call(model, batch):
    assert type(batch) is Pair
    return {"out": batch.x.sum(1) + batch.y}

data = dataset() if sys.argv[2] == "map" else Stream()
collate = lambda samples: torch.utils.data.default_collate(samples)
options = {"num_workers": 2, "seed": 1, "device": "cpu", "engine": "local"}
result = rts.predict(torch.nn.Identity(), data, call=call, collate_fn=collate, **options)
print(json.dumps(result.to_pandas().sort_values("key")[["key", "out"]].values.tolist()))
"""
HELPERS = """
SCALE = 1

def scaled(number):
    return SCALE * number

class Base:
    offset = 0

    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 40
"""


POOLS = {
    "polars": """
import polars as pl
frame = pl.DataFrame({"n": range(200_000)})
def total(index):
    return frame.group_by(pl.col("n") % 20).len().height * index
""",
    "numba": """
import numba
@numba.njit(parallel=True)
def total(index):
    found = 0
    for _ in numba.prange(20):
        found += index
    return found
""",
}
USES_A_POOL = """
import ray_torchsource as rts

class Totals:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {"total": total(index)}

total(1)
print(rts.export(Totals(), "out", num_workers=1, engine="local").to_pandas()["total"].tolist())
"""


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, script, *arguments], cwd=script.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not re.search("without workers|Traceback|leaked", done.stderr), done.stderr
    return done.stdout


@pytest.fixture
def spawned(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")


def exported(data, tmp_path, **options):
    return rts.export(data, tmp_path / "out", engine="local", **options).to_pandas()


@pytest.mark.release
@pytest.mark.parametrize(("method", "kind"), [("spawn", "map"), ("forkserver", "stream")])
def test_a_script_without_a_guard_gets_the_rows_of_forked_workers(tmp_path, method, kind):
    (tmp_path / "helpers.py").write_text(HELPERS)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    rows = json.loads(run(script, method, kind))
    assert rows == json.loads(run(script, "fork", kind))
    assert len(rows) == 40 and rows[-1][1] > 3 * 39 + 1000 * (kind == "map")


@pytest.mark.release
def test_the_readmes_script_runs_with_spawned_workers(tmp_path):
    from benchmarks.workloads import write_jpegs

    write_jpegs(tmp_path / "photos", 12)
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    start = "import multiprocessing; multiprocessing.set_start_method('spawn')\n"
    (script := tmp_path / "script.py").write_text(start + code.replace("pretrained=True", "pretrained=False"))
    run(script)
    assert len(rts.Result.from_folder(tmp_path / "scores").to_pandas()) == 12


@pytest.mark.release
@pytest.mark.parametrize("library", POOLS)
def test_a_library_whose_threads_have_started_is_not_used_in_a_fork(tmp_path, library):
    (script := tmp_path / "script.py").write_text(POOLS[library] + USES_A_POOL)
    assert json.loads(run(script)) == [0, 20, 40, 60, 80]


def test_only_the_libraries_that_a_dataset_or_a_function_uses_count():
    import polars as pl

    def imports(sample):
        import polars.selectors  # noqa: F401

    holds = Numbers()
    holds.frame = pl.DataFrame({"n": [1]})
    names = eval("lambda path: pl.read_csv(path)", {"pl": pl})
    assert pooled_libraries(holds) == pooled_libraries(imports) == pooled_libraries(names) == {"polars"}
    assert pooled_libraries(Numbers(), None, frame_as_dataset(holds.frame)) == set()


def test_a_spawned_worker_reads_a_local_class_with_a_lambda(spawned, tmp_path, caplog):
    noted = lambda row: {**row, "has_script": hasattr(sys.modules["__main__"], "__file__")}  # noqa: E731

    class Local(Stream):
        def __iter__(self):
            return map(noted, super().__iter__())

    rows = exported(Local(range(30)), tmp_path, num_workers=1)
    assert list(rows["id"]) == [f"r{number}" for number in range(30)]
    assert not rows["has_script"].any() and not caplog.text


@pytest.mark.release
def test_a_sample_that_ends_a_spawned_worker_is_skipped_while_others_are_expanded(spawned, tmp_path):
    data = Numbers(12, fatal=[7])
    rows = exported(data, tmp_path, num_workers=1, max_errors=1, expand=lambda sample: [sample] * 2)
    assert list(rows["key"]) == [key for key in range(12) if key != 7 for _ in range(2)]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: threading.Lock(), "cannot pickle '_thread.lock'"),
        (lambda path: path.open(), "holds the open file"),
        (lambda path: np.memmap(path, mode="r"), "holds over 1 MiB"),
        (lambda path: torch.zeros(2**20), "holds over 1 MiB"),
        (lambda path: [os.urandom(2**10) for _ in range(2**11)], "holds over 1 MiB"),
    ],
    ids=["a lock", "a text file", "a mapped file", "a tensor", "many values"],
)
@pytest.mark.parametrize("kind", [Numbers, Stream])
def test_what_cannot_be_sent_is_fetched_here(spawned, monkeypatch, tmp_path, caplog, kind, make, cause):
    monkeypatch.setattr(spawning, "_MOST_BYTES", 2**20)
    (path := tmp_path / "text").write_text("a" * 2**21)
    data = Numbers(20) if kind is Numbers else Stream(range(20))
    data.held = make(path)
    assert list(exported(data, tmp_path, num_workers=2)["key"]) == list(range(20))
    assert caplog.text.count(cause) == 1


def test_what_cannot_be_sent_is_refused_if_it_has_a_worker_init_fn(spawned, tmp_path):
    data = Numbers()
    data.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"Numbers cannot be sent.*lock.*worker_init_fn needs a worker"):
        exported(DataLoader(data, num_workers=1, worker_init_fn=print), tmp_path)


@pytest.mark.release
def test_what_a_worker_cannot_load_is_fetched_here(spawned, tmp_path, caplog):
    class Unloadable(Numbers):
        def __setstate__(self, state):
            raise OSError("only here")

    assert len(exported(Unloadable(20), tmp_path, num_workers=2)) == 20
    assert "ended as it loaded them" in caplog.text


@pytest.mark.release
def test_views_of_a_tensor_are_sent_once_and_the_users_stays_private(spawned, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(spawning, "_MOST_BYTES", 2**22)
    table = torch.rand(64, 2**12)
    rows = exported([{"x": row} for row in table], tmp_path, num_workers=1)
    np.testing.assert_array_equal(np.stack(rows["x"]), table)
    assert not table.is_shared() and not caplog.text
