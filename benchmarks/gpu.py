"""The predictor's device loop against a plain `.to(device)` loop, on ResNet-18 at equal precision.

Both sides start from float32 batches in ordinary host memory, run under `inference_mode`, and end with
the logits as NumPy arrays. It needs torch and torchvision, and no Ray.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from benchmarks.harness import Row, race
from ray_torchsource._core.device import resolve_device
from ray_torchsource._scoring.running import run_batches


def ours(model, batches, device, precision):
    outputs = run_batches(lambda batch: {"predictions": model(batch)}, batches, device, autocast=precision)
    return np.concatenate([output["predictions"] for output in outputs])


def plain(model, batches, device, precision):
    with torch.inference_mode(), torch.autocast(device.type, precision, enabled=precision is not None):
        return np.concatenate([model(batch.to(device)).float().cpu().numpy() for batch in batches])


def compare(device: torch.device, batch_size: int, steps: int) -> Iterable[Row]:
    from torchvision.models import resnet18

    torch.manual_seed(0)
    model = resnet18().to(device).eval()
    distinct = [torch.rand(batch_size, 3, 224, 224) for _ in range(4)]
    batches = [distinct[step % len(distinct)] for step in range(steps)]
    for name, precision in [("float32", None), ("bfloat16", torch.bfloat16)]:
        sides = {side.__name__: partial(side, model, batches, device, precision) for side in (ours, plain)}
        seconds = race(sides, same=partial(np.allclose, atol=1e-3))
        yield Row(
            f"ResNet-18 in {name}, against a plain .to(device) loop",
            seconds["plain"] / seconds["ours"],
            target=1.3,
            detail=f"{batch_size * steps / seconds['ours']:,.0f} rows/s",
        )


def run(quick: bool) -> Iterable[Row]:
    if not torch.cuda.is_available():
        print("This machine has no CUDA device, so the gpu suite measures nothing.")
        return
    yield from compare(resolve_device("auto"), *((8, 4) if quick else (256, 200)))
