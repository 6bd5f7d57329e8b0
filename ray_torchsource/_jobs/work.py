"""What one pass over the data is to do. A first run makes one pass, and a rerun up to a few."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._datasets.parquet.numbered import NumberedRows
from ray_torchsource._jobs.listing import BY_INDEX, BY_POSITION
from ray_torchsource._jobs.settings import Expand, Job
from ray_torchsource._store.finished import StampedKeys
from ray_torchsource._store.keys import Indices, key_array
from ray_torchsource._store.stamps import Stamps

SHARD_STRIDE = 2**40  # A stream without a key has the keys shard * SHARD_STRIDE + position.


@dataclass(frozen=True, kw_only=True)
class Source:
    """What is known of the data before a sample is fetched.

    Args:
        name: The dataset's class, for messages.
        key_kind: What its keys are, in words.
        length: None for a stream.
        shards: How many a stream is read in.
        is_parquet: It is a `ParquetDataset`, which a job reads by row number.
        is_counted: It is a Ray dataset without a key. A row's key is known once those before are counted.
        decoding_advice: What would fetch its samples faster.
        own_expand: The dataset's built-in `expand`. Its samples may each hold a downloaded file.
        key_field: The field in which each sample holds the job's key, if the dataset has named one.
    """

    name: str
    key_kind: str
    length: int | None = None
    shards: int | None = None
    is_parquet: bool = False
    is_counted: bool = False
    decoding_advice: str | None = None
    own_expand: Expand | None = None
    key_field: str | None = None

    @property
    def has_names(self) -> bool:
        """Whether a key names a sample. An index or a position may be that of other data altogether."""
        return self.key_kind not in (BY_INDEX, BY_POSITION)

    def readable(self, dataset: Any) -> Any:
        """The user's dataset, as the job reads it."""
        return NumberedRows(dataset) if self.is_parquet else dataset


class Purpose(enum.Enum):
    STORE = enum.auto()  # Make rows.
    LIST = enum.auto()  # Only take each sample's key and stamp.
    RECHECK = enum.auto()  # Make one finished batch again.


@dataclass(frozen=True, kw_only=True)
class Work:
    """One pass.

    Args:
        source: The data.
        purpose: What becomes of the samples.
        indices: The samples of a map-style dataset, by their position in the pass.
        keys, stamps: By position, if they could be had without fetching.
        needs_stamps: Not if the rows stay in memory.
        needs_digests: Beside stamps of another kind, since some finished rows have digests.
        finished: Where only the samples show which are done, the workers skip those that are here.
        batches: The samples' numbers for finished batches. One of them is made again when its samples go by.
        batched_chunks: Where samples are expanded, the chunks that those batches took of each, by its number.
        batch_size: In the place of the job's.
        shards: Those of a stream that are read. None for all.
    """

    source: Source
    purpose: Purpose = Purpose.STORE
    indices: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    keys: pa.ChunkedArray | None = None
    stamps: Stamps | None = None
    needs_stamps: bool = True
    needs_digests: bool = False
    finished: StampedKeys | None = None
    batches: Sequence[Indices] = ()
    batched_chunks: Mapping[int, list[int]] = field(default_factory=dict)
    batch_size: int | None = None
    shards: Sequence[int] | None = None

    @property
    def total(self) -> int | None:
        return None if self.source.length is None else len(self.indices)

    def indices_at(self, positions: Indices) -> Indices:
        return positions if self.source.length is None else self.indices[positions]

    def keys_at(self, positions: Indices) -> pa.Array:
        assert self.keys is not None
        return keys_at(self.keys, positions)

    def check_begins_at_the_start(self) -> None:
        """For a dataset whose samples depend on those fetched before. Only one whole read gets them right."""
        if not np.array_equal(self.indices, np.arange(len(self.indices))):
            raise ValueError(
                f"A sample of {self.source.name} depends on those fetched before it, so the job cannot fetch "
                "only some, or in another order. Make __getitem__ go by its index alone."
            )


def is_expanded(job: Job, source: Source) -> bool:
    """Whether a sample gives any number of rows, by the user's `expand` or by its dataset's."""
    return job.expand is not None or source.own_expand is not None


def keys_at(keys: pa.ChunkedArray, positions: Indices) -> pa.Array:
    """Taking from a chunked array would join all its chunks first."""
    if not len(positions):
        return key_array([])
    first = int(positions.min())
    return keys[first : int(positions.max()) + 1].combine_chunks().take(positions - first)
