"""The loader's look at a map-style dataset: a description for the ranks, and a few integers for its state.

States hold the integers, so the indices that are fetched and the way that they are digested never change.
"""

import math
import threading
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from ray_torchsource._core.fingerprint import Fingerprint, checksum, fingerprint, unknown
from ray_torchsource._core.held import held, is_users_file
from ray_torchsource._core.permutation import scramble
from ray_torchsource._core.seeding import held_generators
from ray_torchsource._datasets.ahead import announce
from ray_torchsource._reading.crashes import CrashLog
from ray_torchsource._reading.sameness.builds import Description
from ray_torchsource._reading.sameness.probes import probe

_PROBES = 6
_TWIN_DEPTH = 4
_MOST_OUTLINED = 16
_MOST_FIELDS = 8
# A digest's low bits follow its floats to a millionth, since other processors round differently.
_FLOATS, _SLACK = 2**28, 10
_PREFIX = "data:"


class Contents(NamedTuple):
    """What a look at a dataset has found.

    Args:
        description: What the ranks compare.
        digests: What a state holds: one for each field, which is 0 if the field is noisy.
        blind: No field tells the samples apart.
        opaque: Some value cannot be seen.
    """

    description: Description
    digests: dict[str, int]
    blind: bool
    opaque: bool


def look_at(dataset: Any, length: int, crashes: CrashLog | None = None) -> Contents:
    """Fetches a few samples. It reseeds the generators that `dataset` holds."""
    own = held_generators(dataset)
    indices = sorted({(length - 1) * n // (_PROBES - 1) for n in range(_PROBES)}) if length > 0 else []
    announce(dataset, indices * 3)
    description = Description(length)
    looks: dict[int, list[dict[str, Fingerprint]]] = {index: [] for index in indices}
    # Each look is at a twin with caches of its own, or noise that the dataset caches would seem steady.
    for order in indices, indices[::-1], indices:
        twin = twin_of(dataset)
        for index in order:
            if found := probe(twin, index, own, crashes).fingerprint:
                description.add(index, found)
                looks[index].append(_fields(found))
    # Three looks miss much of a sparse noise, such as masked tokens, so all of a noisy field is left out.
    description.noisy = set(map(_field_of, description.noisy))
    seen = {index: fields for index, fields in looks.items() if fields}
    digests, varies, opaque = {"probes": checksum(list(seen))}, length == 1, False
    goes_by_turn = False
    for name in sorted({name for fields in seen.values() for name in fields[0]}):
        each = [[_digest([look.get(name, {})]) for look in fields] for fields in seen.values()]
        steady = all(_agree(row[0], other) for row in each for other in row)
        firsts = [fields[0].get(name, {}) for fields in seen.values()]
        digests[name] = _digest(firsts) if steady else 0
        varies |= steady and len({row[0] for row in each}) > 1
        opaque |= any(map(unknown, firsts))
        goes_by_turn |= not steady and all(_agree(row[0], row[-1]) for row in each)
    if not varies and 0 in digests.values() and (goes_by_turn or _holds_an_iterator(dataset)):
        raise ValueError(
            f"{type(dataset).__name__} gives another sample each time for one index, as if it read the next "
            "in turn. It can then be neither shared out nor resumed. Make __getitem__ go by its index, or "
            "make it an IterableDataset."
        )
    if not varies:
        digests["list of samples"] = listing = _listing(dataset, length)
        if listing:
            description.lists["of samples"] = listing // _FLOATS
    stored = {_PREFIX + name: digest for name, digest in digests.items()}
    return Contents(description, stored, blind=not varies, opaque=opaque)


def twin_of(value: Any, depth: int = _TWIN_DEPTH) -> Any:
    """A copy whose counters, dicts and lists are its own. It shares all else, and runs no code to be made."""
    kind = type(value)
    if kind is list and value and depth and isinstance(value[0], Dataset):
        return [twin_of(part, depth - 1) for part in value]
    if kind in (list, set, dict, OrderedDict, defaultdict):
        return value.copy()
    method = getattr(kind, "__iter__" if isinstance(value, IterableDataset) else "__getitem__", None)
    fetch = getattr(method, "__code__", None)
    is_dataset = fetch is not None and (is_users_file(fetch.co_filename) or kind in (Subset, ConcatDataset))
    if not (depth and is_dataset and hasattr(value, "__dict__")) or hasattr(kind, "__del__"):
        return value
    if kind.__new__ is not object.__new__ or any(vars(base).get("__slots__") for base in kind.__mro__):
        return value
    twin = object.__new__(kind)
    vars(twin).update({name: twin_of(inner, depth - 1) for name, inner in vars(value).items()})
    return twin


def _holds_an_iterator(dataset: object) -> bool:
    # A file that is read by seeking is one too, but then the samples' other fields tell them apart.
    return any(issubclass(type(value), Iterator) for _, value, _ in held(dataset))


def has_digests(state: Mapping[str, Any]) -> bool:
    return any(name.startswith(_PREFIX) for name in state)


def differing(ours: Mapping[str, int], theirs: Mapping[str, Any]) -> str | None:
    """Names a field in which a look's digests differ from those in a state."""
    names = {name for name in (*ours, *theirs) if name.startswith(_PREFIX)}
    probes, listing = _PREFIX + "probes", _PREFIX + "list of samples"
    # A sample that failed on one side is the read's to report.
    for name in sorted(names if ours.get(probes) == theirs.get(probes) else names & {listing}):
        one, other = (side.get(name, int(name != listing)) for side in (ours, theirs))
        if one and other and not _agree(one, other):
            return name.removeprefix(_PREFIX)
    return None


def is_opaque(samples: list[Any]) -> bool:
    """Whether some value cannot be seen, and those that can do not tell the samples apart."""
    return any(unknown(fingerprint(s)) for s in samples) and len(set(map(checksum, samples))) == 1


def settings(dataset: object) -> int:
    """A digest of a dataset's attributes: the evidence that is left where its samples give none."""
    return _digest([fingerprint(getattr(dataset, "__dict__", None))]) // _FLOATS


def shared_settings(dataset: object) -> int:
    """As `settings`, without what each thread keeps for itself, such as its connection. No state holds it."""
    kinds = [
        type(value).__name__ for _, value, _ in held(dataset) if issubclass(type(value), threading.local)
    ]
    found = fingerprint(getattr(dataset, "__dict__", None))
    locals_at = tuple(path for path, leaf in found.items() if leaf.exact in kinds)
    return (
        _digest([{path: leaf for path, leaf in found.items() if not path.startswith(locals_at)}]) // _FLOATS
    )


def outline(dataset: object) -> list[Any]:
    """Changes when an attribute of the dataset, or of one that it wraps, is assigned. It is quick."""
    found: list[Any] = []
    datasets = [dataset]
    for each in datasets:
        for value in getattr(each, "__dict__", {}).values():
            found.append(value if type(value) in (int, float, str) else id(value))
            inner = value[:_MOST_OUTLINED] if type(value) is list else [value]
            if len(datasets) < _MOST_OUTLINED:
                datasets += [part for part in inner if isinstance(part, Dataset)]
    return found


def _field_of(path: str) -> str:
    """The outermost field: `sample['ids']` for `sample['ids'][3]`."""
    return "".join(path.partition("]")[:2])


def _fields(found: Fingerprint) -> dict[str, Fingerprint]:
    fields: dict[str, Fingerprint] = {}
    for path, leaf in found.items():
        fields.setdefault(_field_of(path), {})[path] = leaf
    if len(fields) <= _MOST_FIELDS:
        return fields
    folded: dict[str, Fingerprint] = {}
    for name, leaves in fields.items():
        folded.setdefault(f"field group {zlib.crc32(ascii(name).encode()) % _MOST_FIELDS}", {}).update(leaves)
    return folded


def _digest(prints: list[Fingerprint]) -> int:
    leaves = [item for found in prints for item in sorted(found.items())]
    exact = zlib.crc32(ascii([(path, str(leaf.exact)) for path, leaf in leaves]).encode()) >> 8
    floats = np.array([value for _, leaf in leaves for value in leaf.floats])
    level = 0.0
    if 0 < (total := float(np.abs(floats).sum())) < math.inf:
        weights = scramble(np.arange(1, len(floats) + 1, dtype=np.uint64)) / 2**63 - 1
        level = float(weights @ floats) / total + math.log(total)
    return (exact + 1) * _FLOATS + round(level * 1e6) % _FLOATS


def _agree(one: int, other: int) -> bool:
    return one // _FLOATS == other // _FLOATS and (one - other + _SLACK) % _FLOATS <= 2 * _SLACK


def _listing(dataset: object, length: int) -> int:
    """A digest of the lists with one entry for each sample, such as files or a `Subset`'s indices."""
    lists = [
        value[:: max(length // 64, 1)]
        for _, value, _ in held(dataset)
        if type(value) in (list, tuple, range, np.ndarray, torch.Tensor)
        and getattr(value, "shape", None) != ()
        and len(value) == length
    ]
    return _digest(list(map(fingerprint, lists))) if lists else 0
