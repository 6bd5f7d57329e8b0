"""Small datasets whose samples are their own ids, and ways to read a loader."""

import contextlib
import multiprocessing
import os
import random
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import ray_torchsource as rts


class Ids(IterableDataset):
    def __init__(self, stop, start=0):
        self.ids = list(range(start, stop))

    def __iter__(self):
        return iter(self.ids)


class SizedIds(Ids):
    def __len__(self):
        return len(self.ids)


class ShuffledIds(Ids):
    """Draws from all three global generators, for every sample."""

    def __iter__(self):
        left = list(self.ids)
        while left:
            draw = random.randrange(99) + int(abs(np.random.randn()) * 99) + int(torch.randint(99, ()))
            yield left.pop(draw % len(left))


class SelfSharding(Ids):
    def __iter__(self):
        worker = get_worker_info()
        return iter(self.ids if worker is None else self.ids[worker.id :: worker.num_workers])


class Buckets:
    """A batch sampler with no length: even and odd ids never meet, and batches differ in size."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        batches = []
        for parity, size in ((0, 2), (1, 3)):
            ids = random.sample(range(parity, self.length, 2), len(range(parity, self.length, 2)))
            batches += [ids[start : start + size] for start in range(0, len(ids), size)]
        yield from random.sample(batches, len(batches))


def pipe(length):
    return IterableWrapper(range(length)).shuffle().sharding_filter()


def setup(dataset, *, uneven="pad", sharding="auto", seed=0, **arguments):
    loader = DataLoader(dataset, **arguments)
    return rts.setup_dataloader(loader, device=None, uneven=uneven, sharding=sharding, seed=seed)


def default(dataset, **arguments):
    return rts.setup_dataloader(DataLoader(dataset, **arguments))


def batches(loader):
    return [torch.as_tensor(batch).reshape(-1).tolist() for batch in loader]


def flat(lists):
    return [item for inner in lists for item in inner]


def ids(loader):
    return flat(batches(loader))


@contextlib.contextmanager
def as_rank(index, count):
    """The place that torchrun gives a process that starts no process group."""
    torch.seed()  # A seed that another test has set would be refused here.
    with mock.patch.dict(os.environ, RANK=str(index), WORLD_SIZE=str(count)):
        yield


def on_ranks(count, job):
    results = []
    for index in range(count):
        with as_rank(index, count):
            results.append(job())
    return results


class Noisy:
    """(index, draw). The draws come from each of the generators that `kinds` names."""

    def __init__(self, length, kinds=("random", "numpy", "torch", "held"), every=1):
        self.length, self.kinds, self.every = length, kinds, every
        self.rng = np.random.default_rng()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        draw = {
            "random": random.random,
            "numpy": np.random.randn,
            "torch": lambda: torch.rand(()).item(),
            "held": self.rng.random,
            "unseeded": lambda: np.random.default_rng().random(),
        }
        return index, float(sum(draw[kind]() for kind in self.kinds if (index + 1) % self.every == 0))


def two_epochs():
    """One data set-up that every launcher runs unchanged."""
    loaders = {
        "map": DataLoader(range(24), batch_size=4, shuffle=True),
        "stream": DataLoader(ShuffledIds(24), batch_size=4, num_workers=2),
        "pipe": DataLoader(pipe(24), batch_size=4),
    }
    ready = {name: rts.setup_dataloader(loader) for name, loader in loaders.items()}
    return {name: [ids(loader), ids(loader)] for name, loader in ready.items()}


def assert_each_sample_once_per_epoch(results_by_rank):
    for name in ("map", "stream", "pipe"):
        shares = [results[name] for results in results_by_rank]
        for epoch in range(2):
            assert sorted(flat(share[epoch] for share in shares)) == list(range(24))
            assert {len(share[epoch]) for share in shares} == {24 // len(shares)}
        assert shares[0][0] != shares[0][1]


class Faulty:
    def __init__(self, length, bad=(), none=()):
        self.length, self.bad, self.none = length, bad, none

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"cannot open {index}")
        return None if index in self.none else index


class Stateful(IterableDataset):
    """(number, draw), sharded by worker. With `uneven`, worker 0 gets a quarter. `reads` counts samples."""

    reads = multiprocessing.Value("i", 0)

    def __init__(self, length, uneven=False):
        self.length, self.uneven, self.at = length, uneven, 0

    def __iter__(self):
        worker = get_worker_info()
        index, count = (worker.id, worker.num_workers) if worker else (0, 1)
        own = [
            n for n in range(self.length) if (min(n % 4, count - 1) if self.uneven else n % count) == index
        ]
        while self.at < len(own):
            self.at += 1
            with self.reads.get_lock():
                self.reads.value += 1
            yield own[self.at - 1], torch.randint(1000, ()).item() + random.randrange(1000)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]
