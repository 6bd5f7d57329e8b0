"""Reads samples whose cost is a wait, so that nodes that share a machine's cores can still scale."""

import argparse
import time
from functools import partial

import torch

from release_tests import job

FLAGS = job.flags(__doc__, rows=500_000)
FLAGS.add_argument("--milliseconds", type=float, default=20, help="the wait per sample")


class Waiting:
    def __init__(self, rows: int, seconds: float) -> None:
        self.rows, self.seconds = rows, seconds

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        time.sleep(self.seconds)
        return {"x": torch.full((1024,), index)}


def is_right(batch: dict[str, torch.Tensor]) -> bool:
    return torch.equal(batch["x"][:, -1], batch["index"])


def run(options: argparse.Namespace) -> job.Result:
    seconds = options.milliseconds / 1000
    figures = job.time_read(lambda rows: partial(Waiting, rows, seconds), options, is_right)
    return job.publish("waiting", figures, options.out, ["a sleep stands in for each sample's work"])


if __name__ == "__main__":
    job.submit(run, FLAGS)
