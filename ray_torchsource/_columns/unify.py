"""Which samples' values can share a column, and in which type."""

import pyarrow as pa

from ray_torchsource._columns.casting import cast_exactly
from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.pickling import pickle_values
from ray_torchsource._columns.types import (
    NUMBERS,
    PICKLED,
    PickledType,
    TensorType,
    is_list,
    is_tuple,
    type_name,
)

_LARGER = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}


class Irregular(Exception):
    """Arrow cannot hold these values exactly, so their column has to be pickled."""


class Mismatch(Exception):
    """Values that do not belong in one column."""

    def __init__(self, found: str, expected: str, *, of_tensors: bool = False) -> None:
        super().__init__(found, expected)
        self.found = found
        self.expected = expected
        self.of_tensors = of_tensors
        self.path = ""

    def under(self, key: str | int) -> Exception:
        """What this means for the dict or tuple that holds the values under `key`."""
        # Free-form records, as JSON gives them, are data; tensors that disagree are a fault.
        if isinstance(key, str) and not self.of_tensors:
            return Irregular()
        self.path = f"[{key!r}]{self.path}"
        return self


def unify(known: pa.DataType, new: pa.DataType) -> pa.DataType:
    """The type of a column that holds both. Raises Mismatch where there should be none."""
    try:
        return merge(known, new)
    except Irregular:
        return PICKLED


def merge(known: pa.DataType, new: pa.DataType) -> pa.DataType:
    """As `unify`, for a part of a value: raises Irregular, since only a whole column is pickled."""
    if known == new or pa.types.is_null(new):
        return known
    if pa.types.is_null(known):
        return new
    if isinstance(known, TensorType) or isinstance(new, TensorType):
        return _merge_tensors(known, new)
    if isinstance(known, PickledType) or isinstance(new, PickledType):
        raise Irregular
    if is_list(known) and is_list(new):
        make = pa.list_ if pa.types.is_list(known) and pa.types.is_list(new) else pa.large_list
        return make(merge(known.value_type, new.value_type))
    if pa.types.is_struct(known) and pa.types.is_struct(new):
        return _merge_structs(known, new)
    return _merge_scalars(known, new)


def _merge_tensors(known: pa.DataType, new: pa.DataType) -> pa.DataType:
    if isinstance(known, TensorType) and isinstance(new, TensorType):
        if (known.dtype, known.rank) == (new.dtype, new.rank):
            return TensorType(known.dtype, (None,) * known.rank)
    elif type_name(known) == type_name(new):  # A number beside a tensor of rank 0.
        return new if isinstance(known, TensorType) else known
    raise Mismatch(type_name(new), type_name(known), of_tensors=True)


def _merge_structs(known: pa.DataType, new: pa.DataType) -> pa.DataType:
    # Arrow would give each row the other's keys too.
    if set(known.names) != set(new.names):
        raise Irregular
    fields = []
    for position, field in enumerate(known):
        try:
            fields.append((field.name, merge(field.type, new.field(field.name).type)))
        except Mismatch as mismatch:
            raise mismatch.under(position if is_tuple(known) else field.name) from None
    return pa.struct(fields)


def _merge_scalars(known: pa.DataType, new: pa.DataType) -> pa.DataType:
    if known in NUMBERS and new in NUMBERS:
        return max(known, new, key=NUMBERS.index)
    if pa.types.is_decimal(known) and pa.types.is_decimal(new):
        whole = max(known.precision - known.scale, new.precision - new.scale)
        return decimal_type(whole, max(known.scale, new.scale))
    if pa.types.is_timestamp(known) and pa.types.is_timestamp(new) and known.tz and new.tz:
        if known.tz != new.tz:
            raise Irregular
        return max(known, new, key=lambda type_: ["s", "ms", "us", "ns"].index(type_.unit))
    for small, large in _LARGER.items():
        if known in (small, large) and new in (small, large):
            return large
    raise Mismatch(type_name(new), type_name(known))


def decimal_type(whole_digits: int, scale: int) -> pa.DataType:
    precision = whole_digits + scale
    if precision > 76:
        raise Irregular
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def conform(array: pa.Array, type_: pa.DataType) -> pa.Array:
    """The same values in a type that `unify` gave. Raises Mismatch where one would change."""
    has_values = array.null_count < len(array)
    if isinstance(type_, PickledType) and array.type != type_ and has_values:
        return pickle_values(decode(array))
    try:
        return cast_exactly(array, type_)
    except pa.ArrowInvalid as error:
        raise Mismatch(type_name(type_), f"a value that this type would alter ({error})") from None
