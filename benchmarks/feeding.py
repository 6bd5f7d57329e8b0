"""Remote workers against local ones on this machine, warm, and what a resume or a blend's start costs."""

import tempfile
import time
import tracemalloc
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path

import ray
import torch
from torch.utils.data import DataLoader

import ray_torchsource as rts
from benchmarks.harness import Row, race
from benchmarks.workloads import jpegs, write_jpegs


def epoch(loader: rts.Loader) -> int:
    loader.set_epoch(0)
    return sum(int(images[:, :, 0, 0].sum()) + int(labels.sum()) for images, labels in loader)


def remote(count: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), count)
        data = DataLoader(jpegs(Path(folder)), 32, shuffle=True, num_workers=2, persistent_workers=True)
        local = rts.setup_dataloader(data, seed=0)
        epoch(local)  # Its workers are forked before Ray starts.
        ray.init(include_dashboard=False, num_cpus=2)
        sides = {"local": local, "remote": rts.setup_dataloader(data, seed=0, remote_workers=2)}
        seconds = race({name: partial(epoch, loader) for name, loader in sides.items()}, passes=5)
        ray.shutdown()
    detail = f"{count / seconds['remote']:,.0f} rows/s against {count / seconds['local']:,.0f}"
    return Row(
        "JPEGs, two remote workers against two local ones",
        seconds["local"] / seconds["remote"],
        target=0.9,
        detail=detail,
    )


def hugging_face_resume(rows: int) -> Row:
    import datasets

    reads = []

    def make() -> rts.Loader:
        stream = datasets.Dataset.from_dict({"n": range(rows)}).to_iterable_dataset(num_shards=10)
        return rts.setup_dataloader(DataLoader(stream.map(lambda row: reads.append(1) or row), 10), seed=0)

    first, second = make(), make()
    list(islice(batches := iter(first), rows * 9 // 100 + 5))
    second.load_state_dict(first.state_dict())
    expected = next(batches)["n"]
    reads.clear()
    assert torch.equal(next(iter(second))["n"], expected)
    detail = f"of {rows:,} rows in 10 shards, in batches of 10"
    return Row(
        "a Hugging Face stream resumed at 90%: rows read for its first batch",
        len(reads),
        "",
        rows / 10,
        True,
        detail,
    )


def blend() -> Row:
    rts.Blend([range(2)])[0]  # Loads the compiled code.
    tracemalloc.start()
    started = time.perf_counter()
    samples = rts.Blend([range(10**9), range(10**8)], [0.7, 0.3], num_samples=10**9)
    assert samples[0] != samples[-1]
    seconds, (_, peak) = time.perf_counter() - started, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Row(
        "a Blend of 10^9 samples: its first and its last",
        seconds * 1e3,
        " ms",
        detail=f"{peak / 1024:.0f} KiB",
    )


def run(quick: bool) -> Iterable[Row]:
    yield remote(200 if quick else 4000)
    yield hugging_face_resume(10**4 if quick else 10**5)
    yield blend()
