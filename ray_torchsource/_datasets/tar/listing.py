"""The shards that a user's source names, with what tells each from an earlier file of its name."""

import os
import re
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from braceexpand import braceexpand
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from ray_torchsource._core.listing import path_bytes
from ray_torchsource._core.storage import is_uri, redact
from ray_torchsource._datasets.files.file import UNKNOWN, File, fetch_many
from ray_torchsource._datasets.files.keys import without_credentials
from ray_torchsource._datasets.files.layout import FileKind
from ray_torchsource._datasets.files.listing import FileList, Source, list_files, locations_of
from ray_torchsource._datasets.splits import check_one_split

MOST_EXPANDED = 1_000_000
# Compressed shards are listed to be refused. To leave them out would lose their samples.
_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tar.lz4")
SHARDS = FileKind("tar shard", _ENDINGS)
_NUMBER_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")
_URL_END_BYTES = 2**14


class ShardFile(NamedTuple):
    """A listed shard. `state` is a digest of where it lies and of its version, and names its index."""

    file: File
    size: int
    state: str


class ShardList:
    """Listed shards, by number. They are held in Arrow and NumPy, which forked workers share.

    Attributes:
        files: What the listing gave.
        names: What each shard's keys begin with.
        states: Each shard's `state`.
    """

    def __init__(self, source: Source) -> None:
        self.files, self.names = _listed(source)
        mapping = map if self.files.is_local else fetch_many
        sizes = []
        states = []
        for shard in mapping(_looked_at, self.files):
            if isinstance(shard, Exception):
                raise shard
            sizes.append(shard.size)
            states.append(shard.state)
        self._sizes = np.array(sizes, np.int64)
        self.states = pa.array(states, pa.string())

    def __len__(self) -> int:
        return len(self.files)

    def shard(self, number: int) -> ShardFile:
        return ShardFile(self.files[number], self._sizes.item(number), self.states[number].as_py())


def _listed(source: Source) -> tuple[FileList, pa.Array]:
    if not isinstance(source, str | os.PathLike):
        files = list_files([path for item in locations_of(source) for path in _expanded(item)], SHARDS)
        return files, files.keys
    location = os.fspath(source)
    locations = _expanded(location)
    if locations == [location]:
        files = list_files(location, SHARDS)
        if files.root is not None and _is_folder(location, files.root):
            check_one_split([file.path for file in files])
        return files, files.keys
    # As for a pattern, names are relative to the folder that it starts in, so that the shards may move.
    files = list_files(locations, SHARDS)
    folder = re.split(r"[{*\[]", location)[0].rpartition("/")[0]
    written = without_credentials(folder) if is_uri(folder) else os.path.normpath(folder)
    return files, pa.array([file.key.removeprefix(f"{written}/") for file in files], pa.large_string())


def _is_folder(location: str, root: str) -> bool:
    """Whether a location is its listing's root, unlike a pattern."""
    if is_uri(location):
        return without_credentials(location).rstrip("/").endswith(root)
    return os.path.isdir(os.path.expanduser(location))


def _expanded(location: str) -> list[str]:
    """The locations that braces stand for, as in a shell: `{08..10}.tar` or `{train,extra}.tar`."""
    if "{" not in location or os.path.exists(os.path.expanduser(location)):
        return [location]
    too_many = ValueError(
        f"{redact(location)} names more than {MOST_EXPANDED:,} shards. Correct its range, or pass the folder."
    )
    # Each range is held whole before the first name comes.
    if any(abs(int(last) - int(first)) > MOST_EXPANDED for first, last in _NUMBER_RANGE.findall(location)):
        raise too_many
    try:
        locations = list(islice(braceexpand(location, escape=False), MOST_EXPANDED + 1))
    except ValueError:
        raise ValueError(
            f"{redact(location)} has a brace without its partner. Write a range as {{000..099}}."
        ) from None
    if len(locations) > MOST_EXPANDED:
        raise too_many
    return locations


def _looked_at(file: File) -> ShardFile:
    size = file.size
    if file.store is None:
        # A URL has no time. Its ends hold its first and last members' names, times and bytes.
        with file.open() as opened:
            size = opened.seek(0, os.SEEK_END)
        length = min(size, _URL_END_BYTES)
        ends = file.read_range(0, length) + file.read_range(size - length, length)
        facts = f"{file.key} {xxh3_64_intdigest(ends)}"
    elif size == UNKNOWN:
        raise FileNotFoundError(f"The shard {file} does not exist. Copy it there, or leave it out.")
    else:
        facts = f"{file.store.filesystem.type_name} {file.path} {file.mtime_ns}"
    if file.is_local:
        # Shards are padded, so two often have one size, and `cp -p` sets the time. Nothing sets this one.
        facts += f" {os.stat(path_bytes(file.path)).st_ctime_ns}"
    return ShardFile(file, size, xxh3_128_hexdigest(path_bytes(f"{facts} {size}")))
