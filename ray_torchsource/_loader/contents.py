"""What a dataset holds, as a few integers that ranks and saved states compare."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_torchsource._core.fingerprint import Fingerprint, checksum, fingerprint, unknown
from ray_torchsource._core.held import held
from ray_torchsource._core.permutation import scramble
from ray_torchsource._core.seeding import held_generators
from ray_torchsource._datasets.indexed import probe

_PROBES = 6
# With fewer, an occasional augmentation that we cannot seed would often pass for a steady value.
_LOOKS = 3
_MOST_FIELDS = 8
# A digest's low bits follow its floats to a millionth, since other processors round differently.
_FLOATS, _SLACK = 2**28, 10
_PREFIX = "data:"


class Contents(NamedTuple):
    """`digests` has 0 for a field that cannot be compared. `blind` says that no field tells samples apart."""

    digests: dict[str, int]
    blind: bool
    opaque: bool


def look_at(dataset: Any, length: int) -> Contents:
    """Fetches a few samples. It reseeds the generators that `dataset` holds."""
    own, before = held_generators(dataset), settings(dataset)
    indices = sorted({(length - 1) * n // (_PROBES - 1) for n in range(_PROBES)}) if length > 0 else []
    looks = {index: [probe(dataset, index, own).fingerprint for _ in range(_LOOKS)] for index in indices}
    seen = {index: good for index, all_ in looks.items() if (good := [_fields(f) for f in all_ if f])}
    digests, varies, opaque = {"probes": checksum(list(seen))}, length == 1, False
    for name in sorted({name for fields in seen.values() for name in fields[0]}):
        each = [[_digest([look.get(name, {})]) for look in fields] for fields in seen.values()]
        steady = all(_agree(row[0], other) for row in each for other in row)
        firsts = [fields[0].get(name, {}) for fields in seen.values()]
        digests[name] = _digest(firsts) if steady else 0
        varies |= steady and len({row[0] for row in each}) > 1
        opaque |= any(map(unknown, firsts))
    if not varies and 0 in digests.values() and (settings(dataset) != before or _holds_an_iterator(dataset)):
        raise ValueError(
            f"{type(dataset).__name__} gives another sample each time for one index, as if it read the next "
            "in turn. It can then be neither shared out nor resumed. Make __getitem__ go by its index, or "
            "make it an IterableDataset."
        )
    if not varies:
        digests["list of samples"] = _listing(dataset, length)
    return Contents({_PREFIX + name: digest for name, digest in digests.items()}, not varies, opaque)


def _holds_an_iterator(dataset: object) -> bool:
    # A file that is read by seeking is one too, but then the samples' other fields tell them apart.
    return any(issubclass(type(value), Iterator) for _, value, _ in held(dataset))


def has_digests(state: Mapping[str, Any]) -> bool:
    return any(name.startswith(_PREFIX) for name in state)


def differing(ours: Mapping[str, int], theirs: Mapping[str, Any]) -> str | None:
    """Names a field that steadily differs. `theirs` may be a whole state."""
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


def _fields(found: Fingerprint) -> dict[str, Fingerprint]:
    fields: dict[str, Fingerprint] = {}
    for path, leaf in found.items():
        name = "".join(path.partition("]")[:2])
        fields.setdefault(name, {})[path] = leaf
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
