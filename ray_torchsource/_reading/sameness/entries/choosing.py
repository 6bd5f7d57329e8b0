"""Which of one object's lists say which sample lies at which index."""

import os
import re
from typing import Any

import numpy as np
import torch

from ray_torchsource._reading.sameness.entries.digests import DETAIL, Digests, under
from ray_torchsource._reading.sameness.entries.lists import digests_of, list_length, order_of

FEW = 8  # A shorter list can have the dataset's length by chance.
_FILE_NAME = re.compile(r"[^/.\s]\.[A-Za-z]\w{0,7}$|^(/|\./|\w+://)")


def digests_of_lists(held: dict[str, Any], length: int, read: frozenset[str]) -> Digests:
    """Digests of the lists among an object's attributes, for a dataset of `length` samples.

    The lists that fetching `read`s come first. Others count only if none of those names the samples, since
    a leftover listing, or a dict for looking names up, may well be in any order.
    """
    lists = {name: value for name, value in held.items() if list_length(value)}
    dicts = {name: value for name, value in held.items() if isinstance(value, dict) and name in read}
    for name, table in list(dicts.items()):
        if len(table) == length and table.keys() == set(range(length)):
            lists[name] = [table[index] for index in range(length)]
            del dicts[name]
    used = {name: values for name, values in lists.items() if name in read}
    file_counts = {_file_count(values, length) for values in used.values()}

    def is_per_sample(values: Any) -> bool:
        return len(values) == length >= FEW

    def naming(candidates: dict[str, Any]) -> dict[str, Any]:
        """Those with a name for each sample, or for each file."""
        fitting = {n: v for n, v in candidates.items() if is_per_sample(v) or len(v) in file_counts}
        listed = {name: list(v) if isinstance(v, dict) else v for name, v in fitting.items()}
        return {name: values for name, values in listed.items() if _has_names(values)}

    chosen = {name: values for name, values in used.items() if is_per_sample(values)}
    names = naming(used) or naming(dicts)
    if not names and not any(map(_holds_samples, chosen.values())):
        names = naming(lists)
    found: Digests = {}
    for name, values in (chosen | names).items():
        found |= under(f".{name}", digests_of(values))
    for name, values in used.items():
        if not names and (files := _files_in(values) or _ids_in(values, length)):
            found[f".{name}{DETAIL}order"] = order_of(files)
    return found


def _file_count(sizes: Any, length: int) -> int | None:
    """How many files there are, if `sizes` has the number of samples in each, or their running total."""
    if isinstance(sizes, np.memmap) or not 1 < len(sizes) < length:
        return None
    if isinstance(sizes, np.ndarray | torch.Tensor) and sizes.ndim == 1:
        sizes = sizes.tolist()
    if not isinstance(sizes, list | tuple) or not all(isinstance(size, int | np.integer) for size in sizes):
        return None
    if sizes[-1] == length:
        return len(sizes) - int(sizes[0] == 0)
    return len(sizes) if sum(map(int, sizes)) == length else None


def _has_names(values: Any) -> bool:
    """Whether the entries are text, or records with text, that is not the same for the first few."""
    if not isinstance(values, list | tuple | np.ndarray):
        return not isinstance(values, range | torch.Tensor)  # A table or a column.
    names = [tuple(map(str, _texts_in(entry))) for entry in values[:FEW]]
    return all(names) and len(set(names)) > len(names) // 2


def _texts_in(entry: Any) -> list[Any]:
    if isinstance(entry, dict):
        entry = list(entry.values())
    fields = entry[:FEW] if isinstance(entry, list | tuple) else [entry]
    return [field for field in fields if isinstance(field, str | bytes | os.PathLike)]


def _holds_samples(values: Any) -> bool:
    """Whether each entry is an array in memory, which is better evidence than any listing beside it."""
    if isinstance(values, list | tuple):
        return isinstance(values[0], np.ndarray | torch.Tensor)
    return getattr(values, "ndim", 1) > 1 and bool(digests_of(values[:1]))


def _ids_in(values: Any, length: int) -> list[str]:
    """The entries as text, if they may each stand for a group of samples, as the ids of videos do."""
    is_plain = isinstance(values, list | tuple) and FEW <= len(values) < length
    return list(map(str, values)) if is_plain and {int, str}.issuperset(map(type, values)) else []


def _files_in(values: Any) -> list[Any]:
    """The file of each entry, or none if this is no list of files."""
    files = []
    for entry in values if isinstance(values, list | tuple) else ():
        texts = _texts_in(entry.filename if isinstance(entry, np.memmap) else entry)
        if not texts or not (isinstance(texts[0], os.PathLike) or _FILE_NAME.search(str(texts[0]))):
            return []
        files.append(texts[0])
    return files
