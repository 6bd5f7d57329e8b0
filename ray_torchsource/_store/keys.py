"""Keys, which name rows, and sets of keys that hold millions."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

KEY = "key"  # The column.
CHUNK = "chunk"  # The column that numbers the rows of one key, where samples are expanded.
Key = str | int
Indices = NDArray[np.int64]
Digests = NDArray[np.uint64]  # Two words for each key. At 128 bits, equal digests are equal keys.


def key_array(values: Sequence[Any] | pa.Array | pa.ChunkedArray) -> pa.Array:
    """Keys as int64 or as text."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        if pa.types.is_integer(array.type) and not array.null_count:
            return array.cast(pa.int64())
        if array.type in (pa.string(), pa.large_string()) and not array.null_count:
            return array.cast(pa.string())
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
        self._high = digests[self._places, 0]
        self._low = digests[self._places, 1]
        is_earlier = (self._high[:-1] == self._high[1:]) & (self._low[:-1] == self._low[1:])
        self.repeats: Indices = self._places[:-1][is_earlier]

    def __len__(self) -> int:
        return len(self._places)

    def digests(self) -> Digests:
        return np.column_stack([self._high, self._low])

    def last_places(self) -> Indices:
        """For each place, the last one that has its key."""
        last = np.empty(len(self), np.int64)
        last[self._places] = self.find(self.digests())
        return last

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
