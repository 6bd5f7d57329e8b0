"""Small models whose outputs show how they were called. Ray workers import this module."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import torch


class Witness(torch.nn.Module):
    """Doubles its input, and reports its batch and its process."""

    def forward(self, x):
        facts = {"batch": len(x), "pid": os.getpid(), "threads": torch.get_num_threads()}
        return {"double": x * 2} | {name: torch.full((len(x),), fact) for name, fact in facts.items()}


class Calling(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


class DiesOnce(Witness):
    def __init__(self, marker, at):
        super().__init__()
        self.marker, self.at = Path(marker), at

    def forward(self, x):
        if self.at in x and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)


class StopsAt(torch.nn.Module):
    """Labels each row with `run`, and never gets past row `limit`."""

    def __init__(self, run, limit):
        super().__init__()
        self.run, self.limit = run, limit

    def forward(self, x):
        while x.max() >= self.limit:
            time.sleep(1)
        return {"double": x * 2, "run": torch.full((len(x),), self.run)}


def add_feature(batch, name="prepared"):
    """Makes `x` from `id`, and records the size of its batch and its process."""
    rows = len(batch["id"])
    return {**batch, "x": batch["id"] + 100, name: np.full(rows, rows), "by": np.full(rows, os.getpid())}
