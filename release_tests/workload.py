"""The data and the model of the jobs that call `predict`. A rank imports this, so it imports no Ray."""

import socket
import time
from typing import BinaryIO

import numpy as np
import torch
from torch import nn

WIDTH = 256


class Numbers(torch.utils.data.Dataset):
    """Sample `i` holds the number `i`, `WIDTH` times. Fetching it takes `seconds`."""

    def __init__(self, rows: int, seconds: float = 0.0) -> None:
        self.rows = rows
        self.seconds = seconds

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.seconds:
            time.sleep(self.seconds)
        return torch.full((WIDTH,), index)


def load_number(file: BinaryIO) -> dict[str, torch.Tensor]:
    """The same sample, from a file that holds the number."""
    return {"x": torch.full((WIDTH,), int(file.read()))}


class WaitingModel(nn.Module):
    """Adds up each sample, and takes `seconds` for each."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def forward(self, x: torch.Tensor) -> dict[str, object]:
        began = time.time()
        time.sleep(self.seconds * len(x))
        host = socket.gethostname()
        # One column, which differs each time. A job that scores a batch again passes over such a one.
        origins = [f"{host} {moment}" for moment in np.linspace(began, time.time(), len(x) + 1)[1:]]
        return {"total": x.sum(dim=1), "origin": origins}
