"""Reading a stream in DataLoader workers, and joining their last, short batches."""

import os
import pickle
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import seed_all
from ray_torchsource._core.torch_compat import EmulatedWorker, iterate_as_worker
from ray_torchsource._loader.lockstep import pack
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.readers import Reader, ShardStart, Stream
from ray_torchsource._loader.source import iterate, rebuild


def unchanged(batch: Any) -> Any:
    return batch


class Batching:
    """A DataLoader's rules for turning samples into batches."""

    def __init__(self, batch_size: int | None, drop_last: bool, collate_fn: Callable[[Any], Any]) -> None:
        self.size = batch_size or 1
        self.drop_last = drop_last
        self._grouped = batch_size is not None
        self._collate_fn = collate_fn

    def keeps(self, samples: list[Any]) -> bool:
        return len(samples) == self.size or not self.drop_last

    def collate(self, samples: list[Any]) -> Any:
        return self._collate_fn(samples if self._grouped else samples[0])


class Workers:
    def __init__(self, loader: DataLoader, stream: Stream, batching: Batching, seed: int) -> None:
        self.count = loader.num_workers
        self._batching = batching
        self._seed = seed
        self._dataset = _WorkerDataset(stream, batching, seed)
        init = loader.worker_init_fn and _InitFn(loader.worker_init_fn)
        self._loader = rebuild(
            loader, self._dataset, batch_size=None, collate_fn=unchanged, worker_init_fn=init
        )

    def start(self, epoch: int, rank: int, dealt_to: Ranks) -> tuple[list[ShardStart], Iterator[Any]]:
        self._dataset.announce(epoch, rank, dealt_to)
        messages = iterate(self._loader, mix(self._seed, epoch, rank))
        # torch asks its workers in turn, so their starts come first.
        starts = [message.content for message in islice(messages, self.count)]
        return starts, self._joined(messages)

    def _joined(self, messages: Iterator[Any]) -> Iterator[Any]:
        tails: list[Any] = []
        for message in messages:
            if type(message) is _Message:
                tails += pickle.loads(message.content)
            else:
                yield message
        for start in range(0, len(tails), self._batching.size):
            if self._batching.keeps(samples := tails[start : start + self._batching.size]):
                yield self._batching.collate(samples)


class _Message:
    """Anything but a batch: first a worker's `ShardStart`, and last its pickled tail."""

    def __init__(self, content: Any) -> None:
        self.content = content


class _WorkerDataset(IterableDataset):
    """What each worker iterates over."""

    def __init__(self, stream: Stream, batching: Batching, seed: int) -> None:
        self.stream = stream
        self._batching = batching
        self._seed = seed
        self._shared = torch.zeros(4, dtype=torch.int64, device="cpu")
        self._owner: int | None = None

    def announce(self, epoch: int, rank: int, dealt_to: Ranks) -> None:
        # Persistent workers keep their copy of this object, so only shared memory reaches them. It is a
        # rank's own: a launcher that forks or pickles the loader must not share it among ranks.
        if self._owner != (owner := os.getpid()):
            self._shared, self._owner = self._shared.clone().share_memory_(), owner
        self._shared.copy_(torch.tensor([epoch, rank, dealt_to.index, dealt_to.count], device="cpu"))

    def __iter__(self) -> Iterator[Any]:
        worker, batching = get_worker_info(), self._batching
        assert worker is not None
        epoch, rank, share, shares = self._shared.tolist()
        # Anew for each pass, or a persistent worker's draws would depend on the passes before.
        seed_all(mix(self._seed, epoch, rank, worker.id, 0))
        index, count = worker.id * shares + share, worker.num_workers * shares
        reader = Reader(
            self.stream, seed=self._seed, epoch=epoch, rank=rank, index=index, count=count, size=batching.size
        )
        yield _Message(reader.start)
        for samples in reader:
            if len(samples) < batching.size and worker.num_workers > 1 and (tail := _pack_tail(samples)):
                yield _Message(tail)
            elif batching.keeps(samples):
                yield batching.collate(samples)


def _pack_tail(samples: list[Any]) -> bytes | None:
    try:
        return pack(samples)
    except (TypeError, AttributeError, pickle.PicklingError):
        # Samples that only their collate_fn makes picklable stay a short batch, as in a bare DataLoader.
        return None


class _InitFn:
    """Runs the user's worker_init_fn, which expects `get_worker_info().dataset` to be the user's."""

    def __init__(self, fn: Callable[[int], None]) -> None:
        self._fn = fn

    def __call__(self, worker_id: int) -> None:
        real: Any = get_worker_info()
        worker = EmulatedWorker(real.id, real.num_workers, real.seed, real.dataset.stream.dataset)
        next(iterate_as_worker(map(self._fn, [worker_id]), worker))
