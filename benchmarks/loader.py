"""`setup_dataloader` against the bare `DataLoader` that it wraps, and the cost of resuming.

A sample is 64 floats and a label, and costs almost nothing to make, so any overhead shows. Batches hold
64. Workers are persistent on both sides. The bare stream shards itself by `get_worker_info()`, and ours
gets the same dataset with `sharding="worker_info"`.
The sides alternate over many short epochs, and the sum of the
labels must agree. Each of several rounds makes new loaders, so that no figure rests on one set of worker
processes. A figure is the bare loader's median time over ours, each averaged over the rounds.

The row with random augmentation has pictures for samples, and pays for seeding each one.

Resuming is the time from `load_state_dict` to the tenth batch of a shuffled epoch, at 90% over at 0%. The
two do the same work, so the target allows 5% for noise.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import ray_torchsource as rts
from benchmarks.harness import Row, race

BATCH_SIZE = 64


class Augmented(TensorDataset):
    """A 32 x 32 picture, randomly cropped, flipped and made noisy."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        image, label = super().__getitem__(index)
        top, left = torch.randint(9, (2,)).tolist()
        image = torch.nn.functional.pad(image, (4, 4, 4, 4))[:, top : top + 32, left : left + 32]
        if torch.rand(()) < 0.5:
            image = image.flip(2)
        return image + 0.1 * torch.randn(3, 32, 32), label


class Stream(IterableDataset):
    def __init__(self, features: torch.Tensor) -> None:
        self.features = features

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        worker = get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        for index in range(start, len(self.features), step):
            yield self.features[index], index


def label_sum(loader: Iterable[Any]) -> int:
    return sum(int(labels.sum()) for _, labels in loader)


def throughput(
    name: str, dataset: Any, workers: int, rounds: int, passes: int, sharding: str, target: float | None
) -> Row:
    def bare() -> DataLoader:
        shuffle = not isinstance(dataset, IterableDataset)
        return DataLoader(dataset, BATCH_SIZE, shuffle, num_workers=workers, persistent_workers=workers > 0)

    def one_round() -> dict[str, float]:
        loaders = {"bare": bare(), "ours": rts.setup_dataloader(bare(), device=None, sharding=sharding)}
        return race({side: partial(label_sum, loader) for side, loader in loaders.items()}, passes=passes)

    results = [one_round() for _ in range(rounds)]
    seconds = {side: fmean(result[side] for result in results) for side in results[0]}
    detail = f"{seconds['ours'] * 1e3:.1f} ms an epoch, against {seconds['bare'] * 1e3:.1f} ms"
    return Row(f"{name}, {workers} workers", seconds["bare"] / seconds["ours"], target=target, detail=detail)


def resuming(passes: int) -> Row:
    length = 10**8
    loader = rts.setup_dataloader(DataLoader(range(length), BATCH_SIZE, shuffle=True), device=None)
    start = loader.state_dict()

    def first_batches(position: int) -> int:
        loader.load_state_dict(start | {"position": position})
        return sum(map(len, islice(loader, 10)))

    sides = {"start": partial(first_batches, 0), "resume": partial(first_batches, length * 9 // 10)}
    seconds = race(sides, passes=passes)
    return Row(
        "resuming at 90% of 10^8 samples, over starting",
        seconds["resume"] / seconds["start"],
        target=1.05,
        at_most=True,
        detail=f"{seconds['resume'] * 1e3:.2f} ms, against {seconds['start'] * 1e3:.2f} ms",
    )


def run(quick: bool) -> Iterable[Row]:
    torch.set_num_threads(1)
    length, rounds, passes = (512, 1, 2) if quick else (16_384, 4, 11)
    features = torch.randn(length, 64)
    indexed, stream = TensorDataset(features, torch.arange(length)), Stream(features)
    pictures = Augmented(torch.randn(length // 8, 3, 32, 32), torch.arange(length // 8))
    for workers in (0, 2):
        count = passes if workers else 4 * passes
        yield throughput("map-style, shuffled", indexed, workers, rounds, count, "auto", 0.97)
        yield throughput("map-style, random augmentation", pictures, workers, rounds, passes, "auto", 0.9)
        yield throughput("stream", stream, workers, rounds, count, "worker_info", 0.97)
    yield resuming(30 * passes)
