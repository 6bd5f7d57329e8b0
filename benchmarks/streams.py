"""Streams with CPU work per sample: `rts.from_torch` against `ray.data.from_torch`.

Each side is consumed in the way that is fastest for it, and sums both fields of every row.
"""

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


def run(quick: bool) -> Iterator[Row]:
    ray.init(include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    length = 400 if quick else 16_000
    for name, kind in ("A stream sharded by its factory", Sharded), ("A Hugging Face stream", hugging_face):
        factory = partial(kind, length)
        sides = {
            "ours": partial(ours, rts.from_torch(factory)),
            "peer": partial(peer, ray.data.from_torch(factory())),
        }
        seconds = race(sides)
        detail = f"{length / seconds['ours']:,.0f} rows/s; Ray's {length / seconds['peer']:,.0f}"
        yield Row(name, seconds["peer"] / seconds["ours"], target=1.7, detail=detail)
