"""Finding the lists that decide a dataset's samples, through its wrappers, parts and helpers."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import Subset

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.held import attributes_of
from ray_torchsource._datasets.keyed import outline_of, own_keyed
from ray_torchsource._datasets.kinds import is_map_style
from ray_torchsource._reading.sameness.entries.choosing import FEW, digests_of_lists
from ray_torchsource._reading.sameness.entries.digests import DETAIL, Digests, Exact, hashed, merged, under
from ray_torchsource._reading.sameness.entries.fetching import ENTRY_POINTS, Fetching, fetching_of
from ray_torchsource._reading.sameness.entries.lists import digests_of, exact_texts, list_length, order_of
from ray_torchsource._reading.sameness.entries.mapped import is_large_and_mapped

_MAX_HELPERS = 3  # How many objects that are no datasets may lie between a dataset and its list.
_MAX_GROUP = 64  # A larger dict holds data, and no lists by name.
_NO_HELPERS = (str, bytes, int, float, type, ModuleType, logging.Logger, torch.nn.Module)


class Walk:
    """One search through a dataset. Each method returns digests by their path from its argument."""

    def __init__(self) -> None:
        self._entered: set[int] = set()
        self._fetching: dict[tuple[type | FunctionType, frozenset[str]], Fetching] = {}

    def dataset(self, dataset: Any, called: frozenset[str] = ENTRY_POINTS) -> Digests:
        """`called` has the names that the code around the dataset uses."""
        if is_instance(dataset, "datasets", "Dataset"):
            return _of_hugging_face(dataset)
        if list_length(dataset) is not None:
            return digests_of(dataset)
        length = _length(dataset)
        if length is None:
            return {}
        found = self._object(dataset, length, called, _MAX_HELPERS)
        if (keyed := own_keyed(dataset)) is not None:
            found[".keys"] = exact_texts(pa.array(outline_of(keyed), pa.large_string()))
        if isinstance(dataset, Subset) and length < FEW and list_length(dataset.indices):
            found |= under(".indices", digests_of(dataset.indices))
        return found

    def _object(self, holder: Any, length: int, called: frozenset[str], helpers: int) -> Digests:
        if id(holder) in self._entered:
            return {}
        key = (holder if isinstance(holder, FunctionType) else type(holder)), called
        if key not in self._fetching:
            self._fetching[key] = fetching_of(*key)
        fetching = self._fetching[key]
        held = fetching.variables | _attributes(holder, fetching)
        held = {name: value for name, value in held.items() if name not in fetching.written}
        self._entered.add(id(holder))
        members = {f".{name}": value for name, value in held.items() if name in fetching.read}
        found = self._members(members, length, fetching, helpers)
        # Ours derive their lists from their inner datasets and the epoch, which may not have been set yet.
        if not type(holder).__module__.startswith("ray_torchsource."):
            found |= digests_of_lists(held, length, fetching.read)
        self._entered.remove(id(holder))
        return found

    def _members(self, members: dict[str, Any], length: int, fetching: Fetching, helpers: int) -> Digests:
        """Of the datasets, groups and helper objects among `members`, which are given by their paths."""
        found: Digests = {}
        for path, value in members.items():
            if not isinstance(value, _NO_HELPERS) and value is not None:
                with suppress(Exception):  # A proxy or a closed file may answer any question with an error.
                    found |= under(path, self._member(value, length, fetching, helpers))
        return found

    def _member(self, value: Any, length: int, fetching: Fetching, helpers: int) -> Digests:
        if _is_dataset(value):
            return self.dataset(value, fetching.read)
        if isinstance(value, list | tuple) and value and all(map(_is_dataset, value)):
            return self._parts(value, fetching)
        if not helpers:
            return {}
        if isinstance(value, list | tuple | dict):
            return self._group(value, length, fetching, helpers - 1)
        if list_length(value) is None and hasattr(value, "__dict__"):
            return self._object(value, length, fetching.read, helpers - 1)
        return {}

    def _group(self, group: Any, length: int, fetching: Fetching, helpers: int) -> Digests:
        """A few lists side by side, such as a `TensorDataset`'s tensors or a tokenizer's output."""
        if len(group) > _MAX_GROUP or len(group) == length >= FEW:
            return {}
        items = dict.items(group) if isinstance(group, dict) else enumerate(group)
        members = {f"[{key!r}]": value for key, value in items if isinstance(key, str | int)}
        found = self._members(members, length, fetching, helpers)
        for path, value in members.items():
            if list_length(value) == length >= FEW:
                found |= under(path, digests_of(value))
        return found

    def _parts(self, parts: Sequence[Any], fetching: Fetching) -> Digests:
        """Datasets in a row, as in a `ConcatDataset`. Each may be one file, and hold only its name."""
        found = under("[:]", merged([self.dataset(part, fetching.read) for part in parts]))
        found[f"{DETAIL}lengths"] = Exact(hashed([_length(part) for part in parts]))
        names: dict[str, list[Any]] = {}
        for part in parts:
            for attribute, value in getattr(part, "__dict__", {}).items():
                name = value.filename if isinstance(value, np.memmap) else value
                if isinstance(name, str | os.PathLike):
                    names.setdefault(attribute, []).append(name)
        return found | {f"[:].{attribute}": order_of(texts) for attribute, texts in names.items()}


def _is_dataset(value: Any) -> bool:
    if isinstance(value, str | bytes | dict) or not is_map_style(value):
        return False
    is_array = isinstance(value, np.ndarray | torch.Tensor) or list_length(value) is not None
    # A mapping, such as an open archive, has a length and items too.
    return not is_array and (isinstance(value, torch.utils.data.Dataset) or not hasattr(type(value), "keys"))


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:  # An inner object may have no length until it is opened.
        return None


def _attributes(holder: Any, fetching: Fetching) -> dict[str, Any]:
    """An object's own attributes and slots, and those of its class that fetching names."""
    found: dict[str, Any] = {}
    for cls in reversed(type(holder).__mro__):
        for name in sorted(vars(cls).keys() & fetching.read):
            member = vars(cls)[name]
            if isinstance(member, list | tuple | dict | np.ndarray) and not name.startswith("__"):
                found[name] = member
    return found | (attributes_of(holder) or {})


def _of_hugging_face(dataset: Any) -> Digests:
    """Its rows where they are cheap to read, and else its indices and data files."""
    table: pa.Table = dataset.data.table
    indices = None if dataset._indices is None else dataset._indices.column(0)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    readable = {name: column for name, column in columns.items() if not is_large_and_mapped(column)}
    found: Digests = {}
    for name, column in readable.items():
        found |= under(f"[{name!r}]", digests_of(column if indices is None else _taken(column, indices)))
    if len(readable) == len(columns):
        return found
    if indices is not None:
        return found | under(".indices", digests_of(indices))
    sources = {
        ".cache_files": [file["filename"] for file in dataset.cache_files],
        ".data_files": list(dataset.info.download_checksums or ()),
    }
    return found | {name: order_of(files) for name, files in sources.items() if files}


def _taken(column: pa.ChunkedArray, indices: pa.ChunkedArray) -> Any:
    try:
        return column.take(indices)
    except pa.ArrowInvalid:  # More than 2 GiB of text do not fit one array, so the indices stand for it.
        return indices
