"""The samples that a folder held when a job opened it. A sample's *number* counts through all of its parts.

A sample has one row, unless it was expanded. Then it has any number, and they are all in one part.
"""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ray_torchsource._store.entries import NO_BATCH, Entries
from ray_torchsource._store.keys import KEY, Digests, Indices, KeySet, digests_of, no_digests
from ray_torchsource._store.lock import STORAGE
from ray_torchsource._store.place import Place, entries_in
from ray_torchsource._store.stamps import StampKind, Stamps, kinds_of, no_stamps

# A part's number, and from version 2 on its writer, so that two writers never pick one name.
_PART = re.compile(r"part-(\d{6,})(-[0-9a-f]+)?\.parquet")
_THREADS = 8
_ROWS_IN_A_GUESSED_BATCH = 8


def part_name(number: int, writer: str) -> str:
    return f"part-{number:06d}-{writer}.parquet"


def part_number(name: str) -> int:
    match = _PART.fullmatch(name)
    assert match is not None
    return int(match[1])


def part_writer(name: str) -> str:
    """Version 1 named no writers, so each of its parts counts as having its own."""
    match = _PART.fullmatch(name)
    assert match is not None
    return match[2] or name


def parts_among(names: Iterable[str]) -> list[str]:
    """The names of parts, in the order in which they were written."""
    return sorted(filter(_PART.fullmatch, names), key=lambda name: (part_number(name), name))


@dataclass
class Part:
    name: str
    samples: int
    rows: int
    schema: pa.Schema


class StampedKeys(NamedTuple):
    """The finished keys, and each one's stamp by its number. It can be sent to a worker."""

    keys: KeySet
    stamps: Stamps


class Finished:
    """Keys and stamps are held in memory. All else is read from the parts when it is asked for."""

    def __init__(self, place: Place | None, names: list[str], *, has_key_column: bool) -> None:
        self._place = place
        self._has_key_column = has_key_column
        self._counts: dict[str, Indices] = {}  # For each part of expanded samples, how many rows each has.
        with ThreadPoolExecutor(_THREADS) as threads:
            found = list(threads.map(self._read_keys, names))
        self.parts = [part for part, _, _ in found]
        self._starts = np.cumsum([0, *(part.samples for part in self.parts)])
        self.stamps = np.concatenate([no_stamps(0), *(stamps for _, _, stamps in found)])
        digests = np.concatenate(
            [no_digests(), *(self._digests(found, number) for number in range(len(found)))]
        )
        del found
        self.keys = KeySet(digests)

    def _read_keys(self, name: str) -> tuple[Part, Digests | None, Stamps]:
        assert self._place is not None
        with self._place.open(name) as file:
            entries = entries_in(file)
            part = Part(name, len(entries), file.metadata.num_rows, file.schema_arrow.remove_metadata())
            keys = entries.keys
            if entries.counts is not None:
                self._counts[name] = entries.counts
            elif self._has_key_column:
                keys = file.read([KEY], use_threads=False)[KEY].combine_chunks()
        return part, None if keys is None else digests_of(keys), entries.stamps

    def _digests(self, found: list[tuple[Part, Digests | None, Stamps]], number: int) -> Digests:
        _, digests, _ = found[number]
        if digests is None:  # In version 1, `write_parquet` stored no keys. They are the row numbers.
            return digests_of(pa.array(np.arange(*self._starts[number : number + 2])))
        return digests

    def __len__(self) -> int:
        return len(self.stamps)

    @property
    def stamped_keys(self) -> StampedKeys:
        return StampedKeys(self.keys, self.stamps)

    def by_part(self, numbers: Indices) -> Iterator[tuple[Part, Indices, Indices]]:
        """For each part with some of these samples: where they are in `numbers`, and where in the part."""
        order = np.argsort(numbers, kind="stable")
        bounds = np.searchsorted(numbers[order], self._starts)
        for at, part in enumerate(self.parts):
            chosen = order[bounds[at] : bounds[at + 1]]
            if len(chosen):
                yield part, chosen, numbers[chosen] - self._starts[at]

    def row_counts(self, numbers: Indices) -> Indices:
        """How many rows each of these samples has."""
        counts = np.ones(len(numbers), np.int64)
        if self._counts:
            for part, chosen, samples in self.by_part(numbers):
                counts[chosen] = self._counts[part.name][samples]
        return counts

    def rows_in(self, part: Part, samples: Indices) -> Indices:
        """Where in a part the rows of these samples of it are."""
        if part.name not in self._counts:
            return samples
        return np.flatnonzero(np.repeat(np.isin(np.arange(part.samples), samples), self._counts[part.name]))

    def keys_of(self, numbers: Indices) -> pa.Array:
        """These samples' keys, for a folder with a column of them."""
        if self._counts:
            found = [
                (chosen, self._entries(part).take(at).keys) for part, chosen, at in self.by_part(numbers)
            ]
        else:
            found = [(chosen, table[KEY].combine_chunks()) for chosen, table in self.rows(numbers)]
        keys = pa.concat_arrays([keys for _, keys in found])
        return keys.take(np.argsort(np.concatenate([chosen for chosen, _ in found])))

    def batched_chunks(self, batches: Iterable[Indices]) -> dict[int, list[int]]:
        """For each expanded sample of these batches, by its number: those of its chunks that were in it."""
        chunks: dict[int, list[int]] = {}
        if self._counts:
            numbers = np.concatenate([np.empty(0, np.int64), *batches])
            for part, chosen, samples in self.by_part(numbers):
                lists = self._entries(part).take(samples).batched_chunks
                assert lists is not None
                chunks.update(zip(numbers[chosen].tolist(), lists.to_pylist(), strict=True))
        return chunks

    def rows(self, numbers: Indices, chunks: Indices | None = None) -> Iterator[tuple[Indices, pa.Table]]:
        """These samples' rows, a row group at a time, each with where its rows are in `numbers`.

        Where samples are expanded, `chunks` says which row is meant, for each entry of `numbers`.
        """
        assert self._place is not None
        for part, chosen, rows in self.by_part(numbers):
            if chunks is not None:
                counts = self._counts[part.name]
                rows = (np.cumsum(counts) - counts)[rows] + chunks[chosen]
            with STORAGE, self._place.open(part.name) as file:
                lengths = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
                starts = np.cumsum([0, *lengths])
                groups = np.searchsorted(starts, rows, side="right") - 1
                tables = []
                for group in np.unique(groups).tolist():
                    table = file.read_row_group(group, use_threads=False)
                    tables.append(
                        (chosen[groups == group], table.take(rows[groups == group] - starts[group]))
                    )
            yield from tables

    def indices(self) -> Indices:
        """Each sample's index in the dataset, as it was when its part was written."""
        return np.concatenate([self._entries(part).indices for part in self.parts])

    def batches(self, *, before: int | None) -> Iterator[list[Indices]]:
        """For each part whose number is `before` this, the samples of each batch that it holds whole.

        Version 1 noted no batches, so a few neighbouring files stand for one.
        """
        for part, start in zip(self.parts, self._starts, strict=False):
            if before is not None and part_number(part.name) >= before:
                return
            entries = self._entries(part)
            batches = entries.batches
            if np.all(entries.indices < 0):
                is_a_file = kinds_of(entries.stamps) == StampKind.FILE
                batches = np.where(
                    is_a_file, 1 + np.arange(len(entries)) // _ROWS_IN_A_GUESSED_BATCH, NO_BATCH
                )
            rows = np.flatnonzero(batches != NO_BATCH)
            rows = rows[np.argsort(batches[rows], kind="stable")]
            if len(rows):
                yield np.split(start + rows, 1 + np.flatnonzero(np.diff(batches[rows])))

    def _entries(self, part: Part) -> Entries:
        assert self._place is not None
        with STORAGE, self._place.open(part.name) as file:
            return entries_in(file)
