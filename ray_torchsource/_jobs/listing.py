"""The keys and stamps that a map-style dataset can give without fetching a sample."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import Subset

from ray_torchsource._core.checks import is_instance
from ray_torchsource._datasets.kinds import is_image_folder
from ray_torchsource._datasets.parquet.numbered import NumberedRows
from ray_torchsource._jobs.settings import FieldOrFunction
from ray_torchsource._store.digests import given_stamps
from ray_torchsource._store.keys import Indices, key_array
from ray_torchsource._store.stamps import Stamps, file_stamps

BY_INDEX = "the index"
BY_POSITION = "the position"
ListKeys = Callable[[Indices], pa.Array]
ListStamps = Callable[[Indices], Stamps]


@dataclass(frozen=True)
class Listing:
    """Keys by index. A folder keeps the `kind` that it began with."""

    kind: str
    keys: ListKeys


@dataclass(frozen=True)
class _Files:
    paths: ListKeys
    stamps: ListStamps


def by_column(name: object) -> str:
    """The kind of keys that are a field of the samples."""
    return f"the column {name!r}"


def listed_keys(dataset: Any, key: FieldOrFunction) -> Listing | None:
    """None if only the samples hold their keys."""
    if callable(key):
        return Listing("a function", lambda at: key_array([key(dataset, index) for index in at.tolist()]))
    files = _files_of(dataset)
    if files and (key is None or (key == "path" and is_image_folder(_innermost(dataset)))):
        return Listing("the path", files.paths)
    if key is None:
        return Listing(BY_INDEX, pa.array)
    if (column := _column_of(dataset, key)) is None:
        return None
    return Listing(by_column(key), lambda at: key_array(column(at)))


def listed_stamps(dataset: Any, stamp: FieldOrFunction) -> ListStamps | None:
    """None if only the samples show their stamps."""
    if callable(stamp):
        return lambda at: given_stamps([stamp(dataset, index) for index in at.tolist()])
    if stamp is None:
        files = _files_of(dataset)
        return files.stamps if files else None
    if (column := _column_of(dataset, stamp)) is None:
        return None
    return lambda at: given_stamps(column(at).to_pylist())


def key_of_bad_sample(dataset: Any, column: str, index: int) -> Any:
    """Where a table's transform has failed on a row, the table still has the key. None for other data."""
    if _is_plain_subset(dataset):
        return key_of_bad_sample(dataset.dataset, column, dataset.indices[index])
    if isinstance(dataset, NumberedRows):
        return dataset.stored_row(index).get(column)
    if is_instance(dataset, "datasets", "Dataset") and column in dataset.column_names:
        return dataset.select_columns([column]).with_format(None)[int(index)][column]
    return None


def _is_plain_subset(dataset: Any) -> bool:
    return isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__


def _innermost(dataset: Any) -> Any:
    return _innermost(dataset.dataset) if _is_plain_subset(dataset) else dataset


def _chosen(subset: Any) -> Indices:
    return np.asarray(subset.indices, np.int64) % max(1, len(subset.dataset))


def _column_of(dataset: Any, name: str) -> ListKeys | None:
    """A Hugging Face table's column, unless a transform could change it."""
    if _is_plain_subset(dataset):
        if (inner := _column_of(dataset.dataset, name)) is None:
            return None
        chosen = _chosen(dataset)
        return lambda at: inner(chosen[at])
    is_table = is_instance(dataset, "datasets", "Dataset") and name in dataset.column_names
    if not is_table or dataset.format["type"] == "custom":
        return None
    table = dataset.select_columns([name]).with_format("arrow")
    return lambda at: table[at][name]


def _files_of(dataset: Any) -> _Files | None:
    if _is_plain_subset(dataset):
        if (inner := _files_of(dataset.dataset)) is None:
            return None
        chosen = _chosen(dataset)
        return _Files(lambda at: inner.paths(chosen[at]), lambda at: inner.stamps(chosen[at]))
    if is_image_folder(dataset) and len(dataset) == len(dataset._names):
        return _Files(
            lambda at: dataset._names.take(at).cast(pa.string()), lambda at: file_stamps(dataset._listed(at))
        )
    if is_instance(dataset, "torchvision.datasets", "DatasetFolder") and len(dataset.samples) == len(dataset):
        return _torchvision_files(dataset.samples, os.path.join(os.path.expanduser(dataset.root), ""))
    return None


def _torchvision_files(samples: Sequence[tuple[str, Any]], root: str) -> _Files:
    def paths(at: Indices) -> pa.Array:
        whole = (os.fspath(samples[index][0]) for index in at.tolist())
        return key_array([path.removeprefix(root).replace(os.sep, "/") for path in whole])

    def stamps(at: Indices) -> Stamps:
        return file_stamps((*_size_and_time(samples[index][0]), samples[index][1]) for index in at.tolist())

    return _Files(paths, stamps)


def _size_and_time(path: str) -> tuple[int, int]:
    try:
        found = os.stat(path)
    except OSError:  # Fetching it will say why.
        return -1, -1
    return found.st_size, found.st_mtime_ns
