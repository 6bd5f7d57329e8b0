"""What is left to do: a dataset's keys, set against those that the folder has."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash

from ray_torchsource._core.fingerprint import stored_checksum
from ray_torchsource._core.held import held
from ray_torchsource._core.permutation import mix, permute
from ray_torchsource._core.tree import is_dense
from ray_torchsource._datasets.factory import Factory
from ray_torchsource._datasets.kinds import advice_on_decoding
from ray_torchsource._datasets.options import ORDER, ReadOptions
from ray_torchsource._datasets.streams import Shard, Split
from ray_torchsource._datasets.streams.disjoint import split_of
from ray_torchsource._jobs import keys as naming
from ray_torchsource._jobs.folder.folder import Folder
from ray_torchsource._jobs.keys import Finished, Indices, Key, KeyArgument, KeySet, Listing, Stamps
from ray_torchsource._jobs.settings import Job

PROBES = 3
BY_INDEX, BY_POSITION = "the index", "the position"
_LISTED_AT_ONCE = 2**18
# Both engines read a stream without a key in as many shards, since its keys count through each.
_SHARDS, _MOST_SHARDS = 16, 1024
_DIGESTED_BYTES = 2**32


@dataclass(frozen=True, kw_only=True)
class Work:
    """A position counts through `indices`, whose first `probes` are fetched only to be compared."""

    name: str
    key_kind: str
    split: Split
    contents: str | None = None  # Where keys are indices, a digest of the data.
    shards: int | None = None  # Of a stream.
    length: int | None = None
    indices: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    probes: int = 0
    keys: pa.Array | None = None  # By position, if they can be had without fetching.
    stamps: Stamps | None = None
    stale: Indices = field(default_factory=lambda: np.empty(0, np.int64))  # Places of changed files' rows.
    current: int = 0  # The finished rows that are in the data as they were.
    seconds: float = 0.0
    is_replayed: bool = False  # A row's key is known only once the rows before it are counted.
    decoding_advice: str | None = None

    def keys_at(self, positions: Any) -> pa.Array:
        # Taking from a chunked array would join all its chunks first.
        first, last = (int(np.min(positions)), int(np.max(positions))) if len(positions) else (0, -1)
        return self.keys[first : last + 1].combine_chunks().take(np.asarray(positions, np.int64) - first)  # type: ignore[index]

    @property
    def total(self) -> int | None:
        return None if self.length is None else len(self.indices) - self.probes


@dataclass(frozen=True)
class Survey:
    """Runs wherever the dataset can be built. `probed` are the keys whose outputs the folder remembers."""

    factory: Factory
    options: ReadOptions
    key: KeyArgument
    limit: int | None
    finished: Finished
    probed: list[Key]
    shards: int | None

    def __call__(self) -> tuple[Work, Any]:
        started, options = time.perf_counter(), self.options
        dataset = self.factory.build(
            Shard(0, options.num_shards or self.shards or _SHARDS, epoch=options.epoch)
        )
        split, length = split_of(dataset, options, by_factory=self.factory.takes_shard)
        work = Work(
            name=type(dataset).__name__, key_kind=f"the column {self.key!r}", split=split, length=length
        )
        work = self._of_stream(work) if length is None else self._of_indexed(work, dataset, length)
        return replace(work, seconds=time.perf_counter() - started), dataset

    def _of_stream(self, work: Work) -> Work:
        if callable(self.key):
            raise ValueError(f"{work.name} is a stream, which has no index for key= to take. Name a column.")
        most = work.split.max_shards or _MOST_SHARDS
        shards = min(self.options.num_shards or self.shards or work.split.max_shards or _SHARDS, most)
        return replace(work, shards=shards, key_kind=work.key_kind if self.key else BY_POSITION)

    def _of_indexed(self, work: Work, dataset: Any, length: int) -> Work:
        options, order = self.options, np.arange(min(length, self.limit or length))
        if options.shuffle:
            order = permute(order, length, mix(options.seed or 0, options.epoch or 0, ORDER))
        if (listing := naming.listing_of(dataset, self.key)) is None:
            probes = np.tile(spread(order), 2)
            return replace(work, indices=np.concatenate([probes, order]), probes=len(probes))
        is_current, stale, remembered, stamps = self._compare(listing, order)
        # Remembered keys come first, and else finished ones, whose stored rows stand in.
        candidates = [order[remembered & is_current], spread(order[is_current]), spread(order)]
        places = np.concatenate([np.flatnonzero(np.isin(order, c)) for c in candidates])
        probes = np.tile(np.array(list(dict.fromkeys(places.tolist()))[:PROBES], np.int64), 2)
        chosen = np.concatenate([probes, np.flatnonzero(~is_current)])
        return replace(
            work,
            key_kind=listing.kind,
            decoding_advice=advice_on_decoding(dataset),
            contents=_contents(dataset, length) if listing.kind == BY_INDEX else None,
            indices=order[chosen],
            probes=len(probes),
            keys=_joined(listing.keys, order[chosen]),
            stamps=None if stamps is None else stamps[chosen],
            stale=stale,
            current=int(is_current.sum()),
        )

    def _compare(self, listing: Listing, order: Indices) -> tuple[Any, Indices, Any, Stamps | None]:
        digests, places = np.empty((len(order), 2), np.uint64), np.empty(len(order), np.int64)
        remembered, probed = (
            np.zeros(len(order), bool),
            KeySet(naming.digests_of(naming.key_array(self.probed))),
        )
        for run in _runs(len(order)):
            digests[run] = naming.digests_of(listing.keys(order[run]))
            places[run] = self.finished.keys.find(digests[run])
            remembered[run] = probed.find(digests[run]) >= 0
        if len(repeats := KeySet(digests).repeats):
            raise naming.repeated_key(listing.keys(order[repeats[:1]])[0].as_py())
        is_current, stamps = places >= 0, listing.stamps(order) if listing.stamps else None
        if stamps is not None:
            is_current[is_current] = self.finished.stamps[places[is_current]] == stamps[is_current]
        return is_current, places[(places >= 0) & ~is_current], remembered, stamps


def survey_of(job: Job, factory: Factory, folder: Folder) -> Survey:
    probed = [probe["key"] for probe in folder.record.probes]
    return Survey(factory, job.options, job.key, job.limit, folder.finished, probed, folder.record.shards)


def _runs(length: int) -> Iterator[slice]:
    return (slice(at, at + _LISTED_AT_ONCE) for at in range(0, length, _LISTED_AT_ONCE))


def _joined(keys: Callable[[Indices], pa.Array], indices: Indices) -> pa.Array:
    return pa.chunked_array([keys(indices[run]) for run in _runs(len(indices))] or [naming.key_array([])])


def spread(indices: Indices) -> Indices:
    return indices[np.unique(np.linspace(0, len(indices) - 1, min(PROBES, len(indices))).astype(np.int64))]


def _contents(dataset: Any, length: int) -> str:
    """Of the lists and the arrays in memory that have an entry for each sample, through any wrappers."""
    values = [dataset, *(value for _, value, _ in islice(held(dataset), 2000))]
    lengths = {
        length,
        *(len(v) for v in values if isinstance(v, torch.utils.data.Dataset) and hasattr(v, "__len__")),
    }
    digest = xxhash.xxh3_64()
    for value in values:
        if is_dense(value) and value.is_cpu and value.ndim and value.dtype != torch.bfloat16:
            value = value.numpy(force=True)
        if (
            type(value) not in (list, tuple, np.ndarray)
            or not getattr(value, "ndim", 1)
            or len(value) not in lengths
        ):
            continue
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest.update(
                np.ascontiguousarray(value).view(np.uint8).data
                if 0 < value.nbytes <= _DIGESTED_BYTES
                else b""
            )
        # A list with gaps is a cache, which fills as samples are fetched.
        elif not any(entry is None for entry in value):
            digest.update(stored_checksum(list(value)).to_bytes(8))
    return f"{length:,} samples, digest {digest.hexdigest()}"
