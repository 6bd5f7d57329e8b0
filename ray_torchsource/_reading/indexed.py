"""Fetching a map-style dataset's samples, a chunk at a time."""

import os
import re
import reprlib
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from traceback import format_exception
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ray_torchsource._core.fingerprint import Fingerprint, fingerprint
from ray_torchsource._core.hangs import named_if_stuck
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import (
    GENERATORS,
    DrawWatch,
    Generators,
    RandomStream,
    all_generators,
    seed_all,
)
from ray_torchsource._core.storage import redact
from ray_torchsource._datasets.keyed import own_keyed
from ray_torchsource._datasets.kinds import MapStyle

_FILE_NAME = re.compile(r"[^\n]{1,4096}\.[A-Za-z][A-Za-z0-9]{0,7}")


@dataclass(frozen=True)
class Failure:
    """Stands where a sample could not be read."""

    error: Exception
    in_conversion: bool = False  # It was fetched, so even a stream can go on.
    key: Any = None  # Where a job's key is a field of the sample, and is known all the same.

    def __deepcopy__(self, copies: dict[int, Any]) -> "Failure":
        """Samples are copied where a dataset may refill them, and an error's copy has no traceback."""
        return self


def is_good(sample: Any) -> bool:
    """Whether a fetch gave a sample, and neither None nor a `Failure`."""
    return sample is not None and not isinstance(sample, Failure)


class BadSample(NamedTuple):
    """A failure as text, which any process can take."""

    at: int
    reason: str
    trace: str = ""
    ends_stream: bool = False

    @classmethod
    def of(cls, index: int, sample: Failure | None, *, in_stream: bool = False) -> "BadSample":
        if sample is None:
            return cls(index, "it is None, unlike the other samples")
        reason, trace = f"{type(sample.error).__name__}: {sample.error}", format_exception(sample.error)
        return cls(index, redact(reason), redact("".join(trace)), in_stream and not sample.in_conversion)


class Chunk(NamedTuple):
    indices: list[int]
    samples: list[Any]

    def good(self) -> list[Any]:
        return list(filter(is_good, self.samples))


def has_getitems(dataset: Any) -> bool:
    """Whether `__getitems__` exists, and no subclass has put another `__getitem__` over it."""
    for cls in type(dataset).__mro__:
        if callable(vars(cls).get("__getitems__")):
            return cls is not Subset or has_getitems(dataset.dataset)
        if "__getitem__" in vars(cls):
            break
    return False


def file_of(dataset: Any, index: int) -> str | None:
    """The file behind a sample, where the dataset keeps a list with one for each."""
    if isinstance(dataset, Subset):
        return file_of(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return file_of(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    if (keyed := own_keyed(dataset)) is not None:
        return str(keyed.keys(np.array([index]))[0])
    for listed in getattr(dataset, "__dict__", {}).values():
        if isinstance(listed, list | tuple) and len(listed) == len(dataset):
            entry = listed[index]
            entry = entry[0] if isinstance(entry, list | tuple) and entry else entry
            if isinstance(entry, os.PathLike) or (isinstance(entry, str) and _FILE_NAME.fullmatch(entry)):
                return str(entry)
    return None


def _sample_in_hand(variables: dict[str, Any]) -> str:
    dataset = variables["self"]._dataset
    name = type(dataset).__name__
    if "index" not in variables:
        return f"One of the samples {reprlib.repr(variables['indices'])} of {name}"
    file = file_of(dataset, variables["index"])
    return f"Sample {variables['index']} of {name}" + (f" ({redact(file)})" if file else "")


class Fetcher:
    """Fetches in this thread, under whatever random state it finds. The samples in `fatal` fail unfetched."""

    fatal: Mapping[int, Exception] = MappingProxyType({})

    def __init__(self, dataset: MapStyle, *, batched: bool = False) -> None:
        self._dataset = dataset
        self.batched = batched

    @named_if_stuck(_sample_in_hand)
    def one(self, index: int) -> Any:
        try:
            return Failure(self.fatal[index]) if index in self.fatal else self._dataset[index]
        except Exception as error:
            return Failure(error)

    @named_if_stuck(_sample_in_hand)
    def many(self, indices: list[int]) -> list[Any]:
        if self.fatal and not self.fatal.keys().isdisjoint(indices):
            return [Fetcher.one(self, index) for index in indices]
        if self.batched:
            try:
                samples = self._dataset.__getitems__(indices)  # type: ignore[attr-defined]
                if isinstance(samples, list | tuple) and len(samples) == len(indices):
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

    def chunks_in_flight(self, size: int) -> int:
        return 1


class SeededFetcher(Fetcher):
    """Makes each sample's draws a function of (key, index), from the global generators and the dataset's own.

    Seeding costs more than a cheap sample does, so only the generators in `draws` are seeded. When a chunk
    draws from another, that one joins them and the chunk is fetched again, from the dataset that `unread`
    gives. `identity` gives a number to go by in the index's place.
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
        identity: Callable[[int], int] = int,
    ) -> None:
        super().__init__(dataset, batched=batched)
        self.key, self.draws, self._unread, self._identity = key, draws, unread, identity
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
        seed_all(mix(self.key, self._identity(index)), generators)
        return super().one(index)


class ThreadedFetcher(Fetcher):
    """Keeps `threads` fetches in flight, across chunks too, and gives the samples in order.

    A thread takes `turn` samples at a time.
    """

    def __init__(self, dataset: MapStyle, *, batched: bool, threads: int, turn: int) -> None:
        super().__init__(dataset, batched=batched)
        self._threads, self._turn = threads, turn

    def chunks_in_flight(self, size: int) -> int:
        return 3 * self._threads * min(self._turn, size) // size + 2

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
        return Probe(sample, fingerprint(sample) if is_good(sample) else None, watch.drawn())
