"""Building the dataset, and listing its keys beside those that the folder has. No sample is fetched."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ray_torchsource._core.consuming import WouldConsume
from ray_torchsource._core.permutation import mix, permute
from ray_torchsource._datasets.keyed import own_expand
from ray_torchsource._datasets.kinds import advice_on_decoding, is_parquet_dataset
from ray_torchsource._jobs.listing import BY_POSITION, Listing, by_column, listed_keys, listed_stamps
from ray_torchsource._jobs.settings import FieldOrFunction, Job
from ray_torchsource._jobs.sizing import rounded_up
from ray_torchsource._jobs.work import Source, keys_at
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.options import ORDER, ReadOptions
from ray_torchsource._reading.streams import Shard, Split
from ray_torchsource._reading.streams.disjoint import split_of
from ray_torchsource._store.digests import salted
from ray_torchsource._store.finished import StampedKeys
from ray_torchsource._store.folder import Folder
from ray_torchsource._store.identity import Identity, of_dataset
from ray_torchsource._store.keys import Indices, KeySet, digests_of, key_array, no_digests, repeated_key
from ray_torchsource._store.stamps import Stamps, no_stamps

LISTED_AT_ONCE = 2**18
# Both engines read a stream without a key in as many shards, since its keys count through each.
_SHARDS = 16
_MOST_SHARDS = 1024


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """Today's data. For a map-style dataset, each array has an entry for each sample that the job covers.

    Args:
        source: What it is.
        identity: Its transforms and settings. None if building it would have taken samples.
        split: How far a stream can be split.
        indices: The samples, in the order in which they are read.
        numbers: Each one's row in the folder, or -1. None if only the samples hold their keys.
        stamps: None if only the samples show them.
        keyed: Which entries `keys` has. It lacks those that are finished and have their stamps still.
        keys: None if only the samples hold them.
        keys_digest: Of all keys in their order, if they could be listed.
        shards: Those of a stream that the job covers. None for all.
        seconds: How long all this took.
    """

    source: Source
    identity: Identity | None = field(default_factory=Identity)
    split: Split | None = None
    indices: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    numbers: Indices | None = None
    stamps: Stamps | None = None
    keyed: Indices | None = None
    keys: pa.ChunkedArray | None = None
    keys_digest: str | None = None
    shards: list[int] | None = None
    seconds: float = 0.0

    @property
    def is_listed(self) -> bool:
        """Whether every sample can be compared without fetching it."""
        return self.keys is not None and self.stamps is not None

    def only(self, chosen: Indices) -> "Inventory":
        """The inventory of these entries, which are in order."""
        some = replace(self, indices=self.indices[chosen])
        if self.stamps is not None:
            some = replace(some, stamps=self.stamps[chosen])
        if self.numbers is None or self.keyed is None:
            return some
        keyed = np.flatnonzero(np.isin(chosen, self.keyed))
        return replace(some, numbers=self.numbers[chosen], keyed=keyed, keys=self.keys_of(chosen[keyed]))

    def keys_of(self, chosen: Indices) -> pa.ChunkedArray | None:
        if self.keys is None or self.keyed is None:
            return None
        if np.array_equal(chosen, self.keyed):
            return self.keys
        at = np.searchsorted(self.keyed, chosen)
        return pa.chunked_array([keys_at(self.keys, at[run]) for run in runs(len(at))] or [key_array([])])


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Runs wherever the dataset can be built.

    Args:
        options, key, stamp, limit: The job's.
        is_preprocessed: A preprocessor may change a column of keys, so only its rows show them.
        finished: The folder's rows. None if the job's rows stay in memory.
        key_kind, shards: What the folder has, if it has rows.
        ranks: How many share the job.
    """

    options: ReadOptions
    key: FieldOrFunction
    stamp: FieldOrFunction
    limit: int | None
    is_preprocessed: bool
    finished: StampedKeys | None
    key_kind: str | None
    shards: int | None
    ranks: int = 1

    @classmethod
    def of(cls, job: Job, folder: Folder) -> "Survey":
        return cls(
            options=job.options,
            key=job.key,
            stamp=job.stamp,
            limit=job.limit,
            is_preprocessed=job.preprocesses_samples,
            finished=None if folder.place is None else folder.finished.stamped_keys,
            key_kind=folder.record.key_kind,
            shards=folder.record.shards,
        )

    def __call__(self, factory: Factory) -> tuple[Inventory, Any]:
        """Also gives the dataset that it built, if any."""
        started = time.perf_counter()
        options = self.options
        first = Shard(0, options.num_shards or self.shards or self._usual_shards, epoch=options.epoch)
        try:
            dataset = factory.for_a_look().build(first)
        except WouldConsume:  # Each worker builds its own shard, and its samples' stamps show any change.
            split, _ = split_of(iter(()), options, by_factory=True)
            source = Source(name=factory.name, key_kind=by_column(self.key))
            return replace(self._of_stream(source, split), identity=None), None
        split, length = split_of(dataset, options, by_factory=factory.takes_shard)
        source = Source(name=type(dataset).__name__, key_kind=by_column(self.key), length=length)
        # A folder of version 1 keeps the positions that it gave a `ParquetDataset` as keys.
        if is_parquet_dataset(dataset) and not factory.takes_shard and self.key_kind != BY_POSITION:
            source = replace(source, length=len(dataset), is_parquet=True)

        if source.length is None:
            inventory = self._of_stream(source, split)
        else:
            inventory = self._of_indexed(source, source.readable(dataset), source.length)
        identity = Identity() if self.finished is None else of_dataset(dataset)
        return replace(inventory, identity=identity, seconds=time.perf_counter() - started), dataset

    @property
    def _usual_shards(self) -> int:
        """As many for each rank, unless that would give the samples other keys than on the other engines."""
        return max(_SHARDS, self.ranks) if self.key is None else rounded_up(_SHARDS, self.ranks)

    def _of_stream(self, source: Source, split: Split) -> Inventory:
        for argument in "key", "stamp":
            if callable(getattr(self, argument)):
                raise ValueError(
                    f"{source.name} is a stream, which has no index for {argument}= to take. Name a column."
                )
        wanted = self.options.num_shards or self.shards or split.max_shards or self._usual_shards
        shards = min(wanted, split.max_shards or _MOST_SHARDS)
        key_kind = source.key_kind if self.key else BY_POSITION
        return Inventory(source=replace(source, shards=shards, key_kind=key_kind), split=split)

    def _of_indexed(self, source: Source, dataset: Any, length: int) -> Inventory:
        options = self.options
        indices = np.arange(min(length, self.limit or length))
        if options.shuffle:
            indices = permute(indices, length, mix(options.seed or 0, options.epoch or 0, ORDER))
        source = replace(source, decoding_advice=advice_on_decoding(dataset), own_expand=own_expand(dataset))
        inventory = Inventory(source=source, indices=indices, stamps=self._stamps(dataset, indices))
        listing = listed_keys(dataset, self.key)
        if listing is None or (self.is_preprocessed and listing.kind == by_column(self.key)):
            return inventory
        source = replace(source, key_kind=listing.kind, key_field=listing.field)
        return self._with_keys(replace(inventory, source=source), listing)

    def _stamps(self, dataset: Any, indices: Indices) -> Stamps | None:
        if self.finished is None or (list_stamps := listed_stamps(dataset, self.stamp)) is None:
            return None
        stamps = no_stamps(len(indices))
        for run in runs(len(indices)):
            stamps[run] = list_stamps(indices[run])
        return salted(stamps, indices) if self.options.index_column else stamps

    def _with_keys(self, inventory: Inventory, listing: Listing) -> Inventory:
        """A run at a time, so that only the keys that may be needed again are held."""
        indices = inventory.indices
        numbers = np.full(len(indices), -1)
        is_keyed = np.ones(len(indices), bool)
        kept, new_digests = [], [no_digests()]
        of_all = xxhash.xxh3_128()
        for run in runs(len(indices)):
            keys = listing.keys(indices[run])
            digests = digests_of(keys)
            of_all.update(digests.tobytes())
            if self.finished is not None and len(self.finished.stamps):
                numbers[run] = self.finished.keys.find(digests)
                if inventory.stamps is not None:
                    is_same = self.finished.stamps[numbers[run]] == inventory.stamps[run]
                    is_keyed[run] = (numbers[run] < 0) | ~is_same
            new_digests.append(digests[numbers[run] < 0])
            kept.append(keys.filter(is_keyed[run]))

        if inventory.source.has_names:
            new_repeats = np.flatnonzero(numbers < 0)[KeySet(np.concatenate(new_digests)).repeats]
            for repeats in new_repeats, _repeated_numbers(numbers):
                if len(repeats):
                    raise repeated_key(listing.keys(indices[repeats[:1]])[0].as_py())
        keys = pa.chunked_array(kept or [key_array([])])
        keyed = np.flatnonzero(is_keyed)
        return replace(inventory, numbers=numbers, keyed=keyed, keys=keys, keys_digest=of_all.hexdigest())


def _repeated_numbers(numbers: Indices) -> Indices:
    """The entries that have a finished row's number, as another entry does."""
    counts = np.bincount(numbers + 1, minlength=1)
    counts[0] = 0
    return np.flatnonzero((counts > 1)[numbers + 1])


def runs(length: int) -> Iterator[slice]:
    return (slice(at, at + LISTED_AT_ONCE) for at in range(0, length, LISTED_AT_ONCE))
