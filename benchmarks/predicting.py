"""`BatchPredictor` on CPUs, against the same job written by hand.

Every side normalises uint8 images, runs the same model at the same batch size, and hands all logits to
the driver, where they are checked equal. Ray builds an actor pool for each pass, so a Ray peer's time
includes starting its actors. Ours scores in tasks, whose workers outlive a pass, and loads the model in each.

- Typed data: both sides read the same blocks from the object store. The peer is an actor class with one
  actor per CPU, weights in the object store, zero-copy batches, one torch thread and `inference_mode`.
  It leaves the C allocator at its defaults, which `predict` does not.
- End to end: from a PyTorch dataset. `ray.data.from_torch` is too slow per row for the MLP's full size,
  so that pair scores fewer rows, and starting the actors is much of its time.
- Memory: a scoring actor's peak resident memory, with a preprocessor that allocates 1 MB per row.
"""

import io
import logging
import math
import os
import re
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import ray
import torch

import ray_torchsource as rts
from benchmarks.harness import Row, race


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


class Vectors(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows
        self.store = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (1024, 784), np.uint8))

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return self.store[index % 1024], index


@dataclass
class Job:
    name: str
    model: torch.nn.Module
    dataset: type
    rows: int
    rows_for_ray: int
    batch_size: int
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
        if "item" in batch:
            images, index = torch.utils.data.default_collate([tuple(item) for item in batch["item"]])
        else:
            images, index = torch.from_numpy(batch["image"]), batch["index"]
        with torch.inference_mode():
            return {"predictions": self.model(scale(images)).numpy(), "index": np.asarray(index)}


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


def ours(job, data):
    checkpoint = rts.TorchCheckpoint.from_model(job.model, preprocessor=rts.BatchMapper(normalise, "torch"))
    scores = rts.BatchPredictor.from_checkpoint(checkpoint).predict(
        data, feature_columns=["image"], keep_columns=["index"], batch_size=job.batch_size
    )
    return consume(scores)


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
    # Ray's read does not fuse into the actors, so a pool that held every CPU would hang.
    actors = ray.data.ActorPoolStrategy(min_size=max(1, cpus() - 1), max_size=cpus())
    rays = {"ray": partial(by_hand, job, ray.data.from_torch(job.dataset(job.rows_for_ray)), actors)}
    loops = {f"num_workers={n}": partial(plain_loop, job, n) for n in (0, cpus())}

    def against(rows, peers):
        return race({"ours": partial(ours, job, read(job, rows)), **peers}, passes=1, warm=0, same=same)

    together = job.rows == job.rows_for_ray
    seconds = against(job.rows, loops | rays if together else loops)
    best = min(loops, key=seconds.get)
    yield ratio(f"{job.name}, end to end, against a DataLoader loop ({best})", job.rows, seconds, best)
    seconds = seconds if together else against(job.rows_for_ray, rays)
    yield ratio(f"{job.name}, end to end, against ray.data.from_torch", job.rows_for_ray, seconds, "ray")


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
    torch.manual_seed(0)
    mlp = torch.nn.Sequential(torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)).eval()
    photos, vectors, few = (8, 2048, 256) if quick else (384 * cpus(), 524_288 * cpus(), 2048)
    return [
        Job("ResNet-18", resnet, Photos, photos, photos, 16, passes=1 if quick else 3),
        Job("MLP", mlp, Vectors, vectors, few, 1024, passes=1 if quick else 9),
    ]


def run(quick: bool) -> Iterable[Row]:
    ray.init(num_cpus=len(os.sched_getaffinity(0)), include_dashboard=False, logging_level=logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    try:
        resnet, mlp = jobs(quick)
        warm_up(mlp)
        for job in [mlp] if quick else [resnet, mlp]:
            yield over_typed_data(job)
            yield from end_to_end(job)
        yield from memory([256] if quick else [1024, 256, 16], batch_size=1024)
    finally:
        ray.shutdown()
