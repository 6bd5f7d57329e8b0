"""A digest of each sample's whole content, taken a column at a time.

Folders store these numbers, so they never change. A sample has the same digest in every process, and
whichever other samples it is digested with.
"""

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ray_torchsource._columns.tensors import is_image_class
from ray_torchsource._core.permutation import scramble
from ray_torchsource._core.tree import tensor_bytes

Hashes = NDArray[np.uint64]
Values = Sequence[Any]
Hasher = Callable[[Values, int], Hashes]

# Where WebDataset found a sample is no part of the sample.
LOCATION_FIELDS = ("__url__", "__local_path__")
_MOST_DEPTH = 32
# Smaller tensors are stacked first, since a call for each would cost more than the copy.
_STACKED_BYTES = 4096


def digest_each(values: Values) -> Hashes:
    """A 64-bit digest of each value. It raises for content that cannot be seen, such as a lock."""
    return _hashes(values, _MOST_DEPTH)


def digest_each_row(fields: Sequence[torch.Tensor]) -> Hashes:
    """As `digest_each` of the tuples `(field[row] for field in fields)`."""
    columns = [_of_stacked_tensors(field) for field in fields]
    return _of_sequences(np.column_stack(columns).ravel(), [len(fields)] * len(fields[0]))


def _hashes(values: Values, depth: int) -> Hashes:
    if not len(values):
        return np.empty(0, np.uint64)
    if not depth:
        raise RecursionError("it nests too deeply, or contains itself")
    hashers = set(map(_hasher, set(map(type, values))))
    if len(hashers) == 1:
        return hashers.pop()(values, depth - 1)
    return _in_groups(values, map(_hasher, map(type, values)), lambda group: _hashes(group, depth))


def _in_groups(values: Values, labels: Iterable[Hashable], hash_group: Callable[[Values], Hashes]) -> Hashes:
    """Hashes the values that share a label together."""
    groups = defaultdict(list)
    for row, label in enumerate(labels):
        groups[label].append(row)
    hashes = np.empty(len(values), np.uint64)
    for rows in groups.values():
        hashes[rows] = hash_group([values[row] for row in rows])
    return hashes


@functools.lru_cache(maxsize=4096)
def _tag(text: str) -> np.uint64:
    return np.uint64(xxh3_64_intdigest(text.encode(errors="surrogatepass")))


def _tagged(hashes: Hashes, tag: str) -> Hashes:
    return scramble(hashes ^ _tag(tag))


def _of_buffers(buffers: Iterable[Any], tag: str) -> Hashes:
    return _tagged(np.fromiter(map(xxh3_64_intdigest, buffers), np.uint64), tag)


def _of_rows(rows: np.ndarray, tag: str) -> Hashes:
    """For a matrix of bytes."""
    if not rows.shape[1]:
        return _of_buffers([b""] * len(rows), tag)
    if rows.shape[1] > _STACKED_BYTES:
        return _of_buffers(rows, tag)
    return _of_buffers(rows.view(f"V{rows.shape[1]}").ravel().tolist(), tag)


def _nones(values: Values, depth: int) -> Hashes:
    return np.full(len(values), _tag("None"))


def _texts(values: Values, depth: int) -> Hashes:
    return _of_buffers([text.encode(errors="surrogatepass") for text in values], "str")


def _bytes(values: Values, depth: int) -> Hashes:
    return _of_buffers(values, "bytes")


def _booleans(values: Values, depth: int) -> Hashes:
    return _tagged(np.array(values, np.uint64), "bool")


def _integers(values: Values, depth: int) -> Hashes:
    try:
        return _tagged(np.array(values, np.int64).view(np.uint64), "int")
    except OverflowError:
        if len(values) == 1:
            return _of_buffers([hex(values[0]).encode()], "long")
    return np.concatenate([_integers([value], depth) for value in values])


def _floats(values: Values, depth: int) -> Hashes:
    numbers = np.array(values, np.float64)
    numbers[np.isnan(numbers)] = np.nan  # A NaN has many spellings.
    return _tagged(numbers.view(np.uint64), "float")


def _paths(values: Values, depth: int) -> Hashes:
    return _of_buffers(map(os.fsencode, values), "path")


def _names(values: Values, depth: int) -> Hashes:
    return _of_buffers([value.__qualname__.encode() for value in values], "name")


def _tensors(values: Values, depth: int) -> Hashes:
    first = values[0]
    if first.layout == torch.strided and first.nbytes <= _STACKED_BYTES and len(values) > 1:
        try:
            if len(set(map(attrgetter("dtype"), values))) == 1 and not first.is_quantized:
                return _of_stacked_tensors(torch.stack(values))  # type: ignore[arg-type]
        except RuntimeError:  # Their shapes differ.
            pass
    hashes = np.empty(len(values), np.uint64)
    for row, tensor in enumerate(values):
        content = xxh3_64_intdigest(tensor_bytes(_dense(tensor)).data)
        hashes[row] = np.uint64(content) ^ _tag(f"{tensor.dtype}{tuple(tensor.shape)}")
    return scramble(hashes)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _of_stacked_tensors(stacked: torch.Tensor) -> Hashes:
    rows = tensor_bytes(stacked).reshape(len(stacked), stacked.nbytes // len(stacked))
    return _of_rows(rows, f"{stacked.dtype}{tuple(stacked.shape[1:])}")


def _arrays(values: Values, depth: int) -> Hashes:
    layouts = list(map(attrgetter("dtype", "shape"), values))
    if len(set(layouts)) > 1:
        return _in_groups(values, layouts, lambda group: _arrays(group, depth))
    dtype, shape = layouts[0]
    tag = f"{dtype.str}{shape}"
    if dtype.hasobject or dtype.names:  # Their bytes hold addresses, or padding.
        return _tagged(_hashes([array.tolist() for array in values], depth), tag)
    if values[0].nbytes > _STACKED_BYTES:
        return _of_buffers((np.ascontiguousarray(a).reshape(-1).view(np.uint8) for a in values), tag)
    return _of_buffers([array.tobytes() for array in values], tag)


def _masked_arrays(values: Values, depth: int) -> Hashes:
    return _hashes([(array.filled(), np.ma.getmaskarray(array)) for array in values], depth)


def _images(values: Values, depth: int) -> Hashes:
    parts = [(image.mode, image.size, image.tobytes(), image.getpalette()) for image in values]
    return _tagged(_hashes(parts, depth), "image")


def _sequences(values: Values, depth: int) -> Hashes:
    lengths = list(map(len, values))
    if len(set(lengths)) == 1 and 0 < lengths[0] < len(values):  # Fields, each with a type of its own.
        columns = [_hashes(column, depth) for column in zip(*values, strict=True)]
        return _of_sequences(np.column_stack(columns).ravel(), lengths)
    return _of_sequences(_hashes(list(chain.from_iterable(values)), depth), lengths)


def _of_sequences(items: Hashes, lengths: Sequence[int]) -> Hashes:
    """`items` are the hashes of all items, one sequence after another."""
    sizes = np.array(lengths, np.int64)
    ends = np.cumsum(sizes)
    starts = ends - sizes
    positions = (np.arange(len(items)) - np.repeat(starts, sizes) + 1).astype(np.uint64)
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(scramble(items ^ scramble(positions)))])
    return _tagged(running[ends] - running[starts], "sequence")


def _mappings(values: Values, depth: int) -> Hashes:
    names = list(map(tuple, values))
    if len(set(names)) > 1:
        return _in_groups(values, names, lambda group: _mappings(group, depth))
    # A sum, since the order of a mapping's keys may come from a set.
    total = np.zeros(len(values), np.uint64)
    for name, name_hash in zip(names[0], _hashes(names[0], depth), strict=True):
        if name not in LOCATION_FIELDS:
            total += scramble(_hashes(list(map(itemgetter(name), values)), depth) ^ scramble(name_hash[None]))
    return _tagged(total, "mapping")


def _sets(values: Values, depth: int) -> Hashes:
    return _tagged(np.array([_hashes(list(items), depth).sum() for items in values], np.uint64), "set")


def _dataclasses(values: Values, depth: int) -> Hashes:
    fields = [{f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)} for value in values]
    return _mappings(fields, depth)


def _frames(values: Values, depth: int) -> Hashes:
    """A pandas object's pickle holds its memory layout."""
    return _hashes([([axis.tolist() for axis in v.axes], v.to_numpy()) for v in values], depth)


def _objects(values: Values, depth: int) -> Hashes:
    return _tagged(_hashes(list(map(_state, values)), depth), "object")


def _state(value: Any) -> list[Any]:
    """What a pickle would rebuild the object from. Raises for one that cannot be pickled."""
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
    return [type(value).__name__, *parts]


_HASHERS: tuple[tuple[Any, Hasher], ...] = (
    (type(None), _nones),
    (str, _texts),
    (bytes | bytearray, _bytes),
    (bool, _booleans),
    (int, _integers),
    (float, _floats),
    (torch.Tensor, _tensors),
    (np.ma.MaskedArray, _masked_arrays),
    (np.ndarray | np.generic, _arrays),
    (list | tuple, _sequences),
    (Mapping, _mappings),
    (set | frozenset, _sets),
    (os.PathLike, _paths),
    (type | FunctionType | BuiltinFunctionType, _names),
)


@functools.lru_cache(maxsize=1024)
def _hasher(cls: type) -> Hasher:
    for classes, hasher in _HASHERS:
        if issubclass(cls, classes):
            return hasher
    if is_image_class(cls):
        return _images
    if cls.__module__.startswith("pandas") and cls.__name__ in ("Series", "DataFrame"):
        return _frames
    return _dataclasses if dataclasses.is_dataclass(cls) else _objects
