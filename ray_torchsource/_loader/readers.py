"""How a stream is divided among its readers: every worker of every rank, or the ranks themselves."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterDataPipe

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.fingerprint import stored_checksum
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._core.torch_compat import is_split_by_node
from ray_torchsource._datasets.streams import Shard, find_split, read_shard
from ray_torchsource._loader.state import HEAD


class Stream(ABC):
    """`max_shards` is None for any number. With `already_split`, each rank has data of its own."""

    dataset: Any
    max_shards: int | None
    already_split: bool

    @abstractmethod
    def read(self, shard: Shard, rank: int) -> Iterator[Any]: ...

    def before_workers(self, epoch: int) -> None:  # noqa: B027
        """Runs in the rank's own process, at the start of each pass."""

    def unsplit_start(self, seed: int) -> int:
        """A digest of how the whole stream begins here, or 0 where ranks need not compare that."""
        return 0

    def shards(self, readers: int) -> int:
        """The most shards that can each have the same number of readers."""
        most = min(readers, self.max_shards or readers)
        return next(count for count in range(most, 0, -1) if readers % count == 0)


class SplitStream(Stream):
    """Split at its source as far as that is safe."""

    def __init__(self, dataset: Any, sharding: str, *, already_split: bool) -> None:
        self.dataset = dataset
        split = find_split(dataset, sharding)
        self.max_shards = split.max_shards
        self.already_split = already_split
        self._sharding = sharding
        self._may_split_by_rank = sharding == "worker_info" and split.kind == "stream"

    def unsplit_start(self, seed: int) -> int:
        """A stream that also takes a share by rank would be split twice, and lose samples."""
        if not self._may_split_by_rank:
            return 0
        self._may_split_by_rank = False
        starts = set()
        # Twice, since a start that does not repeat proves nothing. A copy keeps the files that it opens.
        for _ in range(2):
            with RandomStream(seed):
                samples = read_shard(copy.copy(self.dataset), Shard(0, 1, seed), self._sharding)
                starts.add(stored_checksum(list(islice(samples, HEAD))))
        return starts.pop() if len(starts) == 1 else 0

    def read(self, shard: Shard, rank: int) -> Iterator[Any]:
        return read_shard(self.dataset, shard, self._sharding)


class UntouchedStream(Stream):
    """Iterated as a bare DataLoader would, in sight of the real ranks and workers."""

    max_shards = None
    already_split = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def read(self, shard: Shard, rank: int) -> Iterator[Any]:
        self.before_workers(shard.epoch or 0)
        return iter(self.dataset)

    def before_workers(self, epoch: int) -> None:
        # Hugging Face keeps its epoch in unlocked shared memory. Once it is set here, no worker writes to it.
        if hasattr(type(self.dataset), "set_epoch") and getattr(self.dataset, "epoch", None) != epoch:
            self.dataset.set_epoch(epoch)


def stream_for(dataset: Any, sharding: str) -> Stream:
    if is_instance(dataset, "datasets", "IterableDataset") and is_split_by_node(dataset):
        return UntouchedStream(dataset)
    if sharding != "none":
        return SplitStream(dataset, sharding, already_split=False)
    # These do not divide themselves among workers: a DataLoader does it for them.
    if isinstance(dataset, IterDataPipe):
        return SplitStream(dataset, "auto", already_split=True)
    return UntouchedStream(dataset)


@dataclass(frozen=True)
class ShardStart:
    """What a reader found at the start of its shard. `first` is 0 if that was nothing."""

    shard: int
    first: int


class Reader:
    """One reader's samples, in lists of `size`. Only the last list can be short.

    Where readers outnumber shards, several read copies of one shard, and each keeps every n-th sample.
    """

    def __init__(
        self, stream: Stream, *, seed: int, epoch: int, rank: int, index: int, count: int, size: int
    ) -> None:
        shards = stream.shards(count)
        self._copy, shard = divmod(index, shards)
        self._copies = count // shards
        self._size = size
        own_seed = mix(seed, epoch, shard, rank + 1 if stream.already_split else 0)
        self._randomness = RandomStream(own_seed, per_batch=True, share_python=self._copies == 1)
        with self._randomness:
            samples = stream.read(Shard(shard, shards, seed, epoch), rank)
            head = list(islice(samples, min(HEAD, size * self._copies)))
        self.start = ShardStart(shard, stored_checksum(head) if head else 0)
        self._samples = chain(head, samples)

    def __iter__(self) -> Iterator[list[Any]]:
        while True:
            # All copies stop at the same places, since exchanging NumPy's generator drops a cached draw.
            with self._randomness:
                run = list(islice(self._samples, self._copy, self._size * self._copies, self._copies))
            if not run:
                return
            yield run
