"""Fetching a map-style dataset's samples, a chunk at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import Subset

from ray_torchsource._core.fingerprint import Fingerprint, fingerprint
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import (
    GENERATORS,
    DrawWatch,
    Generators,
    RandomStream,
    all_generators,
    seed_all,
)
from ray_torchsource._datasets.kinds import MapStyle


@dataclass(frozen=True)
class Failure:
    """Stands where a sample could not be read."""

    error: Exception


class Chunk(NamedTuple):
    indices: list[int]
    samples: list[Any]


def has_getitems(dataset: Any) -> bool:
    """Whether `__getitems__` exists, and no subclass has put another `__getitem__` over it."""
    for cls in type(dataset).__mro__:
        if callable(vars(cls).get("__getitems__")):
            return cls is not Subset or has_getitems(dataset.dataset)
        if "__getitem__" in vars(cls):
            break
    return False


class Fetcher:
    """Fetches in this thread, under whatever random state it finds."""

    def __init__(self, dataset: MapStyle, *, batched: bool = False) -> None:
        self._dataset = dataset
        self._batched = batched

    def one(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except Exception as error:
            return Failure(error)

    def many(self, indices: list[int]) -> list[Any]:
        if self._batched:
            try:
                samples = self._dataset.__getitems__(indices)  # type: ignore[attr-defined]
                if len(samples) == len(indices):
                    return list(samples)
            except Exception:
                pass  # One by one finds the sample at fault.
        # `one`, written out: a call per sample is a tenth of a cheap dataset's time.
        dataset, samples = self._dataset, []
        for index in indices:
            try:
                samples.append(dataset[index])
            except Exception as error:
                samples.append(Failure(error))
        return samples

    def chunks(self, index_chunks: Iterable[list[int]]) -> Iterator[Chunk]:
        return (Chunk(indices, self.many(indices)) for indices in index_chunks)


class SeededFetcher(Fetcher):
    """Makes each sample's draws a function of (key, index), from the global generators and the dataset's own.

    Seeding costs more than a cheap sample does, so only the generators in `draws` are seeded. When a chunk
    draws from another, that one joins them and the chunk is fetched again, from the dataset that `unread`
    gives.
    """

    def __init__(
        self,
        dataset: MapStyle,
        *,
        batched: bool,
        key: int,
        draws: frozenset[str],
        unread: Callable[[], MapStyle],
        generators: Generators | None = None,
    ) -> None:
        super().__init__(dataset, batched=batched)
        self.key, self.draws, self._unread = key, draws, unread
        self._generators = generators or all_generators(dataset)

    def one(self, index: int) -> Any:
        return self._seeded(index, self._generators)

    def many(self, indices: list[int]) -> list[Any]:
        while True:
            watch = DrawWatch({n: g for n, g in self._generators.items() if n not in self.draws})
            if seeded := {n: g for n, g in self._generators.items() if n in self.draws}:
                samples = [self._seeded(index, seeded) for index in indices]
            else:
                samples = super().many(indices)
            if not (drawn := watch.drawn()):
                return samples
            self.draws |= drawn
            if (dataset := self._unread()) is not self._dataset:
                self._dataset, self._generators = dataset, all_generators(dataset)

    def _seeded(self, index: int, generators: Generators) -> Any:
        seed_all(mix(self.key, index), generators)
        return super().one(index)


class ThreadedFetcher(Fetcher):
    """Keeps `threads` fetches in flight, across chunks too, and gives the samples in order.

    A thread takes `turn` samples at a time.
    """

    def __init__(self, dataset: MapStyle, *, batched: bool, threads: int, turn: int) -> None:
        super().__init__(dataset, batched=batched)
        self._threads, self._turn = threads, turn

    def chunks(self, index_chunks: Iterable[list[int]]) -> Iterator[Chunk]:
        pool = ThreadPoolExecutor(self._threads, thread_name_prefix="rts-io")
        try:
            started = (
                (chunk, pool.submit(self.many, chunk[at : at + self._turn]))
                for chunk in index_chunks
                for at in range(0, len(chunk), self._turn)
            )
            # More than the threads, so that neither a slow fetch at the head nor a block's end idles them.
            window = deque(islice(started, 3 * self._threads))
            samples: list[Any] = []
            while window:
                chunk, future = window.popleft()
                window.extend(islice(started, 1))
                samples += future.result()
                if len(samples) == len(chunk):
                    yield Chunk(chunk, samples)
                    samples = []
        finally:
            pool.shutdown(cancel_futures=True)


def stream_chunks(samples: Iterable[Any], size: int) -> Iterator[Chunk]:
    """Cuts a stream into chunks, numbered by position. A stream that raises ends in a `Failure`."""
    iterator, position = iter(samples), 0
    while True:
        chunk: list[Any] = []
        try:
            chunk.extend(islice(iterator, size))
        except Exception as error:
            yield Chunk(list(range(position, position + len(chunk) + 1)), [*chunk, Failure(error)])
            return
        if chunk:
            yield Chunk(list(range(position, position + len(chunk))), chunk)
        if len(chunk) < size:
            return
        position += size


class Probe(NamedTuple):
    sample: Any
    fingerprint: Fingerprint | None  # None where the sample failed.
    draws: frozenset[str]


def probe(dataset: MapStyle, index: int, own: Generators) -> Probe:
    """Fetches a sample under seeds that are the same in every process. It reseeds `own`, the dataset's."""
    with RandomStream(mix(index)):
        seed_all(mix(index), own)
        watch = DrawWatch({**GENERATORS, **own})
        sample = Fetcher(dataset).one(index)
        failed = sample is None or isinstance(sample, Failure)
        return Probe(sample, None if failed else fingerprint(sample), watch.drawn())
