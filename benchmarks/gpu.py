"""`predict` on a GPU against a `.to(device)` loop with pinned memory, on ResNet-50 at equal precision, warm.

Both sides send uint8 images across the bus in batches of 256, and leave the logits in Parquet. The loop has
its best number of workers. It needs torch and torchvision, and no Ray.
"""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import ray_torchsource as rts
from benchmarks import sides
from benchmarks.harness import Row
from benchmarks.jobs import linked, timed
from benchmarks.workloads import write_jpegs

BATCH = 256


def ours(model, data, precision, out):
    rts.predict(model, data, out, batch_size=BATCH, autocast=precision, engine="local")


def loop(model, data, precision, workers, out):
    with torch.inference_mode(), torch.autocast("cuda", precision, enabled=precision is not None):
        batches = DataLoader(data, BATCH, num_workers=workers, pin_memory=True)
        rows = torch.cat([model(batch[0].to("cuda", non_blocking=True)) for batch in batches])
    keys = [path for path, _ in data.samples] if hasattr(data, "samples") else list(range(len(data)))
    sides.write(out, keys, rows.float().cpu().numpy())


def run(quick: bool) -> Iterable[Row]:
    if not torch.cuda.is_available():
        print("This machine has no CUDA device, so the gpu suite measures nothing.")
        return
    count, model = 1024 if quick else 40_960, sides.image_model("resnet50").cuda()
    for precision in None, torch.bfloat16:  # Loads the kernels.
        with torch.inference_mode(), torch.autocast("cuda", precision, enabled=precision is not None):
            model(torch.zeros(BATCH, 3, 224, 224, device="cuda"))
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder, "photos"), 500)
        photos = linked(Path(folder, "photos"), count)
        tensors = TensorDataset(
            torch.randint(256, (1024, 3, 224, 224), dtype=torch.uint8).repeat(count // 1024, 1, 1, 1)
        )
        workloads = {
            "JPEGs": (rts.ImageFolder(photos, resize=256, crop=224), sides.torchvision_folder(photos)),
            "tensors in memory": (tensors, tensors),
        }
        for name, (our_data, data) in workloads.items():
            for precision in None, torch.bfloat16:
                counts = (sides.CORES,) if name == "JPEGs" else (4, 8)
                loops = {f"{n} workers": partial(loop, model, data, precision, n) for n in counts}
                runs = {"ours": partial(ours, model, our_data, precision), **loops}
                seconds = timed(runs, Path(folder), passes=2, warm=0, tolerance=0.05 if precision else 5e-3)
                best = min(loops, key=seconds.get)
                detail = (
                    f"{count / seconds['ours']:,.0f} rows/s against {count / seconds[best]:,.0f} with {best}"
                )
                title = f"ResNet-50 on {name}, in {'bfloat16' if precision else 'float32'}"
                yield Row(title, seconds[best] / seconds["ours"], target=1.3, detail=detail)
