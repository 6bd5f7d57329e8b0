"""The loaders whose states are kept in tests/samples. Run as a script, it prints a new sample."""

import json
import random
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import ray_torchsource as rts
from tests._loader import streams
from tests._loader.data import Buckets, Ids, SelfSharding, ShuffledIds, Stateful, on_ranks, pipe

STAGES = """
parallelism: {{dp: 1}}
tokens: {{sequence_length: 1, train_steps: 30, micro_batch_size: 1, batch_accumulation_per_replica: 1}}
data_stages:
- {{start_training_step: 1, data: {{seed: 1, dataset: {{dataset_path: {0}}}}}}}
- {{start_training_step: 10, data: {{seed: 2, dataset: {{dataset_path: {0}}}}}}}
"""


def numbers(samples):
    values = (next(iter(sample.values())) if isinstance(sample, dict) else sample for sample in samples)
    return [int(np.asarray(value).flat[0]) for value in values]


class Coins(Ids):
    def __iter__(self):
        return (number + 100 * random.randrange(9) for number in self.ids)


class Part:
    def __init__(self, number):
        self.number, self.rng = number, np.random.default_rng(0)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return 1000 * self.number + self.rng.integers(1000)


def split_in_init(_):
    worker = get_worker_info()
    worker.dataset.ids = worker.dataset.ids[worker.id :: worker.num_workers]


def web_dataset(folder):
    import webdataset

    paths = sorted(map(str, (folder / "5").iterdir()))
    return webdataset.WebDataset(paths, shardshuffle=False).map(lambda sample: int(sample["cls"]))


def makers(folder):
    streams.write_tars(folder)
    tokens, rows, config = folder / "tokens.npy", folder / "rows.parquet", folder / "run.yaml"
    np.save(tokens, np.arange(41, dtype=np.uint16))
    pq.write_table(pa.table({"n": range(21)}), rows, row_group_size=4)
    config.write_text(STAGES.format(tokens))

    def parquet():
        return rts.ParquetDataset(rows, shuffle=True)

    return {
        "shuffled": lambda: (range(21), {"shuffle": True}),
        "sampler": lambda: (range(21), {"sampler": WeightedRandomSampler(range(21), 21)}),
        "batch sampler": lambda: (range(21), {"batch_sampler": Buckets(21), "batch_size": 1}),
        "distributed sampler": lambda: (range(21), {"sampler": DistributedSampler(range(21), 2, 1)}),
        "stream that shuffles": lambda: (ShuffledIds(21), {}),
        "stream that draws": lambda: (Coins(21), {}),
        "self-sharding": lambda: (SelfSharding(21), {}),
        "pipe": lambda: (pipe(21), {}),
        "parquet": lambda: (parquet(), {}),
        "chained parquet": lambda: (parquet() + parquet(), {}),
        "stream with a state": lambda: (Stateful(41), {}),
        "self-sharding, unasked": lambda: (SelfSharding(21), {}),
        "split in init": lambda: (Ids(41), {"worker_init_fn": split_in_init}),
        "hugging face": lambda: (streams.rows(41, 4), {}),
        "shuffled hugging face": lambda: (streams.rows(21, 4).shuffle(seed=0, buffer_size=4), {}),
        "webdataset": lambda: (web_dataset(folder), {}),
        "many parts": lambda: (ConcatDataset(map(Part, range(11))), {"shuffle": True}),
        "list shuffled in place": lambda: (streams.InPlace(21), {}),
        "blend": lambda: (rts.Blend({"a": range(9), "b": range(10, 30)}, [1, 2]), {}),
        "nanoset": lambda: (rts.Nanoset(tokens, sequence_length=1, num_samples=21), {}),
        "second stage": lambda: (rts.Nanoset.from_config(config, stage=1), {}),
    }


def build(name, make, workers, **options):
    dataset, arguments = make()
    loader = DataLoader(dataset, num_workers=workers, collate_fn=numbers, **{"batch_size": 2} | arguments)
    return rts.setup_dataloader(
        loader, sharding="worker_info" if name == "self-sharding" else "auto", **options
    )


def record(name, make, workers):
    loader = build(name, make, workers, seed=5)
    loader.set_epoch(1)
    batches = iter(loader)
    list(islice(batches, 4 if name in ("stream with a state", "hugging face") else 2))
    return loader.state_dict(), list(batches)


if __name__ == "__main__":
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for name, make in makers(Path(folder)).items():
            for ranks, workers in (1, 0), (2, 2):
                states, rests = zip(*on_ranks(ranks, lambda: record(name, make, workers)), strict=True)  # noqa: B023
                lines.append(
                    json.dumps({"name": name, "workers": workers, "state": states[0], "rest": rests})
                )
    sys.stdout.write("\n".join(lines) + "\n")
