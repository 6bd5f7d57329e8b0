"""Small fingerprints of samples, by which two builds of a dataset are compared."""

import dataclasses
import datetime
import decimal
import os
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_torchsource._reading.fetching import Failure, Fetcher
from ray_torchsource._reading.kinds import is_instance
from ray_torchsource._sampling.permutation import mix
from ray_torchsource._sampling.rng import DrawWatch, RandomStream

_MAX_DEPTH = 8
_MAX_ITEMS = 64
# Other processors round differently, so floats need only be this close, relative to the largest.
_TOLERANCE = 1e-4
_COMPARED_AS_TEXT = (type(None), int, os.PathLike, decimal.Decimal, datetime.date, datetime.time)


class Leaf(NamedTuple):
    exact: object
    floats: tuple[float, ...] = ()


Fingerprint = dict[str, Leaf]  # By the path of each field in the sample.


class Probe(NamedTuple):
    sample: Any
    fingerprint: Fingerprint | None  # None where the sample failed.
    draws: frozenset[str]


def probe(dataset: Any, index: int) -> Probe:
    """Fetches a sample under seeds that are the same in every process."""
    with RandomStream(mix(index)):
        watch = DrawWatch()
        sample = Fetcher(dataset).one(index)
        failed = sample is None or isinstance(sample, Failure)
        return Probe(sample, None if failed else fingerprint(sample), watch.drawn())


def fingerprint(sample: Any) -> Fingerprint:
    return dict(_leaves(sample, "sample", _MAX_DEPTH))


def differences(expected: Fingerprint, found: Fingerprint) -> set[str]:
    """The fields of `expected` that `found` lacks, or holds otherwise."""
    return {path for path, leaf in expected.items() if path not in found or not _close(leaf, found[path])}


def _close(a: Leaf, b: Leaf) -> bool:
    if a.exact != b.exact:
        return False
    scale = max(map(abs, a.floats), default=0.0)
    return all(abs(x - y) <= _TOLERANCE * scale for x, y in zip(a.floats, b.floats, strict=True))


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Leaf]]:
    children: Any
    if isinstance(value, Mapping):
        children = ((key, value[key]) for key in sorted(value, key=str))
    elif isinstance(value, tuple | list):
        children = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    else:
        yield path, _leaf(value)
        return
    for key, child in islice(children, _MAX_ITEMS if depth else 0):
        yield from _leaves(child, f"{path}[{key!r}]", depth - 1)


def _leaf(value: Any) -> Leaf:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
        value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy(
            force=True
        )
    if isinstance(value, np.ndarray | np.generic | float) or is_instance(value, "PIL.Image", "Image"):
        return _array_leaf(value)
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return Leaf(zlib.crc32(value))
    # Any other object's text may hold an address, so only its type is compared.
    return Leaf(str(value) if isinstance(value, _COMPARED_AS_TEXT) else type(value).__name__)


def _array_leaf(value: Any) -> Leaf:
    try:
        array = np.asarray(value)
    except OSError:  # An image decodes only now; the read will name it if it is damaged.
        return Leaf("undecodable")
    if array.dtype.kind not in "fc" or not array.size:
        return Leaf((array.shape, 0 if array.dtype.hasobject else zlib.crc32(array.tobytes())))
    flat = np.nan_to_num(array.real.ravel().astype(np.float64), posinf=0, neginf=0)
    picked = flat[np.linspace(0, flat.size - 1, min(flat.size, _MAX_ITEMS)).astype(np.int64)]
    return Leaf(array.shape, (*picked.tolist(), float(np.abs(flat).mean())))
