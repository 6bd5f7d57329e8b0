"""`predict` on a GPU against the plain loop and an expert's loop, at equal precision, warm.

Every side leaves its outputs in Parquet, and they are compared. The weights are random and the data is made
here, so it needs no download, and no Ray. The sizes follow the machine's speed. With `--quick` it is tiny,
and runs on the CPU too. COMPILE=1 adds the expert's loop under `torch.compile`, timed after it has compiled.
"""

import copy
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, TensorDataset
from torchvision.transforms import v2

import ray_torchsource as rts
from benchmarks import sides
from benchmarks.harness import Row
from benchmarks.inputs import linked
from benchmarks.processes import timed
from ray_torchsource._core.cores import cores
from ray_torchsource._core.device import can_pin_memory, resolve_device

SECONDS_A_RUN = 4
PHOTOS_A_CORE = 1500  # About what one decodes in that time.


@dataclass
class Workload:
    """One job, as each side takes it.

    Args:
        model: On the device. It takes the first field of a batch.
        keys: Of the samples, in the dataset's order.
        ours: The data for `predict`.
        plain: The plain loop's loader.
        expert: The expert's loader, whose samples come in `expert_order`.
    """

    title: str
    model: torch.nn.Module
    keys: list
    ours: object
    plain: DataLoader
    expert: DataLoader
    expert_order: np.ndarray | slice


def autocast(device, precision):
    return torch.autocast(device.type, precision, enabled=precision is not None)


def ours(work, precision, out):
    rts.predict(
        work.model, work.ours, out, batch_size=work.plain.batch_size, autocast=precision, engine="local"
    )


def plain_loop(work, device, precision, out):
    with torch.inference_mode(), autocast(device, precision):
        rows = torch.cat([work.model(batch[0].to(device)).float().cpu() for batch in work.plain])
    sides.write(out, work.keys, rows.numpy())


def expert_loop(work, model, device, precision, out):
    """Its copies come from pinned memory and block nothing, and it waits for the device once, at the end."""
    outputs = []
    torch.backends.cudnn.benchmark = True
    with torch.inference_mode(), autocast(device, precision):
        for batch in work.expert:
            inputs = batch[0].to(device, non_blocking=work.expert.pin_memory)
            if inputs.ndim == 4:
                inputs = inputs.contiguous(memory_format=torch.channels_last)
            outputs.append(model(inputs))
        scored = torch.cat(outputs).float().cpu().numpy()
    torch.backends.cudnn.benchmark = False
    rows = np.empty_like(scored)
    rows[work.expert_order] = scored
    sides.write(out, work.keys, rows)


def write_photos(folder: Path, count: int) -> None:
    """JPEGs of 500 x 375. Each has colours of its own, so that rows under the wrong keys would show."""
    rng = np.random.default_rng(0)
    (folder / "0").mkdir(parents=True)
    for number in range(count):
        colours = rng.integers(160, size=3) + rng.integers(96, size=(94, 125, 3))
        photo = Image.fromarray(colours.astype(np.uint8)).resize((500, 375))
        photo.save(folder / "0" / f"{number}.jpg", quality=90)


def rows_in_a_run(model, batch: torch.Tensor) -> int:
    """How many the model scores in `SECONDS_A_RUN`, in float32 and in whole batches."""
    with torch.inference_mode():
        model(batch).cpu()
        began = time.perf_counter()
        model(batch).cpu()
    return len(batch) * max(2, int(SECONDS_A_RUN / (time.perf_counter() - began)))


def image_workloads(folder: Path, device, quick: bool) -> Iterable[Workload]:
    name = "ResNet-18" if quick else "ResNet-50"
    model = sides.image_model(name.lower().replace("-", "")).to(device)
    size = 2 if quick else 256
    count = 2 * size
    if not quick:
        count = rows_in_a_run(model, torch.zeros(size, 3, 224, 224, device=device))
        count = min(count, max(2, PHOTOS_A_CORE * cores() // size) * size, 128 * size)
    write_photos(folder / "photos", 2 * size)
    photos = linked(folder / "photos", count)

    plain = sides.torchvision_folder(photos)
    steps = v2.Compose([v2.Resize(256), v2.CenterCrop(224)])
    decoded = torchvision.datasets.ImageFolder(photos, steps, loader=torchvision.io.decode_image)
    has_our_decoder = find_spec("simplejpeg") is not None
    yield Workload(
        f"{name} on {count:,} JPEGs{'' if has_our_decoder else ', without our decoder'}",
        model,
        keys=[path for path, _ in plain.samples],
        ours=rts.ImageFolder(photos, resize=256, crop=224) if has_our_decoder else plain,
        plain=DataLoader(plain, size, num_workers=cores()),
        expert=DataLoader(decoded, size, num_workers=cores(), pin_memory=can_pin_memory()),
        expert_order=slice(None),
    )

    distinct = torch.stack([image for image, _ in sides.torchvision_folder(folder / "photos")])
    tensors = TensorDataset(distinct[torch.arange(count) % len(distinct)])
    workers = min(cores(), 8)
    whole_batches = BatchSampler(range(count), size, drop_last=False)
    yield Workload(
        f"{name} on {count:,} tensors in memory",
        model,
        keys=list(range(count)),
        ours=tensors,
        plain=DataLoader(tensors, size, num_workers=workers),
        expert=DataLoader(
            tensors, None, sampler=whole_batches, num_workers=workers, pin_memory=can_pin_memory()
        ),
        expert_order=slice(None),
    )


class Encoder(torch.nn.Module):
    """A BERT of MiniLM's size, which averages over the tokens. Token 0 is the padding."""

    def __init__(self, layers: int):
        from transformers import BertConfig, BertModel

        super().__init__()
        torch.manual_seed(0)
        config = BertConfig(
            vocab_size=1000, hidden_size=384, num_hidden_layers=layers, intermediate_size=1536
        )
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids, attention_mask=None):
        mask = input_ids != 0 if attention_mask is None else attention_mask
        states = self.bert(input_ids, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def padded(texts):
    return (pad_sequence(texts, batch_first=True),)


def padded_with_a_mask(texts):
    (ids,) = padded(texts)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def text_workload(device, quick: bool) -> Workload:
    model = Encoder(layers=1 if quick else 6).eval().to(device)
    size = 4 if quick else 256
    count = 3 * size
    if not quick:
        count = rows_in_a_run(model, torch.ones(size, 256, dtype=torch.int64, device=device))
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(4, 0.8, count).clip(4, 256).astype(int)
    texts = [torch.from_numpy(rng.integers(1, 1000, length)) for length in lengths]
    order = np.argsort(-lengths)
    workers = min(cores(), 4)
    return Workload(
        f"BERT on {count:,} texts of mixed length",
        model,
        keys=list(range(count)),
        ours=DataLoader(texts, size, collate_fn=padded_with_a_mask, num_workers=cores()),
        plain=DataLoader(texts, size, collate_fn=padded, num_workers=workers),
        expert=DataLoader(
            texts,
            size,
            sampler=order.tolist(),
            collate_fn=padded,
            num_workers=workers,
            pin_memory=can_pin_memory(),
        ),
        expert_order=order,
    )


def compare(work: Workload, device, precision, folder: Path, quick: bool) -> Iterable[Row]:
    tuned = copy.deepcopy(work.model).to(memory_format=torch.channels_last)
    runs: dict[str, Callable] = {
        "the plain loop": partial(plain_loop, work, device, precision),  # All are compared with the first.
        "ours": partial(ours, work, precision),
        "the expert's loop": partial(expert_loop, work, tuned, device, precision),
    }
    if os.environ.get("COMPILE") and precision:
        runs["the compiled loop"] = partial(expert_loop, work, torch.compile(tuned), device, precision)
    passes, warm = (1, 0) if quick else (2, 1)
    seconds = timed(runs, folder, passes=passes, warm=warm, tolerance=0.05 if precision else 1e-2)
    our_seconds = seconds.pop("ours")
    count = len(work.keys)
    for peer, peers_seconds in seconds.items():
        target = 1.3 if peer == "the plain loop" else 1
        yield Row(
            f"{work.title}, in {'bfloat16' if precision else 'float32'}, against {peer}",
            peers_seconds / our_seconds,
            target=None if quick else target,
            detail=f"{count / our_seconds:,.0f} rows/s against {count / peers_seconds:,.0f}",
        )


def run(quick: bool) -> Iterable[Row]:
    device = resolve_device("auto")
    if device.type == "cpu" and not quick:
        print("This machine has no GPU, so the gpu suite measures nothing.")
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for work in image_workloads(folder, device, quick):
            for precision in None, torch.bfloat16:
                yield from compare(work, device, precision, folder, quick)
        if find_spec("transformers"):
            yield from compare(text_workload(device, quick), device, torch.bfloat16, folder, quick)
