"""Feeds a loop from a remote worker on each CPU, with samples that wait, and from one local worker."""

import argparse
import statistics
import time

import torch
from torch.utils.data import DataLoader

import ray_torchsource as rts
from release_tests import job
from release_tests.waiting import Waiting

FLAGS = job.flags(__doc__, rows=1000)  # For each worker.
FLAGS.add_argument("--milliseconds", type=float, default=20, help="the wait per sample")


def rate(options: argparse.Namespace, remote_workers: int | None) -> tuple[float, float]:
    """Rows a second once the workers run, and the seconds to the first batch before that."""
    rows = options.rows * (remote_workers or 1)
    data = DataLoader(Waiting(rows, options.milliseconds / 1000), 10, num_workers=1, persistent_workers=True)
    loader, started, seconds = (
        rts.setup_dataloader(data, device="cpu", remote_workers=remote_workers),
        time.perf_counter(),
        [],
    )
    for number in range(options.passes + 1):
        began, seen = time.perf_counter(), []
        for batch in loader:
            seen.append(batch["x"][:, 0].clone())
            if not number and len(seen) == 1:
                start = time.perf_counter() - started
        seconds.append(time.perf_counter() - began)
        if not torch.equal(torch.cat(seen), torch.arange(rows)):
            raise AssertionError("The samples did not come once each, in order.")
    return rows / statistics.median(seconds[1:]), start


def run(options: argparse.Namespace) -> job.Result:
    (local, _), (remote, start) = rate(options, None), rate(options, job.cluster_cpus())
    figures = {
        "rows": options.rows,
        "rows_per_second": remote,
        "local_rows_per_second": local,
        "start_seconds": start,
    }
    return job.publish("feeding", figures, options.out, ["a sleep stands in for each sample's work"])


if __name__ == "__main__":
    job.submit(run, FLAGS)
