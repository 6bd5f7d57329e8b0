"""Datasets, models and readers for the tests of whole jobs."""

import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import ray_torchsource as rts


class Logged:
    """Appends each fetched index to a file, from whichever process."""

    log = None

    def note(self, what):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{what}\n")

    def fetched(self):
        lines = Path(self.log).read_text().split() if os.path.exists(self.log) else []
        Path(self.log).unlink(missing_ok=True)
        return lines


class Numbers(Logged):
    def __init__(self, length=50, *, bad=(), fatal=(), log=None):
        self.length, self.bad, self.fatal, self.log = length, set(bad), set(fatal), log

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.note(index)
        if index in self.bad:
            raise OSError(f"cannot open {index}.jpg")
        if index in self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.full((2,), float(index)), index % 3


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, ids, fail_at=None):
        self.ids, self.fail_at = ids, fail_at

    def __iter__(self):
        for n in self.ids:
            if n == self.fail_at:
                raise OSError("the connection broke")
            yield {"id": f"r{n}", "x": torch.full((2,), float(n))}


def sharded(shard_index, num_shards):
    return Stream(range(shard_index, 60, num_shards))


def linear(weight=(1.0, 2.0)):
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([weight])
    return model


class Photos(Logged, ImageFolder):
    def __init__(self, root, log=None, transform=None):
        super().__init__(root, transform or v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32)]))
        self.log = log

    def __getitem__(self, index):
        self.note(Path(self.samples[index][0]).stem)
        return super().__getitem__(index)


def write_photo(root, number, shade=None):
    path = Path(root, "ab"[number % 2], f"{number:04d}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    shade = number if shade is None else shade
    Image.new("RGB", (4, 4), (shade % 256, shade // 256, 7)).save(path)
    return f"{path.parent.name}/{path.name}"


class Shade(nn.Module):
    """Gives back the number that `write_photo` put into a photo, times its weight."""

    def __init__(self, weight=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(weight))

    def forward(self, images):
        return (images[:, 0, 0, 0] + 256 * images[:, 1, 0, 0]) * self.weight


def column(result, name="predictions"):
    table = result.to_arrow()
    keys = table["key"].to_pylist()
    assert len(set(keys)) == len(keys)
    return dict(zip(keys, table[name].to_pylist(), strict=True))


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).iterdir()}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def predict(*given, **options):
    return rts.predict(*given, **{"engine": "local", "device": "cpu", **options})


def in_a_fork(function):
    """The exit code."""

    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        function()

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    while process.exitcode is None:  # `join` alone would also wait for the process's orphans.
        process.join(0.01)
    return process.exitcode


def read_by_all(out):
    """Each reader's rows, as lists of dicts of plain Python values."""
    import datasets
    import duckdb
    import pandas as pd
    import polars as pl
    import pyarrow.parquet as pq

    def plain(value):
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple | np.ndarray):
            return [plain(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    out = str(out)
    relation = duckdb.connect().read_parquet(out)
    rows = {
        "pandas": pd.read_parquet(out).to_dict("records"),
        "pyarrow": pq.read_table(out).to_pylist(),
        "duckdb": [dict(zip(relation.columns, row, strict=True)) for row in relation.fetchall()],
        "polars": pl.read_parquet(out).to_dicts(),
        "datasets": datasets.load_dataset(out, split="train", cache_dir=f"{out}-cache").to_list(),
        "ours": list(rts.ParquetDataset(out)),
    }
    return {name: plain(found) for name, found in rows.items()}
