"""Small datasets that Ray's workers can import quickly."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset


class Calls(Dataset):
    """Sample i is `function(i)`."""

    def __init__(self, length, function=int):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Stream(IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return iter(self.function())


class Halving(Dataset):
    def __init__(self):
        self.store = torch.full((12,), 8)

    def __len__(self):
        return len(self.store)

    def __getitem__(self, index):
        self.store[index] //= 2
        return int(self.store[index])


def draws(index):
    return {"i": index, "python": random.random(), "numpy": np.random.rand(), "torch": torch.rand(()).item()}


def cropped(index):
    return {"i": index, "crop": torch.full((int(torch.randint(1, 200, ())),), index)}


def first_time(marker):
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die_once(marker):
    if first_time(marker):
        os.kill(os.getpid(), signal.SIGKILL)


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
