"""Scoring on Ray's logical GPUs. Each test has its own cluster, in a process of its own."""

import logging
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch

import ray_torchsource as rts
from devtools.loopback import ROOT

pytestmark = pytest.mark.release
MIB_OF_FLOATS = 2**18


def wait_for_files(folder, count):
    deadline = time.monotonic() + 120
    while len(os.listdir(folder)) < count:
        assert time.monotonic() < deadline, f"{folder} has only {os.listdir(folder)}."
        time.sleep(0.02)


class Together(torch.nn.Module):
    """It scores nothing until so many processes have a batch each."""

    def __init__(self, folder, count):
        super().__init__()
        folder.mkdir()
        self.folder = folder
        self.count = count

    def forward(self, x):
        import ray

        (self.folder / str(os.getpid())).touch()
        wait_for_files(self.folder, self.count)
        facts = {"rows": len(x), "gpus": len(ray.get_gpu_ids())}
        return {"y": x[:, 0].clone()} | {name: torch.full((len(x),), n) for name, n in facts.items()}


class Filled:
    def __init__(self, length, width):
        self.length = length
        self.width = width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"x": torch.full((self.width,), float(index))}


def start_three_gpus():
    import ray

    keeps_workers = {"kill_idle_workers_interval_ms": 0}
    ray.init(
        num_cpus=2,
        num_gpus=3,
        object_store_memory=2**30,
        include_dashboard=False,
        _system_config=keeps_workers,
    )
    return ray


def by_batch_predictor(model, data):
    scores = rts.BatchPredictor(rts.TorchCheckpoint.from_model(model)).predict(data, num_gpus_per_worker=1)
    return pa.Table.from_pandas(scores.to_pandas()).sort_by("y")


def small_samples(folder):
    ray = start_three_gpus()
    one_block = ray.data.from_numpy(np.arange(1000.0)[:, None])
    tiny_blocks = ray.data.from_items([{"x": np.full(2, float(n))} for n in range(1000)])
    tables = [
        rts.predict(Together(folder / "a", 3), Filled(1000, 2)).to_arrow(),
        rts.predict(Together(folder / "b", 3), one_block).to_arrow(),
        rts.predict(Together(folder / "c", 3), tiny_blocks).to_arrow(),
        by_batch_predictor(Together(folder / "d", 3), one_block),
        by_batch_predictor(Together(folder / "e", 3), tiny_blocks),
    ]
    for table in tables:
        assert table["y"].to_pylist() == list(range(1000))
        assert np.median(table["rows"]) > 128


def large_samples(folder):
    start_three_gpus()
    data = Filled(1100, MIB_OF_FLOATS)
    tables = [
        rts.predict(Together(folder / "a", 2), data).to_arrow(),
        by_batch_predictor(Together(folder / "b", 2), rts.from_torch(data)),
    ]
    for table in tables:
        assert table["y"].to_pylist() == list(range(1100))
        assert 32 <= max(table["rows"].to_pylist()) <= 64


def waits_for_the_gpu(folder, shard_index, num_shards):
    """The first shard gives its samples only once the model has had some of the second's."""
    if shard_index == 0:
        wait_for_files(folder, 1)
    for index in range(300 * shard_index, 300 * (shard_index + 1)):
        yield {"x": torch.full((2,), float(index))}


def a_stream_and_several_gpus_for_a_model(folder):
    start_three_gpus()
    stream = partial(waits_for_the_gpu, folder / "a")
    options = {"num_shards": 2, "verify": False, "num_gpus_per_worker": 2}
    table = rts.predict(Together(folder / "a", 1), stream, **options).to_arrow()
    assert table["y"].to_pylist()[0] == 300
    assert sorted(table["y"].to_pylist()) == list(range(600))
    assert set(table["gpus"].to_pylist()) == {2}


def late_gpus(folder):
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, connect=True, head_node_args={"num_cpus": 1, "num_gpus": 0})
    logging.getLogger("ray_torchsource").addHandler(logging.FileHandler(folder / "log"))
    model = Together(folder / "a", 2)
    with ThreadPoolExecutor(1) as thread:  # Only the main thread can start a node.
        job = thread.submit(rts.predict, model, Filled(100, 2))
        wait_for_files(model.folder, 1)
        cluster.add_node(num_cpus=0, num_gpus=1)
        (model.folder / "joined").touch()
    assert job.result().rows == 100
    assert (folder / "log").read_text().count('device="cuda"') == 1
    assert set(rts.predict(model, Filled(100, 2), device="cuda").to_arrow()["gpus"].to_pylist()) == {1}
    ray.shutdown()
    cluster.shutdown()


@pytest.mark.parametrize(
    "check", [small_samples, large_samples, a_stream_and_several_gpus_for_a_model, late_gpus]
)
def test_on_logical_gpus(check, tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(prefix="rts-") as folder:  # A socket's path must be short.
        monkeypatch.setenv("RAY_TMPDIR", folder)
        script = f"import pathlib, {__name__} as t; t.{check.__name__}(pathlib.Path({str(tmp_path)!r}))"
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=400
        )
    assert done.returncode == 0, done.stderr[-4000:]
