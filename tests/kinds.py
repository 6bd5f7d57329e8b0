"""The numbers 0 to N - 1, as each kind of dataset. Ray's workers import this module."""

import random
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import ray_torchsource as rts

N = 16


def number(sample):
    if isinstance(sample, Mapping | tuple | list):
        return number(next(iter(sample.values() if isinstance(sample, Mapping) else sample)))
    return int(np.asarray(sample).flat[0])


def numbers(samples):
    return list(map(number, samples))


def write_files(folder):
    import webdataset

    np.save(folder / "tokens.npy", np.arange(N + 1, dtype=np.uint16))
    pq.write_table(pa.table({"n": range(N)}), folder / "rows.parquet", row_group_size=3)
    with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=N // 4, verbose=0) as writer:
        for n in range(N):
            writer.write({"__key__": str(n), "cls": n})
    return folder


def map_style(folder):
    return list(range(N))


def tensors(folder):
    return TensorDataset(torch.arange(N))


def nanoset(folder):
    return rts.Nanoset(folder / "tokens.npy", sequence_length=1)


def parquet(folder):
    return rts.ParquetDataset(folder / "rows.parquet", shuffle=True)


def hugging_face(folder):
    import datasets

    return datasets.Dataset.from_dict({"n": range(N)}).to_iterable_dataset(num_shards=4).shuffle(seed=0)


def datapipe(folder):
    return IterableWrapper(range(N)).shuffle().sharding_filter()


def web_dataset(folder):
    import webdataset

    shards = webdataset.WebDataset(str(folder / "{0..3}.tar"), shardshuffle=False)
    return shards.compose(_in_any_order).decode().to_tuple("cls")


def _in_any_order(samples):
    samples = list(samples)
    yield from random.Random(get_worker_info().seed if get_worker_info() else random.random()).sample(
        samples, len(samples)
    )


class Plain(IterableDataset):
    epoch = 0

    def __init__(self, folder):
        pass

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(N), N))


class SelfSharding(Plain):
    def __iter__(self):
        worker, everything = get_worker_info(), list(super().__iter__())
        return iter(everything[worker.id :: worker.num_workers] if worker else everything)
