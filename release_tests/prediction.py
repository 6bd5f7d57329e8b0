"""Scores generated tensors: a read and a preprocessor on the CPUs, then a model on every GPU.

Each pass starts its actors anew, and that is part of its time.
"""

import argparse
from functools import partial

import ray
import torch
from torch import nn

import ray_torchsource as rts
from release_tests import job
from release_tests.tensors import Generated

FLAGS = job.flags(__doc__, rows=2_000_000)
FLAGS.add_argument("--milliseconds", type=float, default=1, help="CPU time per sample")


def normalise(batch: dict) -> dict:
    return {**batch, "x": batch["x"] / 500 - 1}


class SmallNetwork(nn.Sequential):
    def __init__(self) -> None:
        layers = [nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=4), nn.ReLU()]
        super().__init__(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"scores": super().forward(x), "on_cuda": torch.full((len(x),), x.is_cuda)}


def run(options: argparse.Namespace) -> job.Result:
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if not gpus:
        raise SystemExit("The prediction job needs a node with a GPU, and this cluster has none.")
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

    ds = rts.from_torch(partial(Generated, options.rows, options.milliseconds / 1000), index_column="index")
    checkpoint = rts.TorchCheckpoint.from_model(model, preprocessor=rts.BatchMapper(normalise))
    monitor = rts.Monitor()
    scores = rts.BatchPredictor.from_checkpoint(checkpoint).predict(
        ds,
        feature_columns=["x"],
        keep_columns=["index"],
        batch_size=256,
        preprocess_batch_size=64,
        num_gpus_per_worker=1,
        monitor=monitor,
    )
    figures = job.time_passes(scores, options, is_right)
    figures |= {"gpus": gpus, "report": monitor.report().to_dict()}
    simulated = [] if on_cuda == {True} else ["the GPUs are logical: the model ran on CPUs"]
    return job.publish("prediction", figures, options.out, simulated)


if __name__ == "__main__":
    job.submit(run, FLAGS)
