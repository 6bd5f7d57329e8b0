"""Rows of 784 bytes, a small MLP, and the plain loops over them. Both cost so little that any overhead shows.

`python -m benchmarks.vectors CALL ENGINE ROWS OUT` does one whole job, by "loop" or by one of our engines.
"""

import os
import sys

import numpy as np
import torch

from benchmarks.sides import gathered, write

ROWS_VARIABLE = "BENCHMARK_ROWS"  # For the command, which calls a dataset's function without arguments.


class Vectors(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows
        self.store = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (1024, 784), np.uint8))

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return self.store[index % 1024], index


class Columns(Vectors):
    """Under the name by which written outputs are compared."""

    def __getitem__(self, index):
        return {"predictions": self.store[index % 1024]}


class Scaled(torch.nn.Sequential):
    def forward(self, images):
        return super().forward(images / 255)


def mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)).eval()


def scaled_mlp():
    return Scaled(*mlp()).eval()


def to_predict():
    return Vectors(int(os.environ[ROWS_VARIABLE]))


def to_export():
    return Columns(int(os.environ[ROWS_VARIABLE]))


def loop_that_predicts(model, dataset, out):
    with torch.inference_mode():
        batches = torch.utils.data.DataLoader(dataset, 256)
        rows = gathered((model(images) for images, _ in batches), len(dataset))
    write(out, np.arange(len(rows)), rows)


def loop_that_exports(dataset, out):
    batches = torch.utils.data.DataLoader(dataset, 256)
    rows = gathered((batch["predictions"] for batch in batches), len(dataset))
    write(out, np.arange(len(rows)), rows)


def whole_job(call, engine, rows, out):
    arguments = [scaled_mlp(), Vectors(int(rows))] if call == "predict" else [Columns(int(rows))]
    if engine == "loop":
        loop = loop_that_predicts if call == "predict" else loop_that_exports
        loop(*arguments, out)
        return
    import ray_torchsource as rts

    getattr(rts, call)(*arguments, out, engine=engine)


if __name__ == "__main__":
    whole_job(*sys.argv[1:])
