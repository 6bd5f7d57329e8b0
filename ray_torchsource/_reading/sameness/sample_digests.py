"""Digests of single samples, which are quick enough to take of each one as it goes by.

States hold these numbers, so they never change. A digest is the same in every process.
It is taken at once, since a later step may alter the sample.
"""

import functools
import marshal
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from ray_torchsource._core.fingerprint import array_crc, checksum, is_array
from ray_torchsource._core.tree import is_dense, leaves, tensor_bytes
from ray_torchsource._reading.sameness.column_digests import LOCATION_FIELDS

MASK = 2**64 - 1
_SCALARS = frozenset({int, float, bool, str, type(None)})
# From version 3 on, marshal's output shows which values are one object.
_MARSHAL_VERSION = 2
_MOST_FIELDS = 8


def digest(value: Any, seed: int = 0) -> int:
    """A 64-bit digest of all of `value`. Passing the last digest as `seed` makes a running one."""
    kind = type(value)
    if kind in _SCALARS:
        return xxh3_64_intdigest(marshal.dumps(value, _MARSHAL_VERSION), seed)
    if kind is torch.Tensor:
        try:
            value = value.numpy()
        except (TypeError, RuntimeError):  # It has a gradient, a device or a type that NumPy lacks.
            return digest(checksum(value), seed)
        kind = np.ndarray
    if kind is np.ndarray and not value.dtype.hasobject:
        return xxh3_64_intdigest(value.tobytes(), seed)
    if kind is bytes:
        return xxh3_64_intdigest(value, seed)
    if kind is list or kind is tuple:
        return _of_sequence(value, seed)
    if kind is dict or isinstance(value, Mapping):
        total = 0  # A sum, since the keys may have come out of a set.
        for key, item in value.items():
            if key_digest := _of_key(key):
                total += digest(item, key_digest)
        return xxh3_64_intdigest((total & MASK).to_bytes(8), seed)
    return digest(checksum(value), seed)


@functools.lru_cache(maxsize=1024, typed=True)
def _of_key(key: Any) -> int:
    """0 for a field that says only where a sample was found."""
    return 0 if key in LOCATION_FIELDS else digest(key) or 1


def _of_sequence(items: Sequence[Any], seed: int) -> int:
    if len(items) > _MOST_FIELDS and _SCALARS.issuperset(map(type, items)):
        return xxh3_64_intdigest(marshal.dumps(list(items), _MARSHAL_VERSION), seed)
    for item in items:
        seed = digest(item, seed)
    return (seed + len(items) + 1) & MASK


def field_digests(samples: Sequence[Any]) -> tuple[int, ...]:
    """One digest for each field of these samples, so that noise in one field hides no other."""
    digests: list[int] = []
    for sample in samples:
        for number, value in enumerate(fields_of(sample)):
            number %= _MOST_FIELDS
            if number == len(digests):
                digests.append(0)
            digests[number] = digest(value, digests[number])
    return tuple(digests)


def stored_checksum(samples: list[Any]) -> int:
    """A positive checksum of the text, numbers and arrays alone. It stands for an order's first indices."""
    total = 0
    for leaf in leaves(samples):
        if isinstance(leaf, bytes):
            total = zlib.crc32(leaf, total)
        elif isinstance(leaf, str | int | float):
            total = zlib.crc32(f"{leaf},".encode(errors="replace"), total)
        elif is_dense(leaf):
            total = array_crc(tensor_bytes(leaf), total)
        elif is_array(leaf):
            total = array_crc(np.asarray(leaf), total)
        elif callable(getattr(type(leaf), "items", None)):  # A tokenizer's output, or a graph.
            total = zlib.crc32(stored_checksum(list(leaf.items())).to_bytes(8), total)
    return total + 1


def fields_of(sample: Any) -> Sequence[Any]:
    """The values in a dict or a short tuple. Any other sample is one field."""
    if type(sample) in (tuple, list) and len(sample) <= _MOST_FIELDS:
        return sample
    if type(sample) is dict or isinstance(sample, Mapping):
        return [sample[key] for key in sorted(sample, key=str) if key not in LOCATION_FIELDS]
    return (sample,)
