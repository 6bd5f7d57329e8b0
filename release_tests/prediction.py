"""Scores generated tensors: a read and a preprocessor on the CPUs, then a model on every GPU.

Each pass starts its actors anew. So the figure is its steady rate, and the start is reported apart.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from torch import nn

import ray_torchsource as rts
from release_tests import job
from release_tests.tensors import Generated

FLAGS = job.flags(__doc__, rows=500_000)  # For each GPU.
FLAGS.add_argument("--milliseconds", type=float, default=1, help="CPU time per sample")
FLAGS.add_argument("--model-milliseconds", type=float, default=0, help="a wait per row, in the model")


def normalise(batch: dict) -> dict:
    return {**batch, "x": batch["x"] / 500 - 1}


class SmallNetwork(nn.Sequential):
    wait = 0.0

    def __init__(self) -> None:
        layers = [nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=4), nn.ReLU()]
        super().__init__(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        time.sleep(self.wait * len(x))
        return {"scores": super().forward(x), "on_cuda": torch.full((len(x),), x.is_cuda)}


def run(options: argparse.Namespace) -> job.Result:
    gpus = job.cluster_gpus()
    torch.manual_seed(0)
    model, on_cuda = SmallNetwork(), set()
    with torch.no_grad():
        # Generated repeats after 1,000 samples.
        samples = Generated(1000, 0)
        expected = model(normalise({"x": torch.stack([samples[i]["x"] for i in range(1000)])})["x"])["scores"]

    def is_right(batch: dict[str, torch.Tensor]) -> bool:
        on_cuda.update(batch["on_cuda"].tolist())
        # A GPU convolves in TensorFloat-32, which keeps about three digits.
        return torch.allclose(batch["scores"], expected[batch["index"] % 1000], atol=2e-3)

    options.rows *= gpus
    model.wait = options.model_milliseconds / 1000
    # A block is scored by one actor, so a model that waits gets short ones.
    blocks = options.rows // 64 if model.wait else None
    generated = partial(Generated, options.rows, options.milliseconds / 1000)
    ds = rts.from_torch(generated, index_column="index", override_num_blocks=blocks, preserve_order=False)
    checkpoint = rts.TorchCheckpoint.from_model(model, preprocessor=rts.BatchMapper(normalise))
    monitor = rts.Monitor()
    scores = rts.BatchPredictor.from_checkpoint(checkpoint).predict(
        ds,
        feature_columns=["x"],
        keep_columns=["index"],
        batch_size=16 if model.wait else 256,
        preprocess_batch_size=64,
        num_gpus_per_worker=1,
        monitor=monitor,
    )
    figures = job.time_passes(scores, options, is_right)
    steady = statistics.median(one["steady_rows_per_second"] for one in figures["passes"])
    start = statistics.median(one["first_batch_seconds"] for one in figures["passes"])
    figures |= {"rows_per_second": steady, "start_seconds": start}
    figures |= {"gpus": gpus, "report": monitor.report().to_dict()}
    simulated = [] if on_cuda == {True} else ["the GPUs are logical: the model ran on CPUs"]
    simulated += ["a sleep stands in for the model's work"] * bool(model.wait)
    return job.publish("prediction", figures, options.out, simulated)


if __name__ == "__main__":
    job.submit(run, FLAGS)
