"""Each kind of data under `setup_dataloader`, against the bare `DataLoader`, in distinct samples a second.

A sample costs 100 microseconds of computing, or 1 ms in the last row, and batches hold 32. Both sides get
the same dataset and no option, and start their workers anew in each epoch. Where the bare loader's workers
repeat each other, its repeats do not count. Both sides must give the same distinct samples.

The row with many parts is a `ConcatDataset` of 500 that each hold a generator, with free samples.
"""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import webdataset
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import ray_torchsource as rts
from benchmarks.harness import Row, race

BATCH_SIZE = 32
SHARDS = 8
TARGET = 0.95


def work(number: int, seconds: float = 1e-4) -> dict[str, Any]:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return {"id": number, "x": np.full(64, number, np.float32)}


class Indexed:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return work(index)


class Whole(IterableDataset):
    def __init__(self, length: int) -> None:
        self.length = length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(work, range(self.length))


class ByWorker(Whole):
    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        return map(work, range(worker.id, self.length, worker.num_workers) if worker else range(self.length))


class Part:
    def __init__(self, number: int) -> None:
        self.number, self.rng = number, np.random.default_rng(number)

    def __len__(self) -> int:
        return 20

    def __getitem__(self, index: int) -> float:
        return self.rng.random()


def rows(length: int, start: int = 0) -> Any:
    table = datasets.Dataset.from_dict({"id": range(start, start + length)})
    return table.to_iterable_dataset(num_shards=SHARDS)


def of_row(row: dict[str, Any], seconds: float = 1e-4) -> dict[str, Any]:
    return work(row["id"], seconds)


def of_rows(batch: dict[str, Any]) -> dict[str, Any]:
    return {"x": [work(number)["x"] for number in batch["id"]]}


def interleaved(length: int) -> Any:
    parts = [rows(length // 2), rows(length // 2, length // 2)]
    return datasets.interleave_datasets(parts, stopping_strategy="all_exhausted").map(of_row)


def tar_files(folder: Path, length: int) -> Any:
    paths = [str(folder / f"{shard}.tar") for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            for number in range(shard, length, SHARDS):
                writer.write({"__key__": str(number), "cls": number})
    return webdataset.WebDataset(paths, shardshuffle=100).shuffle(500).map(lambda s: work(int(s["cls"])))


def distinct(loader: Iterable[Any]) -> set[int]:
    return {number for batch in loader for number in batch["id"].tolist()}


def throughput(name: str, dataset: Any, workers: int, passes: int) -> Row:
    def bare() -> DataLoader:
        return DataLoader(dataset, BATCH_SIZE, isinstance(dataset, Indexed) or None, num_workers=workers)

    loaders = {"bare": bare(), "ours": rts.setup_dataloader(bare(), device=None)}
    seconds = race({side: partial(distinct, loader) for side, loader in loaders.items()}, passes=passes)
    detail = f"{seconds['ours'] * 1e3:.0f} ms an epoch, against {seconds['bare'] * 1e3:.0f} ms"
    return Row(f"{name}, {workers} workers", seconds["bare"] / seconds["ours"], target=TARGET, detail=detail)


def many_parts(passes: int) -> Row:
    """Each pass has a new loader, so finding the generators counts too."""
    dataset, samples = ConcatDataset([Part(number) for number in range(500)]), 640

    def read(set_up: Callable[[DataLoader], Any]) -> int:
        sampler = range(0, len(dataset), len(dataset) // samples)[:samples]
        return sum(map(len, set_up(DataLoader(dataset, BATCH_SIZE, sampler=sampler))))

    sides = {"bare": partial(read, iter), "ours": partial(read, rts.setup_dataloader)}
    seconds = race(sides, passes=passes)
    more = (seconds["ours"] - seconds["bare"]) / samples * 1e6
    detail = f"{seconds['ours'] * 1e3:.1f} ms, against {seconds['bare'] * 1e3:.1f} ms"
    return Row("500 parts with a generator each: more for a sample", more, "µs", 20, True, detail)


def run(quick: bool) -> Iterable[Row]:
    torch.set_num_threads(1)
    length, passes = (256, 1) if quick else (8192, 7)
    with tempfile.TemporaryDirectory() as folder:
        kinds = {
            "map-style, shuffled": Indexed(length),
            "a stream that does not split": Whole(length),
            "a stream that splits by worker": ByWorker(length),
            "DataPipe": IterableWrapper(range(length)).shuffle().sharding_filter().map(work),
            "WebDataset, shuffled": tar_files(Path(folder), length),
            "Hugging Face stream": rows(length).map(of_row),
            "Hugging Face stream, batched map": rows(length).map(of_rows, batched=True, batch_size=256),
            "Hugging Face streams, interleaved": interleaved(length),
        }
        for name, dataset in kinds.items():
            for workers in (0, 2):
                yield throughput(name, dataset, workers, passes)
    slow = rows(length // 4).shuffle(seed=0).map(partial(of_row, seconds=1e-3))
    yield throughput("Hugging Face stream, shuffled, with a map of 1 ms", slow, 2, passes)
    yield many_parts(3 * passes)
