"""Reading chosen samples: neighbours in one read, and many reads at a time from a store.

Each sample is read with its members' headers, which must show the name that the index has. So a shard that
has changed under its index gives an error, and never another sample's bytes.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ray_torchsource._datasets.files.file import fetch_many
from ray_torchsource._datasets.files.keys import key_of, printable
from ray_torchsource._datasets.keyed import Indices
from ray_torchsource._datasets.tar.cache import index_path
from ray_torchsource._datasets.tar.catalog import KEY, Catalog
from ray_torchsource._datasets.tar.layout import groups
from ray_torchsource._datasets.tar.listing import ShardFile
from ray_torchsource._datasets.tar.members import BadArchive, members
from ray_torchsource._datasets.tar.reading import LARGEST_READ, ReadAhead, ShardReader, changed, gap_of

Sample = dict[str, Any]
_KEPT_READERS = 8192


class _Place(NamedTuple):
    """Where a sample lies in its shard, and its position among those that were asked for."""

    start: int
    stop: int
    name: str
    position: int


@dataclass
class _Range:
    """Samples that lie close together in one shard, in its order."""

    shard: ShardFile
    shard_name: str
    places: list[_Place]

    @property
    def start(self) -> int:
        return self.places[0].start

    @property
    def stop(self) -> int:
        return self.places[-1].stop

    def has_room_for(self, place: _Place) -> bool:
        return place.start - self.stop <= gap_of(self.shard) and place.stop - self.start <= LARGEST_READ


def fetch(catalog: Catalog, indices: Indices) -> list[Sample]:
    """The samples at these indices, none of which is negative."""
    ranges = list(_ranges(catalog, indices))
    if catalog.shards.files.is_local:
        contents: Any = map(_read, ranges)
    elif len(ranges) == 1:
        contents = map(_read_ahead, ranges)
    else:
        contents = fetch_many(_read, ranges)
    samples: list[Any] = [None] * len(indices)
    for found, content in zip(ranges, contents, strict=True):
        if isinstance(content, Exception):
            raise content
        for place in found.places:
            samples[place.position] = _sample(found, content, place)
    return samples


def _ranges(catalog: Catalog, indices: Indices) -> Iterator[_Range]:
    numbers, rows = catalog.locate(indices)
    by_shard: dict[int, list[tuple[int, int]]] = {}
    for position, (number, row) in enumerate(zip(numbers.tolist(), rows.tolist(), strict=True)):
        by_shard.setdefault(number, []).append((row, position))
    for number, wanted in by_shard.items():
        shard = catalog.shards.shard(number)
        shard_name = catalog.shards.names[number].as_py()
        index = catalog.index_of(number, shard)
        current = _Range(shard, shard_name, [])
        for row, position in sorted(wanted):
            place = _Place(index.starts.item(row), index.stops.item(row), index.names[row].as_py(), position)
            if current.places and not current.has_room_for(place):
                yield current
                current = _Range(shard, shard_name, [])
            current.places.append(place)
        yield current


def _read(found: _Range) -> bytes:
    return _reader(os.getpid(), found.shard).read(found.start, found.stop - found.start)


def _read_ahead(found: _Range) -> bytes:
    """For a caller that goes through a shard a few samples at a time, which would each be a request."""
    return _reader_ahead(os.getpid(), found.shard).read(found.start, found.stop - found.start)


@lru_cache(_KEPT_READERS)
def _reader(process: int, shard: ShardFile) -> ShardReader:
    """One for each process, since a forked worker must not talk over its parent's connections."""
    return ShardReader(shard)


@lru_cache(1)
def _reader_ahead(process: int, shard: ShardFile) -> ReadAhead:
    return ReadAhead(shard, _reader(process, shard).read, least=0)


def _sample(found: _Range, content: bytes, place: _Place) -> Sample:
    def read(start: int, length: int) -> bytes:
        return content[start : start + length]

    start = place.start - found.start
    stop = place.stop - found.start
    try:
        parsed = list(groups(members(read, start, stop)))
    except BadArchive:
        parsed = []
    if len(parsed) != 1 or parsed[0].stop != stop or not _is_named(parsed[0].name, place.name):
        raise OSError(f"{changed(found.shard)} If that does not help, delete {index_path(found.shard)}.")
    sample: Sample = {KEY: f"{found.shard_name}/{place.name}"}
    for field, member in parsed[0].fields:
        if not field.isascii():
            field = printable(field)
        if field in sample:
            cause = "each sample's key has that field" if field == KEY else "another file has that field too"
            raise ValueError(
                f"{printable(member.name)!r} in {found.shard.file} cannot be the field {field!r}, since "
                f"{cause}. Pack the shard again, with another ending for it."
            )
        sample[field] = content[member.content_start : member.content_stop]
    return sample


def _is_named(name: str, indexed: str) -> bool:
    """A name that repeats in a shard has a count after it in the index."""
    key = key_of(name)
    return indexed == key or indexed.rpartition(".")[0] == key
