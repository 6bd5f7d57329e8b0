"""What `monitor=` costs: the same job with and without it, on one local Ray.

The read has a millisecond of CPU work per sample, and the prediction scores it with a small network. Both
sides sum the indices and the values that arrive, which must agree. Each monitor's actor starts in the
warm-up pass, so the figure is the steady cost; the third row is the one-off start.
"""

import time
from collections.abc import Iterable
from functools import partial

import numpy as np
import ray
import torch

import ray_torchsource as rts
from benchmarks.harness import Row, race

TARGET = 0.98


class Samples:
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            sum(range(100))
        return {"x": np.full((3, 32, 32), index % 256, np.float32)}


def network() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 32, 3), torch.nn.Flatten(), torch.nn.Linear(28800, 10))


def read(rows: int, monitor: rts.Monitor | None) -> ray.data.Dataset:
    return rts.from_torch(partial(Samples, rows), index_column="index", monitor=monitor)


def score(rows: int, monitor: rts.Monitor | None) -> ray.data.Dataset:
    predictor = rts.BatchPredictor.from_checkpoint(rts.TorchCheckpoint.from_model(network))
    return predictor.predict(
        read(rows, monitor), feature_columns=["x"], keep_columns=["index"], batch_size=64, monitor=monitor
    )


def total(ds: ray.data.Dataset) -> list[float]:
    batches = rts.iter_torch_batches(ds, device="cpu")
    return np.sum(
        [[column.double().sum() for column in batch.values()] for batch in batches], axis=0
    ).tolist()


def compare(workload: str, job, rows: int, passes: int) -> Row:
    monitor = rts.Monitor()
    sides = {"plain": partial(total, job(rows, None)), "monitored": partial(total, job(rows, monitor))}
    seconds = race(sides, passes=passes, same=partial(np.allclose, rtol=1e-4))
    if (counted := monitor.report().rows) != rows * (passes + 1):
        raise AssertionError(f"The monitor counted {counted} rows in {passes + 1} passes of {rows}.")
    detail = ", ".join(f"{side} {rows / taken:,.0f} rows/s" for side, taken in seconds.items())
    return Row(workload, seconds["plain"] / seconds["monitored"], target=TARGET, detail=detail)


def start_up() -> Row:
    started = time.perf_counter()
    rts.Monitor().host(rts.JobServer())
    return Row("starting a monitor's actor", time.perf_counter() - started, unit=" s")


def run(quick: bool) -> Iterable[Row]:
    ray.init(address="local", include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    try:
        yield compare("monitored read, against unmonitored", read, *((50, 1) if quick else (5000, 12)))
        yield compare("monitored prediction, against unmonitored", score, *((50, 1) if quick else (5000, 12)))
        yield start_up()
    finally:
        ray.shutdown()
