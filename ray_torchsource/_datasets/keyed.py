"""What a map-style dataset can say about its samples without fetching one: their keys and stamps.

A job uses this to find what is left to do, and what has changed, without reading the data.
A dataset of ours takes part by having a method `_keyed()` that returns a `Keyed`.

Its method `_settings()` returns the arguments that decide its samples, by name: plain values, and the user's
functions. Each is a part of a job's identity. An attribute called `transform` counts without being listed.
Job folders store those parts, so a new setting is left out while it has its default.

Its static method `_expand(sample)`, if it has one, yields what a job stores a row for, such as frames.
"""

import os
import zlib
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch.utils.data import Subset

from ray_torchsource._core.checks import is_instance

Indices = NDArray[np.int64]
Hashes = NDArray[np.uint64]
Keys: TypeAlias = pa.Array | list[str]


class Keyed(Protocol):
    """The keys and stamps of one dataset's samples, by index."""

    @property
    def kind(self) -> str:
        """What the keys are, such as "the path". A job's folder stores these words, so they never change."""

    @property
    def field(self) -> str | None:
        """The field in which each sample holds its key as well, if there is one."""

    def __len__(self) -> int: ...

    def keys(self, indices: Indices) -> Keys:
        """A key for each sample, which is its own and stays the same as other samples come and go."""

    def stamps(self, indices: Indices) -> Hashes | None:
        """A number for each sample that changes whenever it does. None if only its content can tell."""


def own_keyed(dataset: Any) -> Keyed | None:
    """The `Keyed` of one of our datasets, or of a subclass. None for any other."""
    return _ask(dataset, "_keyed")


def own_settings(dataset: Any) -> dict[str, Any]:
    """What decides the samples of one of our datasets, by the names of its arguments. Empty for any other."""
    return _ask(dataset, "_settings") or {}


def own_expand(dataset: Any) -> Callable[[Any], Iterable[Any]] | None:
    """The built-in `expand` of one of our datasets, also through a `Subset`. None for any other."""
    if is_plain_subset(dataset):
        return own_expand(dataset.dataset)
    return _own_method(dataset, "_expand")


def _ask(dataset: Any, name: str) -> Any:
    """The answer of a method that we wrote, or None."""
    method = _own_method(dataset, name)
    return None if method is None else method(dataset)


def _own_method(dataset: Any, name: str) -> FunctionType | None:
    """None unless we wrote it. A user's method may have the same name by chance."""
    method = getattr(type(dataset), name, None)
    if isinstance(method, FunctionType) and method.__module__.startswith("ray_torchsource."):
        return method
    return None


def keyed_of(dataset: Any) -> Keyed | None:
    """The `Keyed` of one of our datasets or of torchvision's folders, also through a `Subset`."""
    if is_plain_subset(dataset):
        whole = keyed_of(dataset.dataset)
        return None if whole is None else _Chosen(whole, chosen_indices(dataset))
    keyed = own_keyed(dataset)
    if keyed is None and is_instance(dataset, "torchvision.datasets", "DatasetFolder"):
        keyed = _TorchvisionFiles(dataset)
    if keyed is None or len(keyed) != len(dataset):  # A subclass with a length of its own has other indices.
        return None
    return keyed


def outline_of(keyed: Keyed) -> Keys:
    """Texts by which two processes compare their keys: all keys, or those of a shorter `outline()`."""
    if hasattr(keyed, "outline"):
        return keyed.outline()
    return keyed.keys(np.arange(len(keyed)))


def shards_of(keyed: Keyed | None, indices: Indices) -> Indices | None:
    """The number of the file that holds each sample, where one reader should have all of a file."""
    method = getattr(keyed, "shards", None)
    return None if method is None else method(indices)


def file_hashes(files: Iterable[tuple[int, int, Any]]) -> Hashes:
    """Stamps from each file's size, time and label. A new class folder can change the others' labels."""
    texts = (f"{size} {time} {label}".encode() for size, time, label in files)
    return np.fromiter(map(zlib.crc32, texts), np.uint64)


def is_plain_subset(dataset: Any) -> bool:
    """Whether this is a `Subset` that gives its dataset's samples unchanged."""
    return isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__


def chosen_indices(subset: Any) -> Indices:
    """A `Subset`'s indices, with negative ones counted from the end."""
    return np.asarray(subset.indices, np.int64) % max(1, len(subset.dataset))


class _Chosen:
    """The keys and stamps of a `Subset`."""

    def __init__(self, whole: Keyed, chosen: Indices) -> None:
        self.kind = whole.kind
        self.field = whole.field
        self._whole = whole
        self._chosen = chosen

    def __len__(self) -> int:
        return len(self._chosen)

    def keys(self, indices: Indices) -> Keys:
        return self._whole.keys(self._chosen[indices])

    def stamps(self, indices: Indices) -> Hashes | None:
        return self._whole.stamps(self._chosen[indices])

    def shards(self, indices: Indices) -> Indices | None:
        return shards_of(self._whole, self._chosen[indices])


class _TorchvisionFiles:
    """The files of torchvision's `ImageFolder` or `DatasetFolder`, by their paths below its root."""

    kind = "the path"
    field = None

    def __init__(self, dataset: Any) -> None:
        self._samples = dataset.samples
        self._root = os.path.join(os.path.expanduser(dataset.root), "")

    def __len__(self) -> int:
        return len(self._samples)

    def keys(self, indices: Indices) -> Keys:
        paths = (os.fspath(self._samples[index][0]) for index in indices.tolist())
        return [path.removeprefix(self._root).replace(os.sep, "/") for path in paths]

    def stamps(self, indices: Indices) -> Hashes:
        samples = (self._samples[index] for index in indices.tolist())
        return file_hashes((*_size_and_time(sample[0]), sample[1]) for sample in samples)


def _size_and_time(path: str) -> tuple[int, int]:
    try:
        found = os.stat(path)
    except OSError:  # Fetching it will say why.
        return -1, -1
    return found.st_size, found.st_mtime_ns
