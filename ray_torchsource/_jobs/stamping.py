"""In a worker: each sample's key and stamp, from the listing, from its fields or from its content."""

import copy
from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from ray_torchsource._jobs.fields import Fields
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.work import SHARD_STRIDE, Work
from ray_torchsource._store.digests import given_stamps, salted
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.keys import Indices, KeySet, digests_of, key_array
from ray_torchsource._store.stamps import Stamps, no_stamps


class Stamper:
    """`key_field` and `stamp_field` are set where only the samples themselves hold those."""

    def __init__(self, job: Job, work: Work) -> None:
        self.key_field = job.key if isinstance(job.key, str) and work.keys is None else None
        self.stamp_field = job.stamp if isinstance(job.stamp, str) and work.stamps is None else None
        self._work = work
        self._stores_indices = bool(job.options.index_column)

    def of_listed(self, work: Work) -> "Stamper":
        """One for other work, whose keys and stamps are all listed."""
        stamper = copy.copy(self)
        stamper.key_field = None
        stamper.stamp_field = None
        stamper._work = work
        return stamper

    @property
    def needs_fields(self) -> bool:
        return bool(self.key_field or self.stamp_field)

    def known_keys(self, shard: int, positions: Indices) -> pa.Array:
        """For a job without a `key_field`."""
        if self._work.keys is None:
            return pa.array(shard * SHARD_STRIDE + positions)
        return self._work.keys_at(positions)

    def entries(
        self,
        shard: int,
        positions: Indices,
        fields: Fields | None,
        take_digests: Callable[[], Stamps],
        *,
        has_positions: bool = True,
    ) -> Entries:
        """`fields` are the samples', if it `needs_fields`. Listed stamps serve only if it `has_positions`."""
        work = self._work
        indices = work.indices_at(positions)
        if fields is not None and self.key_field:
            keys = key_array(fields.named("key", self.key_field))
        else:
            keys = self.known_keys(shard, positions)

        if work.stamps is not None and has_positions:
            stamps = work.stamps[positions]
        elif fields is not None and self.stamp_field:
            stamps = self._with_indices(given_stamps(fields.named("stamp", self.stamp_field)), indices)
        elif work.needs_stamps:
            stamps = self._with_indices(take_digests(), indices)
        else:
            stamps = no_stamps(len(positions))

        entries = Entries.unbatched(keys, stamps, indices)
        if work.needs_digests:
            entries = replace(entries, digests=self._with_indices(take_digests(), indices))
        return entries

    def origins(self, before: Fields, after: Fields) -> Indices | None:
        """The sample that each preprocessed row came from, by their keys. None if those do not tell."""
        if self.key_field is None or not {self.key_field, self.stamp_field} <= {None, *before.values}:
            return None
        samples = KeySet(digests_of(key_array(before.values[self.key_field])))
        origins = samples.find(digests_of(key_array(after.named("key", self.key_field))))
        return origins if origins.min() >= 0 else None

    def _with_indices(self, stamps: Stamps, indices: Indices) -> Stamps:
        """A row that holds its sample's index is out of date once the sample moves."""
        return salted(stamps, indices) if self._stores_indices else stamps
