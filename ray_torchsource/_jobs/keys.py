"""What names a row: the key of each sample, and sets of keys that hold millions."""

import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from torch.utils.data import Subset

from ray_torchsource._core.checks import is_instance
from ray_torchsource._datasets.kinds import is_image_folder

Key = str | int
KeyArgument = str | Callable[[Any, int], Key] | None
Indices = NDArray[np.int64]
Digests = NDArray[np.uint64]  # Two words for each key. At 128 bits, equal digests are equal keys.
Stamps = NDArray[np.uint32]  # For each key, a number that changes with its file.
SHARD_STRIDE = 2**40  # A stream without a key has the keys shard * SHARD_STRIDE + position.


def key_array(values: Sequence[Any] | pa.Array | pa.ChunkedArray) -> pa.Array:
    """Keys as int64 or as text."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        if pa.types.is_integer(array.type) and not array.null_count:
            return array.cast(pa.int64())
        if array.type == pa.string() and not array.null_count:
            return array
        values = array.to_pylist()
    if not set(map(type, values)) <= {str} and not set(map(type, values)) <= {int}:
        values = list(map(_plain, values))
    if len(kinds := set(map(type, values))) > 1:
        raise TypeError("Some keys are text and others are integers. Give every key one type.")
    try:
        return pa.array(values, pa.string() if kinds == {str} else pa.int64())
    except UnicodeError:  # A file name in no known encoding.
        return pa.array([value.encode(errors="backslashreplace").decode() for value in values])
    except OverflowError:
        raise ValueError(
            f"The key {max(values, key=abs)} does not fit in 64 bits. Give keys as text."
        ) from None


def _plain(key: Any) -> Key:
    value = os.fspath(key) if isinstance(key, os.PathLike) else key
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise TypeError(f"A key must be a string or an integer, but one is {key!r}. Pass another key=.")
    return str(value) if isinstance(value, str) else int(value)


def digests_of(keys: pa.Array) -> Digests:
    if pa.types.is_integer(keys.type) or not len(keys):
        numbers = np.asarray(keys, np.int64).view(np.uint64)
        return np.column_stack([numbers, np.zeros_like(numbers)])
    texts = keys.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, texts)), np.uint64).reshape(-1, 2)


def no_digests() -> Digests:
    return np.empty((0, 2), np.uint64)


class KeySet:
    """Finds keys by their digests. Of a key that is there twice, the earlier place is in `repeats`."""

    def __init__(self, digests: Digests) -> None:
        self._places = np.argsort(digests[:, 0], kind="stable")
        self._high, self._low = digests[self._places, 0], digests[self._places, 1]
        is_earlier = (self._high[:-1] == self._high[1:]) & (self._low[:-1] == self._low[1:])
        self.repeats: Indices = self._places[:-1][is_earlier]

    def __len__(self) -> int:
        return len(self._places)

    def digests(self) -> Digests:
        return np.column_stack([self._high, self._low])

    def find(self, digests: Digests) -> Indices:
        """The last place of each key, or -1."""
        found, asking = np.full(len(digests), -1), np.argsort(digests[:, 0])  # In order, for the cache.
        at = np.searchsorted(self._high, digests[asking, 0], side="right") - 1
        while len(self) and len(asking):
            same_high = (at >= 0) & (self._high[at] == digests[asking, 0])
            same = same_high & (self._low[at] == digests[asking, 1])
            found[asking[same]] = self._places[at[same]]
            asking, at = asking[same_high & ~same], at[same_high & ~same] - 1
        return found


class SeenKeys:
    """A set that grows, by merging sorted runs of like sizes."""

    def __init__(self) -> None:
        self._runs: list[KeySet] = []

    def add(self, digests: Digests) -> int | None:
        """Returns the place of a key that has been seen before, if there is one."""
        run = KeySet(digests)
        for repeats in run.repeats, *(np.flatnonzero(old.find(digests) >= 0) for old in self._runs):
            if len(repeats):
                return int(repeats[0])
        while self._runs and len(self._runs[-1]) <= len(run):
            run = KeySet(np.concatenate([self._runs.pop().digests(), run.digests()]))
        self._runs.append(run)
        return None


def repeated_key(key: Key) -> ValueError:
    return ValueError(f"Two samples have the key {key!r}. Pass a key= that is different for every sample.")


class Finished(NamedTuple):
    """The rows of a folder. A place counts through its parts."""

    keys: KeySet
    stamps: Stamps


@dataclass(frozen=True)
class Listing:
    """Keys that can be had without fetching a sample. A folder keeps the `kind` that it began with."""

    kind: str
    keys: Callable[[Indices], pa.Array]
    stamps: Callable[[Indices], Stamps] | None = None


def listing_of(dataset: Any, key: KeyArgument) -> Listing | None:
    """For a map-style dataset. None if only its samples hold their keys."""
    own = _own_listing(dataset, key if isinstance(key, str) else None)
    if callable(key):
        stamps = own.stamps if own else None
        return Listing(
            "a function", lambda at: key_array([key(dataset, index) for index in at.tolist()]), stamps
        )
    return own if own or key is not None else Listing("the index", pa.array)


def _own_listing(dataset: Any, column: str | None) -> Listing | None:
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        if (inner := _own_listing(dataset.dataset, column)) is None:
            return None
        chosen, stamps = np.asarray(dataset.indices, np.int64) % max(1, len(dataset.dataset)), inner.stamps  # type: ignore[arg-type]
        return Listing(
            inner.kind, lambda at: inner.keys(chosen[at]), stamps and (lambda at: stamps(chosen[at]))
        )
    if is_image_folder(dataset) and column in (None, "path") and len(dataset) == len(dataset._names):
        names = dataset._names
        return Listing(
            "the path", lambda at: names.take(at).cast(pa.string()), lambda at: stamps_of(dataset._listed(at))
        )
    is_folder = is_instance(dataset, "torchvision.datasets", "DatasetFolder")
    if is_folder and column is None and len(dataset.samples) == len(dataset):
        return _of_torchvision(dataset.samples, os.path.join(os.path.expanduser(dataset.root), ""))
    is_table = is_instance(dataset, "datasets", "Dataset") and column in dataset.column_names
    if is_table and dataset.format["type"] != "custom":  # A transform could change the column.
        table = dataset.select_columns([column]).with_format("arrow")
        return Listing(f"the column {column!r}", lambda at: key_array(table[at][column]))
    return None


def _of_torchvision(samples: Sequence[tuple[str, Any]], root: str) -> Listing:
    def keys(at: Indices) -> pa.Array:
        return key_array(
            [os.fspath(samples[i][0]).removeprefix(root).replace(os.sep, "/") for i in at.tolist()]
        )

    return Listing(
        "the path",
        keys,
        lambda at: stamps_of((*file_state(samples[i][0]), samples[i][1]) for i in at.tolist()),
    )


def file_state(path: str) -> tuple[int, int]:
    try:
        found = os.stat(path)
    except OSError:  # Fetching it will say why.
        return -1, -1
    return found.st_size, found.st_mtime_ns


def stamps_of(files: Iterable[tuple[int, int, Any]]) -> Stamps:
    """From each file's size, time and label. A new class folder can change the labels of the others."""
    return np.fromiter(
        (zlib.crc32(f"{size} {time} {label}".encode()) for size, time, label in files), np.uint32
    )
