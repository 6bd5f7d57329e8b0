"""`predict` into `write_parquet` with large outputs, and a second small `predict`.

A model that costs next to nothing gives 200 kB for each row, so that the write is most of the work. The
default job is timed against `max_scoring_workers=1`, once each, and both folders are checked.
"""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import pyarrow.parquet as pq
import ray
import torch

import ray_torchsource as rts
from benchmarks.harness import Row

WIDTH = 50_176


class Widen(torch.nn.Module):
    def forward(self, x):
        return x[:, None] + torch.arange(WIDTH, dtype=torch.float32)


def write(predictor, rows, **options):
    """Returns the seconds to the end, and to the first file."""
    folder = Path(tempfile.mkdtemp(prefix="rts-bench-"))
    try:
        began = time.time()
        scores = predictor.predict(rts.from_torch(range(rows)), keep_columns=["item"], **options)
        scores.write_parquet(str(folder))
        seconds, first = time.time() - began, min(file.stat().st_mtime for file in folder.iterdir()) - began
        if sorted(pq.read_table(folder, columns=["item"])["item"].to_pylist()) != list(range(rows)):
            raise AssertionError("Rows were lost or repeated.")
        row = next(pq.ParquetFile(max(folder.iterdir())).iter_batches(1)).to_pylist()[0]
        if row["predictions"][-1] != row["item"] + WIDTH - 1:
            raise AssertionError("A row has another's predictions.")
        return seconds, first
    finally:
        shutil.rmtree(folder)


def run(quick: bool) -> Iterable[Row]:
    ray.init(num_cpus=len(os.sched_getaffinity(0)), include_dashboard=False, logging_level=logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    try:
        predictor, rows = (
            rts.BatchPredictor(rts.TorchCheckpoint.from_model(Widen())),
            512 if quick else 32_768,
        )
        write(predictor, 40)
        began = time.perf_counter()
        scored = len(predictor.predict(rts.from_torch(range(40))).take_all())
        yield Row(f"a second predict of {scored} rows", time.perf_counter() - began, " s", 1, at_most=True)
        (ours, first), (one, _) = write(predictor, rows), write(predictor, rows, max_scoring_workers=1)
        size = f"{rows * WIDTH * 4 / 1e9:.1f} GB of outputs"
        yield Row(
            f"{size}, against one scoring worker",
            one / ours,
            target=1,
            detail=f"{ours:.0f} s against {one:.0f} s",
        )
        yield Row(f"{size}: the first file", first, " s", 30, at_most=True)
    finally:
        ray.shutdown()
