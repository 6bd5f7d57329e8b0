"""Streams with CPU work per sample: `rts.from_torch` against `ray.data.from_torch`.

Each side is consumed in the way that is fastest for it, and sums both fields of every row. A bare pool
of processes does the same work beside them, to show how much this machine's cores can gain.
"""

import multiprocessing
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import ray

import ray_torchsource as rts
from benchmarks.harness import Row, race
from benchmarks.workloads import crunch


class Sharded:
    def __init__(self, length: int, shard_index: int = 0, num_shards: int = 1) -> None:
        self.ids = range(shard_index, length, num_shards)

    def __iter__(self) -> Iterator[dict]:
        return (crunch({"id": number}) for number in self.ids)


def hugging_face(length: int) -> Any:
    import datasets

    return datasets.Dataset.from_dict({"id": range(length)}).to_iterable_dataset(num_shards=4).map(crunch)


def ours(data: ray.data.Dataset) -> int:
    return sum(int((batch["id"] + batch["value"]).sum()) for batch in rts.iter_torch_batches(data))


def peer(data: ray.data.Dataset) -> int:
    batches = data.iter_batches(batch_size=None)
    return sum(item["id"] + item["value"] for batch in batches for item in batch["item"])


def work(ids: range) -> int:
    return sum(row["id"] + row["value"] for row in map(crunch, ({"id": number} for number in ids)))


def bare(pool: Any, length: int) -> int:
    return sum(pool.imap_unordered(work, [range(first, length, 100) for first in range(100)]))


def run(quick: bool) -> Iterator[Row]:
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        yield from compare(pool, 400 if quick else 16_000, passes=1 if quick else 5)


def compare(pool: Any, length: int, passes: int) -> Iterator[Row]:
    ray.init(include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    for name, kind in ("A stream sharded by its factory", Sharded), ("A Hugging Face stream", hugging_face):
        factory = partial(kind, length)
        sides = {
            "ours": partial(ours, rts.from_torch(factory)),
            "peer": partial(peer, ray.data.from_torch(factory())),
            "bare": partial(bare, pool, length),
        }
        seconds = race(sides, passes=passes)
        rate = {side: f"{length / taken:,.0f}" for side, taken in seconds.items()}
        detail = f"{rate['ours']} rows/s; Ray's {rate['peer']}; a bare pool {rate['bare']}"
        yield Row(name, seconds["peer"] / seconds["ours"], target=1.7, detail=detail)
