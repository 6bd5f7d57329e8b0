"""Reads generated 3 x 64 x 64 tensors, each of which costs CPU time."""

import argparse
import time
from functools import partial

import torch

from release_tests import job

FLAGS = job.flags(__doc__, rows=2_000_000)
FLAGS.add_argument("--milliseconds", type=float, default=5, help="CPU time per sample")


class Generated:
    def __init__(self, rows: int, seconds: float) -> None:
        self.rows, self.seconds = rows, seconds

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        # On the CPU's clock, so that nodes that share a core cannot overlap the work.
        until = time.thread_time() + self.seconds
        while time.thread_time() < until:
            sum(range(1000))
        return {"x": torch.full((3, 64, 64), index % 1000, dtype=torch.float32)}


def is_right(batch: dict[str, torch.Tensor]) -> bool:
    return torch.equal(batch["x"][:, -1, -1, -1].long(), batch["index"] % 1000)


def run(options: argparse.Namespace) -> job.Result:
    seconds = options.milliseconds / 1000
    figures = job.time_read(lambda rows: partial(Generated, rows, seconds), options, is_right)
    return job.publish("tensors", figures, options.out)


if __name__ == "__main__":
    job.submit(run, FLAGS)
