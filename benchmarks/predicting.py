"""Scoring on Ray's CPUs, by `BatchPredictor` and by `engine="ray"`, against the same job written by hand.

- Whole jobs: from the start of a process to Parquet, on the photos of the suite `jobs`. Each side on Ray
  starts its own. predicting_sides.py has our program, and sides.py the peers'.

The rest are warm, on one cluster. Every side normalises uint8 rows and runs the same model at the same batch
size, and their outputs are checked equal. Ours scores in tasks, and loads the model in each pass.

- End to end: from a planned read of a PyTorch dataset to all logits in the driver, against a `DataLoader`
  loop at its best number of workers.
- Typed data: both sides read the same blocks from the object store. The peer is an actor class with one
  actor per CPU, weights in the object store, zero-copy batches, one torch thread and `inference_mode`.
  Ray starts its actors in each pass. It leaves the C allocator at its defaults, which `predict` does not.
- The Ray engine: one call of `predict` or `export`, against a loop that writes one Parquet file.
- Memory: a scoring actor's peak resident memory, with a preprocessor that allocates 1 MB per row.
"""

import io
import logging
import math
import os
import re
import tempfile
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import ray
import torch

import ray_torchsource as rts
from benchmarks import predicting_sides
from benchmarks.harness import Row, race
from benchmarks.jobs import PEERS, PHOTOS
from benchmarks.processes import in_a_process, timed
from benchmarks.vectors import Columns, Scaled, Vectors, loop_that_exports, loop_that_predicts, mlp
from devtools.models import RESNET
from ray_torchsource._ray.session import ensure_ray


class Photos(torch.utils.data.Dataset):
    """Crops of a real JPEG, decoded for each sample."""

    def __init__(self, rows):
        from matplotlib.cbook import get_sample_data

        self.rows = rows
        self.jpeg = Path(get_sample_data("grace_hopper.jpg", asfileobj=False)).read_bytes()

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        from PIL import Image

        image = Image.open(io.BytesIO(self.jpeg)).resize((224, 224), box=(index % 64, 0, 448, 448))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1), index


@dataclass
class Job:
    name: str
    model: torch.nn.Module
    dataset: type
    rows: int
    batch_size: int | None
    passes: int


def scale(images):
    return images.to(torch.float32).div_(255)


def normalise(batch):
    return {**batch, "image": scale(batch["image"])}


class ByHand:
    def __init__(self, model):
        torch.set_num_threads(1)
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self.model = ray.get(model).eval()

    def __call__(self, batch):
        images = torch.from_numpy(batch["image"])
        with torch.inference_mode():
            return {"predictions": self.model(scale(images)).numpy(), "index": batch["index"]}


def summary(batches):
    """The row count, and a sum that changes if logits move to another row."""
    rows, total = 0, 0.0
    for batch in batches:
        rows += len(batch["index"])
        total += float(np.abs(batch["predictions"]).sum(axis=1, dtype=np.float64) @ (batch["index"] % 7 + 1))
    return rows, total


def consume(scores):
    """A pass ends once its actors have gone, so that the next side finds every CPU free."""
    result = summary(scores.iter_batches(batch_size=None))
    deadline = time.monotonic() + 30
    while ray.available_resources().get("CPU", 0) < cpus() and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


def same(a, b):
    return a[0] == b[0] and math.isclose(a[1], b[1], rel_tol=1e-5)


def cpus():
    return int(ray.cluster_resources()["CPU"])


def ours(job, data, **options):
    checkpoint = rts.TorchCheckpoint.from_model(job.model, preprocessor=rts.BatchMapper(normalise, "torch"))
    scores = rts.BatchPredictor.from_checkpoint(checkpoint).predict(
        data, feature_columns=["image"], keep_columns=["index"], batch_size=job.batch_size, **options
    )
    return summary(scores.iter_batches(batch_size=None))


def by_hand(job, data, actors):
    scores = data.map_batches(
        ByHand,
        fn_constructor_args=(ray.put(job.model),),
        batch_size=job.batch_size,
        zero_copy_batch=True,
        compute=actors,
    )
    return consume(scores)


def plain_loop(job, workers):
    loader = torch.utils.data.DataLoader(job.dataset(job.rows), job.batch_size, num_workers=workers)
    with torch.inference_mode():
        return summary({"predictions": job.model(scale(x)).numpy(), "index": i.numpy()} for x, i in loader)


def read(job, rows, **options):
    return rts.from_torch(partial(job.dataset, rows), column_names=("image", "index"), **options)


def ratio(workload, rows, seconds, peer, target=None):
    detail = f"{rows:,} rows; {rows / seconds['ours']:,.0f} against {rows / seconds[peer]:,.0f} rows/s"
    return Row(workload, seconds[peer] / seconds["ours"], target=target, detail=detail)


def warm_up(job):
    """A session's first job also starts Ray Data's own actors, which is no side's cost."""
    ours(job, read(job, 2 * cpus()))


def over_typed_data(job):
    data = read(job, job.rows, override_num_blocks=4 * cpus(), preserve_order=False).materialize()
    actors = ray.data.ActorPoolStrategy(size=cpus())
    # Ray makes actors of idle workers, and those that read the data have imported torch already.
    by_hand(job, data.limit(cpus()).repartition(cpus()).materialize(), actors)
    sides = {"ours": partial(ours, job, data), "peer": partial(by_hand, job, data, actors)}
    seconds = race(sides, passes=job.passes, warm=0, same=same)
    return ratio(f"{job.name}, typed data, against a hand-tuned actor class", job.rows, seconds, "peer", 1.0)


def end_to_end(job):
    data = read(job, job.rows)
    size = job.batch_size // 4
    our_sides = {
        "ours": partial(ours, job, data),
        "smaller": partial(ours, job, data, preprocess_batch_size=size),
        "default": partial(ours, replace(job, batch_size=None), data),
    }
    hows = {"ours": "", "smaller": f", `preprocess_batch_size={size}`", "default": ", no `batch_size`"}
    if job.rows <= size:  # They would all be the same.
        our_sides = {"ours": our_sides["ours"]}
    loops = {f"num_workers={n}": partial(plain_loop, job, n) for n in (0, cpus())}
    seconds = race(our_sides | loops, passes=job.passes, same=same)
    best = min(loops, key=seconds.get)
    for side in our_sides:
        workload = f"{job.name} on {job.rows:,} rows{hows[side]}, against the plain loop"
        detail = f"{seconds[side]:.3g} s against {seconds[best]:.3g} s with {best}"
        yield Row(workload, seconds[best] / seconds[side], target=1, detail=detail)


def on_the_ray_engine(job, rows, scratch):
    model = Scaled(*job.model)
    calls = {
        f"`predict` of the {job.name}": (rts.predict, loop_that_predicts, model, Vectors(rows)),
        "`export`": (rts.export, loop_that_exports, Columns(rows)),
    }
    for name, (call, loop, *arguments) in calls.items():
        runs = {engine: partial(call, *arguments, engine=engine) for engine in ("ray", "local")}
        runs["loop"] = partial(loop, *arguments)
        seconds = timed(runs, scratch, passes=min(3, job.passes), warm=1, tolerance=1e-5)
        detail = f"the local engine {seconds['local']:.2g} s; the plain loop {seconds['loop']:.2g} s"
        yield Row(f"{name} on {rows:,} rows, on Ray", seconds["ray"], " s", detail=detail)


def whole_job(title, model, count, targets, scratch):
    """`targets` is by peer."""
    photos = PHOTOS.make(scratch, count)
    runs = {peer: partial(in_a_process, peer, model, photos) for peer in targets}
    runs["ours"] = partial(in_a_process, "batch_predictor", model, photos, module=predicting_sides.__name__)
    seconds = timed(runs, scratch, passes=1, tolerance=PHOTOS.tolerance)
    for peer, target in targets.items():
        detail = f"{seconds['ours']:.1f} s against {seconds[peer]:.1f} s"
        workload = f"{title} {count:,} JPEGs, against {PEERS[peer]}"
        yield Row(workload, seconds[peer] / seconds["ours"], target=target, detail=detail)


def allocate(batch):
    scratch = np.ones((len(batch["id"]), 10**6), np.uint8)
    return {"id": batch["id"] + scratch[:, -1]}


class PeakMemory(torch.nn.Module):
    def forward(self, x):
        # Unlike ru_maxrss, this does not start from the peak of the process that forked the worker.
        peak = int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
        return {"peak": torch.full((len(x),), peak), "batch": torch.full((len(x),), len(x))}


def memory(sizes, batch_size):
    checkpoint = rts.TorchCheckpoint.from_model(PeakMemory(), preprocessor=rts.BatchMapper(allocate))
    for size in sizes:
        scores = rts.BatchPredictor.from_checkpoint(checkpoint).predict(
            ray.data.range(2 * batch_size, override_num_blocks=1),
            batch_size=batch_size,
            preprocess_batch_size=size,
            min_scoring_workers=1,
            max_scoring_workers=1,
        )
        rows = scores.take_all()
        if {row["batch"] for row in rows} != {batch_size}:
            raise AssertionError(f"The model's batches were not all of {batch_size} rows.")
        yield Row(
            f"an actor's peak memory, 1 MB per row, preprocess_batch_size={size}",
            max(row["peak"] for row in rows) / 1e6,
            unit=" MB",
            detail=f"every model batch had {batch_size} rows",
        )


def jobs(quick):
    import timm

    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return [
        Job("ResNet-18", resnet, Photos, 8 if quick else 384 * cpus(), 16, passes=1 if quick else 3),
        Job("MLP", mlp(), Vectors, 2048 if quick else 2**19, 1024, passes=1 if quick else 3),
    ]


def start_ray():
    ensure_ray(num_cpus=len(os.sched_getaffinity(0)), logging_level=logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def warm_rows(quick, scratch):
    resnet, small = jobs(quick)
    warm_up(small)
    for rows in small.rows, 100:
        yield from end_to_end(replace(small, rows=rows))
    for rows in [100] if quick else [100, 100_000]:
        yield from on_the_ray_engine(small, rows, scratch)
    for job in [small] if quick else [resnet, small]:
        yield over_typed_data(job)
    yield from memory([256] if quick else [1024, 256, 16], batch_size=1024)


def run(quick: bool) -> Iterable[Row]:
    share = 100 if quick else 1
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        yield from whole_job("ResNet-18 on", RESNET, 4000 // share, {"loop": 1.8, "ray_data": 1.6}, scratch)
        yield from whole_job("ResNet-18 on", RESNET, 100, {"loop": None, "ray_data": None}, scratch)
        yield from whole_job("Decoding", "decode", 20_000 // share, {"loop": 1.5}, scratch)
        start_ray()
        try:
            yield from warm_rows(quick, scratch)
        finally:
            ray.shutdown()
