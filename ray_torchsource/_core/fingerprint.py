"""Fingerprints of samples, by which two builds, two ranks or two attempts are compared."""

import datetime
import decimal
import math
import os
import random
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_torchsource._core.tree import children, is_dense

_MAX_DEPTH = 8
_MAX_ITEMS = 64
_MAX_LEAVES = 4096
_MAX_ELEMENTS = 2**24
# Other processors round differently, so floats need only be this close, relative to the largest.
_TOLERANCE = 1e-4
_COMPARED_AS_TEXT = (type(None), int, complex, os.PathLike, decimal.Decimal, datetime.date, datetime.time)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Leaf(NamedTuple):
    """`floats` stand for a float value where rounding may differ, and `bits` where it may not.

    A value that is not `known` shows only its type: it can differ from another, but never proves them equal.
    """

    exact: object
    floats: tuple[float, ...] = ()
    bits: int = 0
    known: bool = True


Fingerprint = dict[str, Leaf]  # By the path of each field in the sample.


def fingerprint(sample: Any) -> Fingerprint:
    """Of a sample's fields, up to `_MAX_ITEMS` at each level."""
    return dict(islice(_walk(sample, "sample", _MAX_DEPTH, _MAX_ITEMS), _MAX_LEAVES))


def differences(expected: Fingerprint, found: Fingerprint) -> set[str]:
    """The fields of `expected` that `found` lacks, or holds otherwise."""
    return {path for path, leaf in expected.items() if path not in found or not _close(leaf, found[path])}


def unknown(found: Fingerprint) -> set[str]:
    """The fields whose values cannot be seen, so that a lack of `differences` says nothing about them."""
    return {path for path, leaf in found.items() if not leaf.known}


def checksum(value: Any) -> int:
    """Of all of a value, exactly. A pickle will not do, since it holds addresses and the order of sets."""
    found = _walk(value, type(value).__name__, _MAX_DEPTH, None)
    return zlib.crc32(ascii(sorted((path, str(leaf.exact), leaf.bits) for path, leaf in found)).encode())


def _close(a: Leaf, b: Leaf) -> bool:
    if a.exact != b.exact:
        return False
    scale = max(map(abs, a.floats), default=0.0)
    return all(abs(x - y) <= _TOLERANCE * scale for x, y in zip(a.floats, b.floats, strict=True))


def _walk(value: Any, path: str, depth: int, most: int | None) -> Iterator[tuple[str, Leaf]]:
    if most is not None and (isinstance(value, np.ndarray) or is_dense(value)):
        value = _thinned(value)
    if (fields := children(value)) is None and (leaf := _leaf(value)) is not None:
        yield path, leaf
        return
    if isinstance(value, set | frozenset):
        yield path, Leaf(sorted(map(checksum, value)))
        return
    if fields is None:
        # An object's text may hold an address, so its type and its attributes stand for it.
        fields = list(_state(value)) if depth else []
        yield path, Leaf(type(value).__name__, known=bool(fields))
    elif not depth:
        yield path, Leaf(type(value).__name__, known=False)
    if most is not None and not isinstance(value, list | tuple):  # Keys may have come out of a set.
        fields = sorted(fields, key=lambda field: str(field[0]))
    for key, child in islice(fields, most if depth else 0):
        yield from _walk(child, f"{path}[{key!r}]", depth - 1, most)


def _thinned(array: Any) -> Any:
    """A grid of a huge array's elements. It may be a mapped file that is larger than memory."""
    if math.prod(array.shape) <= _MAX_ELEMENTS:
        return array
    return array[tuple(slice(None, None, max(length // 16, 1)) for length in array.shape)]


def _state(value: Any) -> Iterable[tuple[Any, Any]]:
    """An object's attributes, or else what it would be rebuilt from."""
    if callable(value) or isinstance(value, _GENERATORS):
        return ()
    if attributes := getattr(value, "__dict__", None):
        return attributes.items()
    if isinstance(value, np.ndarray):
        return [("items", value.tolist())]
    try:
        _, arguments, *rest = value.__reduce_ex__(4)
        parts = [*arguments, *(list(part) if isinstance(part, Iterator) else part for part in rest)]
    except Exception:
        return ()
    return enumerate(part for part in parts if not (part is None or callable(part)))


def _leaf(value: Any) -> Leaf | None:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
            return Leaf(type(value).__name__, known=False)
        narrow = value.is_floating_point() and value.itemsize < 4
        value = (value.float() if narrow else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return None
    if isinstance(value, float) or is_array(value):
        return _array_leaf(value)
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return Leaf(zlib.crc32(value))
    return Leaf(str(value)) if isinstance(value, _COMPARED_AS_TEXT) else None


def is_array(value: object) -> bool:
    return hasattr(type(value), "__array_interface__")  # PIL's images have it too.


def _array_leaf(value: Any) -> Leaf:
    try:
        array = np.asarray(value)
    except OSError:  # An image decodes only now; the read will name it if it is damaged.
        return Leaf("undecodable", known=False)
    if array.dtype.kind not in "fc" or not array.size:
        return Leaf((array.shape, array_crc(array)))
    flat = np.nan_to_num(array.real.ravel().astype(np.float64), posinf=0, neginf=0)
    picked = flat[np.linspace(0, flat.size - 1, min(flat.size, _MAX_ITEMS)).astype(np.int64)]
    return Leaf(array.shape, (*picked.tolist(), float(np.abs(flat).mean())), array_crc(array))


def array_crc(array: np.ndarray, start: int = 0) -> int:
    """Goes on from `start`. An array of objects adds nothing, since its bytes are addresses."""
    return start if array.dtype.hasobject else zlib.crc32(array.tobytes(), start)
