"""Loops under an Accelerator, for two_ranks.py."""

from functools import partial
from unittest import mock

import accelerate
import torch
from accelerate.utils import DataLoaderConfiguration
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, IterableDataset

import ray_torchsource as rts
from ray_torchsource.huggingface import Accelerator

# The Accelerator's class, whether the loader is set up beforehand, and whether it is prepared.
WAYS = {
    "accelerate alone": (accelerate.Accelerator, False, True),
    "ours": (Accelerator, False, True),
    "ours, set up": (Accelerator, True, True),
    "stock, set up": (accelerate.Accelerator, True, True),
    "stock, not prepared": (accelerate.Accelerator, True, False),
}


class Numbers(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def begin(way, loader, **settings):
    kind, is_set_up, is_prepared = WAYS[way]
    accelerator = kind(cpu=True, **settings)
    if is_set_up:
        loader = rts.setup_dataloader(loader)
    return accelerator, accelerator.prepare(loader) if is_prepared else loader


def gathered(way, folder):
    results = {}
    for name, data in {"map": range, "stream": Numbers}.items():
        for length, size in [(7, 2), (7, 1), (9, 4), (1, 4)]:
            accelerator, loader = begin(way, DataLoader(data(length), batch_size=size))
            taken_before = accelerator.gather_for_metrics
            rows = {"tensors": [], "objects": [], "losses": [], "taken before": []}
            for batch in loader:
                rows["tensors"] += accelerator.gather_for_metrics({"x": batch})["x"].tolist()
                rows["objects"] += map(int, accelerator.gather_for_metrics([str(x) for x in batch.tolist()]))
                rows["losses"] += accelerator.gather_for_metrics(torch.ones(()).repeat(size)).tolist()
                rows["taken before"] += taken_before(batch).tolist()
            results[f"{name} {length} {size}"] = rows
    return results


def synced(way, folder):
    results = []
    for data in range(19), Numbers(19):
        accelerator, loader = begin(way, DataLoader(data, batch_size=2), gradient_accumulation_steps=3)
        for _ in range(2):
            results.append([])
            for _ in loader:
                with accelerator.accumulate():
                    results[-1].append(accelerator.sync_gradients)
    return results


def rates(way, folder):
    kind, is_set_up, _ = WAYS[way]
    results = {}
    for sized in "before", "after", "after, and printed before", "by steps, and printed before":
        accelerator = kind(cpu=True)
        loader = DataLoader(range(24), batch_size=2)
        if is_set_up:
            loader = rts.setup_dataloader(loader)
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
        total = len(loader) if "before" in sized else None
        if sized.startswith("after"):
            loader = accelerator.prepare(loader)
            total = len(loader) * accelerator.num_processes
        if sized.startswith("by steps"):
            total = 7 * accelerator.num_processes
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total)
        optimizer, loader, scheduler = accelerator.prepare(optimizer, loader, scheduler)
        results[sized] = []
        for _ in loader:
            optimizer.step()
            scheduler.step()
            results[sized].append(round(scheduler.get_last_lr()[0], 6))
    return results


def resumed(way, folder):
    results = {}
    loaders = {
        "map": lambda: DataLoader(range(21), batch_size=2, shuffle=True),
        "stream": lambda: DataLoader(Numbers(21), batch_size=2),
    }
    for name, new_loader in loaders.items():
        accelerator, loader = begin(way, new_loader())
        seen = []
        for _ in range(3):
            for batch in loader:
                with accelerator.accumulate():
                    seen.append(batch.tolist())
                if len(seen) in (8, 12):
                    accelerator.save_state(folder / f"{way} {name} {len(seen)}")
        accelerator.wait_for_everyone()
        results[name] = {"whole": seen}
        for done, skipped in [(8, None), (8, 2), (8, 3), (8, 1), (12, None), (12, 0), (12, 6)]:
            accelerator, loader = begin(way, new_loader())
            accelerator.load_state(folder / f"{way} {name} {done}")
            rest = loader if skipped is None else accelerator.skip_first_batches(loader, skipped)
            results[name][f"{done} {skipped}"] = [batch.tolist() for batch in rest]
    return results


def plain_loop(folder):
    """An Accelerator exists, and the loop makes no use of it."""
    accelerate.Accelerator(cpu=True)
    original = accelerate.Accelerator.gather_for_metrics
    loader = rts.setup_dataloader(DataLoader(range(7)), mode="eval")
    rows = [batch.item() for batch in loader]
    return {
        "rows": rows,
        "length": len(loader),
        "is_restored": accelerate.Accelerator.gather_for_metrics is original,
    }


def evaluation_that_is_not_prepared(folder):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = rts.setup_dataloader(DataLoader(range(7)), mode="eval")
    return [accelerator.gather_for_metrics(batch).tolist() for batch in loader]


def with_settings(folder):
    def batches(loader, **settings):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**settings))
        try:
            return [batch.tolist() for batch in accelerator.prepare(loader)]
        except ValueError as error:
            return str(error)

    accelerator, loader = begin("ours", DataLoader(range(7), batch_size=2))
    return {
        "split": batches(DataLoader(range(8), batch_size=4), split_batches=True),
        "split, odd": batches(DataLoader(range(8), batch_size=3), split_batches=True),
        "uneven": batches(DataLoader(range(3)), even_batches=False),
        "dispatch": batches(DataLoader(range(3)), dispatch_batches=True),
        "seeds": [batches(DataLoader(range(20), shuffle=True), data_seed=seed) for seed in (1, 1, 2)],
        "gather": [accelerator.gather(batch).tolist() for batch in loader],
        "total_batch_size": loader.total_batch_size,
    }


def tensor_parallel(folder):
    """accelerate builds no mesh on CPUs, so it is given one."""
    torch.manual_seed(torch.distributed.get_rank())
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    with mock.patch.object(Accelerator, "torch_device_mesh", mesh):
        accelerator, loader = begin("ours", DataLoader(range(9), batch_size=2, shuffle=True))
        return [accelerator.gather_for_metrics(batch).tolist() for batch in loader]


SCENARIOS = {
    **{f"gathered, {way}": partial(gathered, way) for way in WAYS if way != "accelerate alone"},
    **{f"synced, {way}": partial(synced, way) for way in WAYS},
    **{f"rates, {way}": partial(rates, way) for way in WAYS if WAYS[way][2]},
    **{f"resumed, {way}": partial(resumed, way) for way in ("ours", "stock, set up")},
    "plain loop": plain_loop,
    "evaluation that is not prepared": evaluation_that_is_not_prepared,
    "settings": with_settings,
    "tensor parallel": tensor_parallel,
}
