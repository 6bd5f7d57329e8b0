"""What a part remembers of each sample that it holds, beside the rows that readers see.

The entries are a table in the part's footer, so a part and its entries appear together. The table is an
Arrow stream, compressed and in base64, with one entry for each sample. Later releases may add columns.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.metadata import from_metadata, to_metadata
from ray_torchsource._store.keys import KEY, Indices
from ray_torchsource._store.stamps import StampKind, Stamps, as_stamps, no_stamps

NO_BATCH = 0
_NOTE = b"ray_torchsource.samples"
_VERSION_1_NOTE = b"ray_torchsource.stamps"


@dataclass(frozen=True)
class Entries:
    """Some samples, in the order of their rows.

    Args:
        keys: None where they have not been read from the part's column.
        stamps: What each was made from.
        indices: Each one's index in the dataset, or its position in a stream's shard. -1 if unknown.
        batches: Samples that were scored together share a number. It is `NO_BATCH` once one of them is gone.
        digests: Beside stamps of another kind, to compare with rows that have digests. They are not stored.
        counts: How many rows each has, where samples are expanded. None where each has one.
        batched_chunks: Beside `counts`, a list for each: those of its chunks that were in its batch.
    """

    keys: pa.Array | None
    stamps: Stamps
    indices: Indices
    batches: Indices
    digests: Stamps | None = None
    counts: Indices | None = None
    batched_chunks: pa.Array | None = None

    @classmethod
    def unbatched(cls, keys: pa.Array | None, stamps: Stamps, indices: Indices) -> "Entries":
        return cls(keys, stamps, indices, np.full(len(stamps), NO_BATCH))

    @classmethod
    def joined(cls, several: Sequence["Entries"]) -> "Entries":
        """Each may number its batches from 1, so they are numbered anew."""
        batches = []
        highest = 0
        for entries in several:
            batches.append(np.where(entries.batches == NO_BATCH, NO_BATCH, entries.batches + highest))
            highest += int(entries.batches.max(initial=0))
        digests = [entries.digests for entries in several if entries.digests is not None]
        counts = [entries.counts for entries in several if entries.counts is not None]
        return cls(
            pa.concat_arrays([entries.keys for entries in several]),
            np.concatenate([entries.stamps for entries in several]),
            np.concatenate([entries.indices for entries in several]),
            np.concatenate(batches),
            np.concatenate(digests) if digests else None,
            np.concatenate(counts) if len(counts) == len(several) else None,
        )

    def __len__(self) -> int:
        return len(self.stamps)

    @property
    def rows(self) -> int:
        return len(self) if self.counts is None else int(self.counts.sum())

    def row_starts(self) -> Indices:
        """Where each sample's rows begin, and then where the last one's end."""
        if self.counts is None:
            return np.arange(len(self) + 1)
        return np.r_[0, np.cumsum(self.counts)]

    def owners(self, first: int, rows: int) -> tuple[Indices, Indices]:
        """For so many rows from the `first` on: the sample of each, and its number among that one's rows."""
        starts = self.row_starts()
        numbers = np.arange(first, first + rows)
        samples = np.searchsorted(starts, numbers, side="right") - 1
        return samples, numbers - starts[samples]

    def take(self, rows: Indices) -> "Entries":
        """Only these. A batch that loses a sample is forgotten, since it cannot be scored again as it was."""
        batches = self.batches[rows]
        if batches.any() and len(rows) < len(self):
            batches[np.isin(batches, np.delete(self.batches, rows))] = NO_BATCH
        keys = None if self.keys is None else self.keys.take(rows)
        digests = None if self.digests is None else self.digests[rows]
        counts = None if self.counts is None else self.counts[rows]
        chunks = None if self.batched_chunks is None else self.batched_chunks.take(rows)
        return Entries(keys, self.stamps[rows], self.indices[rows], batches, digests, counts, chunks)

    def without_keys(self) -> "Entries":
        return replace(self, keys=None)

    def as_notes(self) -> dict[bytes, bytes]:
        columns: dict[str, Any] = {"stamp": self.stamps, "index": self.indices, "batch": self.batches}
        if self.keys is not None:
            columns[KEY] = self.keys
        if self.counts is not None:
            columns["rows"] = self.counts
            columns["batched_chunks"] = self.batched_chunks
        return {_NOTE: to_metadata(pa.table(columns), "zstd")}

    @classmethod
    def from_notes(cls, notes: Mapping[bytes, bytes], rows: int) -> "Entries":
        """From the footer of a part of any version."""
        if _NOTE not in notes:
            return cls.unbatched(None, _version_1_stamps(notes, rows), np.full(rows, -1))
        table = from_metadata(notes[_NOTE])
        keys = table[KEY].combine_chunks() if KEY in table.column_names else None
        stamps, indices, batches = (table[name].to_numpy().copy() for name in ("stamp", "index", "batch"))
        if "rows" not in table.column_names:
            return cls(keys, stamps, indices, batches)
        chunks = table["batched_chunks"].combine_chunks()
        return cls(keys, stamps, indices, batches, counts=table["rows"].to_numpy(), batched_chunks=chunks)


def _version_1_stamps(notes: Mapping[bytes, bytes], rows: int) -> Stamps:
    """Version 1 stamped only listed files."""
    if _VERSION_1_NOTE not in notes:
        return no_stamps(rows)
    return as_stamps(np.frombuffer(base64.b64decode(notes[_VERSION_1_NOTE]), "<u4"), StampKind.FILE)
