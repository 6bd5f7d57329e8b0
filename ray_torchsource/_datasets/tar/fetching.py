"""Reading chosen samples: from a disk with neighbours in one read, and from a store ahead of time.

Each sample is read with its members' headers, which must show the name that the index has. So a shard that
has changed under its index gives an error, and never another sample's bytes.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ray_torchsource._datasets.files.keys import key_of, printable
from ray_torchsource._datasets.keyed import Indices
from ray_torchsource._datasets.remote.cache import DiskCache
from ray_torchsource._datasets.remote.ranges import Prefetcher, Range, joined
from ray_torchsource._datasets.remote.versions import Versions, changed
from ray_torchsource._datasets.tar.cache import index_path
from ray_torchsource._datasets.tar.catalog import KEY, Catalog
from ray_torchsource._datasets.tar.layout import groups
from ray_torchsource._datasets.tar.listing import ShardFile
from ray_torchsource._datasets.tar.members import BadArchive, members
from ray_torchsource._datasets.tar.reading import ShardReader

Sample = dict[str, Any]


class _Place(NamedTuple):
    """Where a sample lies, and the two parts of its key."""

    shard: ShardFile
    range: Range
    shard_name: str
    name: str


class SampleFetcher:
    """Reads a catalog's samples by their indices, none of which is negative."""

    def __init__(self, catalog: Catalog, cache: DiskCache | None) -> None:
        self._catalog = catalog
        self._prefetcher: Prefetcher | None = None
        shards = catalog.shards
        if not shards.files.is_local:
            self._prefetcher = Prefetcher(
                Versions(shards.files, shards.states, asks=cache is not None), cache
            )

    def announce(self, indices: Indices) -> None:
        if self._prefetcher is not None:
            self._prefetcher.announce(_remote_ranges(self._places(indices)))

    def fetch(self, indices: Indices) -> list[Sample]:
        places = self._places(indices)
        contents = _read_from_disk([place for place in places if place.shard.file.is_local])
        if self._prefetcher is not None:
            remote = _remote_ranges(places)
            contents.update(zip(remote, self._prefetcher.read(remote), strict=True))
        return [_sample(place, contents[place.range]) for place in places]

    def _places(self, indices: Indices) -> list[_Place]:
        catalog = self._catalog
        numbers, rows = catalog.locate(indices)
        by_shard = defaultdict(list)
        for position, (number, row) in enumerate(zip(numbers.tolist(), rows.tolist(), strict=True)):
            by_shard[number].append((row, position))
        places: list[Any] = [None] * len(indices)
        for number, wanted in by_shard.items():
            shard = catalog.shards.shard(number)
            shard_name = catalog.shards.names[number].as_py()
            index = catalog.index_of(number, shard)
            for row, position in wanted:
                start = index.starts.item(row)
                its_range = (number, start, index.stops.item(row) - start)
                places[position] = _Place(shard, its_range, shard_name, index.names[row].as_py())
        return places


def _remote_ranges(places: Sequence[_Place]) -> list[Range]:
    return [place.range for place in places if not place.shard.file.is_local]


def _read_from_disk(places: Sequence[_Place]) -> dict[Range, bytes]:
    shards = {place.range[0]: place.shard for place in places}
    contents = {}
    for (number, first, total), covered in joined([place.range for place in places]):
        content = ShardReader(shards[number]).read(first, total)
        for _, start, length in covered:
            contents[number, start, length] = content[start - first : start - first + length]
    return contents


def _sample(place: _Place, content: bytes) -> Sample:
    def read(start: int, length: int) -> bytes:
        return content[start : start + length]

    stop = len(content)
    try:
        parsed = list(groups(members(read, 0, stop)))
    except BadArchive:
        parsed = []
    if len(parsed) != 1 or parsed[0].stop != stop or not _is_named(parsed[0].name, place.name):
        raise OSError(f"{changed(place.shard.file)} If that does not help, delete {index_path(place.shard)}.")
    sample: Sample = {KEY: f"{place.shard_name}/{place.name}"}
    for field, member in parsed[0].fields:
        if not field.isascii():
            field = printable(field)
        if field in sample:
            cause = "each sample's key has that field" if field == KEY else "another file has that field too"
            raise ValueError(
                f"{printable(member.name)!r} in {place.shard.file} cannot be the field {field!r}, since "
                f"{cause}. Pack the shard again, with another ending for it."
            )
        sample[field] = content[member.content_start : member.content_stop]
    return sample


def _is_named(name: str, indexed: str) -> bool:
    """A name that repeats in a shard has a count after it in the index."""
    key = key_of(name)
    return indexed == key or indexed.rpartition(".")[0] == key
