"""Finding every sample of one shard, from its headers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ray_torchsource._datasets.tar.layout import Group, groups
from ray_torchsource._datasets.tar.members import (
    BLOCK,
    ZEROS,
    BadArchive,
    Member,
    Read,
    cut_off,
    is_header,
    members,
)

# By a file's first bytes: what has compressed it, and the command that undoes that.
_COMPRESSIONS = {
    b"\x1f\x8b": ("gzip", "gunzip"),
    b"BZh": ("bzip2", "bunzip2"),
    b"\xfd7zXZ\0": ("xz", "unxz"),
    b"\x28\xb5\x2f\xfd": ("Zstandard", "unzstd"),
    b"\x04\x22\x4d\x18": ("LZ4", "unlz4"),
}
_USUAL_RECORD = 20 * BLOCK
_CHECKED_AT_ONCE = 2**20


class Scan(NamedTuple):
    """A shard's samples. Each has a name of its own, and lies from its start to its stop."""

    names: list[str]
    starts: list[int]
    stops: list[int]
    links: int  # How many members were left out for being links.


def scan(read: Read, size: int) -> Scan:
    """Lists the samples of a shard of `size` bytes. Raises `BadArchive` unless the shard is whole."""
    _check_beginning(read(0, min(BLOCK, size)))
    links = 0
    end = 0

    def counted(found: Iterable[Member]) -> Iterator[Member]:
        nonlocal links, end
        for member in found:
            links += member.is_link
            end = member.stop
            yield member

    names = []
    starts = []
    stops = []
    namer = _Namer()
    for group in groups(counted(members(read, 0, size))):
        names.append(namer.name(group))
        starts.append(group.start)
        stops.append(group.stop)
    _check_end(read, end, size)
    return Scan(names, starts, stops, links)


class _Namer:
    """Tells apart the samples of a shard that share a name: `a`, `a.2`, `a.3`. No other name ends so."""

    def __init__(self) -> None:
        self._first_fields: dict[str, frozenset[str]] = {}
        self._field_sets: dict[frozenset[str], frozenset[str]] = {}  # So that equal ones are held once.
        self._counts: dict[str, int] = {}

    def name(self, group: Group) -> str:
        fields = frozenset([field for field, _ in group.fields])
        first_fields = self._first_fields.get(group.name)
        if first_fields is None:
            self._first_fields[group.name] = self._field_sets.setdefault(fields, fields)
            return group.name
        if fields.isdisjoint(first_fields):
            one = f"{group.name}.{min(first_fields)}"
            other = f"{group.name}.{min(fields)}"
            raise BadArchive(
                f"has other files between {one!r} and {other!r}, which would make two samples of one. "
                "Pack it again in order, as `tar --sort=name` does."
            )
        self._counts[group.name] = self._counts.get(group.name, 1) + 1
        return f"{group.name}.{self._counts[group.name]}"


def _check_beginning(block: bytes) -> None:
    if block == ZEROS or (len(block) == BLOCK and is_header(block)):
        return
    for magic, (compression, command) in _COMPRESSIONS.items():
        if block.startswith(magic):
            raise BadArchive(
                f"is compressed with {compression}, so its samples have no offsets to be read by. "
                f"Decompress it with `{command}`, and pass the plain .tar file."
            )
    if len(block) < BLOCK:
        raise cut_off(len(block))
    raise BadArchive(f"is no tar file: it begins with {block[:16]!r}. Pass only tar files.")


def _check_end(read: Read, end: int, size: int) -> None:
    """After the last member come two blocks of zeros, and more of them up to a whole record."""
    if size - end < BLOCK:
        raise cut_off(size)
    for start in range(end, size, _CHECKED_AT_ONCE):
        if read(start, min(_CHECKED_AT_ONCE, size - start)).strip(b"\0"):
            raise BadArchive(
                f"goes on after the zeros at byte {end:,} that end a tar file. If it is damaged, copy it "
                "again. If `cat` has joined it from several, pass those, or join them with `tar -A`."
            )
    # `tar -b` sets a larger record, as a rule a power of two.
    record = max(_USUAL_RECORD, size & -size)
    if size - end > record + BLOCK:
        raise BadArchive(
            f"is cut off: it has only zeros from byte {end:,} to byte {size:,}, as an unfinished download "
            "does. Copy it again."
        )
