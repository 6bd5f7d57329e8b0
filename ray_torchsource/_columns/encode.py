"""Python values to Arrow, a whole run at a time and never by Arrow's own inference, which alters values."""

import datetime
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import chain
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.tensors import as_array, is_image_class, is_numeric, pack, stack_scalars
from ray_torchsource._columns.types import EMPTY_DICT_FIELD, is_reserved, offsets_from, tuple_fields
from ray_torchsource._columns.unify import Irregular, Mismatch, conform, decimal_type, merge

# Arrow and Parquet stop at 64 levels of their own, and one of ours can take three.
MAX_DEPTH = 16
# Each position of a tuple is an Arrow array of its own.
MAX_TUPLE = 64
# Room to spare, so that a decimal column keeps one type from block to block.
_WHOLE_DIGITS = 18

Values = Sequence[Any]
Encoder = Callable[[Values, int], pa.Array]


class TooDeep(Exception):
    """Values nest more than MAX_DEPTH levels."""


def encode(values: Values, depth: int = 0) -> pa.Array:
    """Copies values into Arrow. Raises Irregular, Mismatch or TooDeep."""
    if depth > MAX_DEPTH:
        raise TooDeep
    encoders = set(map(_encoder, set(map(type, values))))
    if len(encoders) > 1:
        return _in_groups(values, map(_encoder, map(type, values)), depth)
    return encoders.pop()(values, depth) if encoders else pa.nulls(0)


def _in_groups(values: Values, keys: Iterable[Hashable], depth: int) -> pa.Array:
    """Encodes the values that share a key together, and puts all back in order."""
    groups = defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    arrays = [encode([values[position] for position in group], depth) for group in groups.values()]
    type_ = functools.reduce(merge, [array.type for array in arrays])
    order = np.argsort(np.concatenate(list(groups.values())))
    return pa.concat_arrays([conform(array, type_) for array in arrays]).take(order)


def _typed(values: Values, type_: pa.DataType | None) -> pa.Array:
    try:
        array = pa.array(values, type_)
    except (pa.ArrowException, OverflowError, UnicodeError, ValueError):
        raise Irregular from None
    if isinstance(array, pa.ChunkedArray):  # More than 2 GiB of text or bytes.
        return pa.array(values, pa.large_string() if type_ == pa.string() else pa.large_binary())
    return array


def _always(type_: pa.DataType) -> Encoder:
    return lambda values, depth: _typed(values, type_)


def _integers(values: Values, depth: int) -> pa.Array:
    try:
        return _typed(values, pa.int64())
    except Irregular:
        return _typed(values, pa.uint64())


def _decimals(values: Values, depth: int) -> pa.Array:
    if not all(map(Decimal.is_finite, values)):
        raise Irregular
    scale = max(0, -min(map(attrgetter("exponent"), map(Decimal.as_tuple, values))))
    return _typed(values, decimal_type(max(_WHOLE_DIGITS, max(map(Decimal.adjusted, values)) + 1), scale))


def _datetimes(values: Values, depth: int) -> pa.Array:
    zones = list(map(str, map(attrgetter("tzinfo"), values)))
    if len(set(zones)) > 1:
        return _in_groups(values, zones, depth)
    zone = _typed(values[:1], None).type.tz
    return _typed(values, pa.timestamp("us", zone))


def _pandas_timestamps(values: Values, depth: int) -> pa.Array:
    microseconds = _datetimes(values, depth)
    return _typed(values, pa.timestamp("ns", microseconds.type.tz))


def _times(values: Values, depth: int) -> pa.Array:
    if any(map(attrgetter("tzinfo"), values)):
        raise Irregular
    return _typed(values, pa.time64("us"))


def _numpy_scalars(values: Values, depth: int) -> pa.Array:
    dtypes = list(map(attrgetter("dtype"), values))
    if len(set(dtypes)) > 1:
        return _in_groups(values, dtypes, depth)
    return _typed(np.array(values), None)  # type: ignore[arg-type]


def _tensors(values: Values, depth: int) -> pa.Array:
    if depth == 0 and (labels := stack_scalars(values)) is not None:
        return pa.array(labels)
    try:
        arrays = list(map(as_array, values))
    except TypeError:
        raise Irregular from None
    kinds = list(map(attrgetter("dtype", "ndim"), arrays))
    if all(dtype.kind in "US" for dtype, _ in set(kinds)):
        return encode(list(map(methodcaller("tolist"), arrays)), depth)
    if len(set(kinds)) > 1:
        return _in_groups(arrays, kinds, depth)
    dtype, rank = kinds[0]
    if not is_numeric(dtype):
        raise Irregular
    return pa.array(np.array(arrays)) if depth == rank == 0 and dtype.kind != "c" else pack(arrays)


def _lists(values: Values, depth: int) -> pa.Array:
    offsets = offsets_from(np.fromiter(map(len, values), np.int64, len(values)))
    return pa.ListArray.from_arrays(offsets, encode(list(chain.from_iterable(values)), depth + 1))


def _tuples(values: Values, depth: int) -> pa.Array:
    length = len(values[0])
    if not 0 < length <= MAX_TUPLE or set(map(len, values)) != {length}:
        raise Irregular
    return pa.StructArray.from_arrays(_fields(values, range(length), depth), tuple_fields(length))


def _mappings(values: Values, depth: int) -> pa.Array:
    keys = list(values[0])
    if set(map(frozenset, values)) != {frozenset(keys)}:
        raise Irregular
    if not all(type(key) is str and not is_reserved(key) for key in keys):
        raise Irregular
    if not keys:  # Parquet cannot store a struct with no fields.
        return pa.StructArray.from_arrays([pa.nulls(len(values))], [EMPTY_DICT_FIELD])
    return pa.StructArray.from_arrays(_fields(values, keys, depth), keys)


def _fields(values: Values, keys: Iterable[str | int], depth: int) -> list[pa.Array]:
    fields = []
    for key in keys:
        try:
            fields.append(encode(list(map(itemgetter(key), values)), depth + 1))
        except Mismatch as mismatch:
            raise mismatch.under(key) from None
    return fields


def _objects(values: Values, depth: int) -> pa.Array:
    raise Irregular


_STRINGS = _always(pa.string())
_BYTES = _always(pa.binary())
# By exact class: a subclass, such as an enum or a named tuple, would come back as something else.
_ENCODERS: dict[type, Encoder] = {
    type(None): lambda values, depth: pa.nulls(len(values)),
    bool: _always(pa.bool_()),
    int: _integers,
    float: _always(pa.float64()),
    complex: _tensors,
    str: _STRINGS,
    np.str_: _STRINGS,
    bytes: _BYTES,
    bytearray: _BYTES,
    np.bytes_: _BYTES,
    Decimal: _decimals,
    datetime.datetime: _datetimes,
    datetime.date: _always(pa.date32()),
    datetime.time: _times,
    datetime.timedelta: _always(pa.duration("us")),
    list: _lists,
    tuple: _tuples,
    torch.Size: _lists,
}


@functools.lru_cache(maxsize=1024)
def _encoder(cls: type) -> Encoder:
    if cls in _ENCODERS:
        return _ENCODERS[cls]
    if issubclass(cls, np.ma.MaskedArray):
        return _objects
    if issubclass(cls, torch.Tensor | np.ndarray | np.complexfloating) or is_image_class(cls):
        return _tensors
    if issubclass(cls, np.number | np.bool_ | np.datetime64):
        return _numpy_scalars
    if cls.__name__ == "Timestamp" and cls.__module__.startswith("pandas"):
        return _pandas_timestamps
    return _mappings if issubclass(cls, Mapping) else _objects
