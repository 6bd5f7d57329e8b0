"""The type that holds a column's values from every file, and the casts that get them there unchanged."""

import pyarrow as pa
from pyarrow import types

from ray_torchsource._columns.decode import LISTS
from ray_torchsource._columns.types import is_list, null_mask, offsets_of
from ray_torchsource._datasets.parquet.extensions import Tensors

# Arrow would also make floats of decimals, and bytes of text.
_FAMILIES = (
    lambda kind: types.is_integer(kind) or types.is_floating(kind),
    lambda kind: types.is_integer(kind) or types.is_decimal(kind),
    types.is_timestamp,
    types.is_duration,
    types.is_time,
    types.is_date,
)


def plain(kind: pa.DataType) -> pa.DataType:
    """One name for types that differ only in layout, as text from different writers does."""
    if types.is_dictionary(kind):
        return plain(kind.value_type)
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.binary_view()):
        return pa.large_binary()
    return kind


def common(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """The type for values of both. Raises TypeError if there is none."""
    if one == other or types.is_null(other):
        return one
    if types.is_null(one):
        return other
    one, other = both = plain(one), plain(other)
    if one == other:
        return one
    if all(isinstance(kind, Tensors) for kind in both) and one.axes == other.axes:
        data = pa.large_list(common(one.value_type, other.value_type))
        return Tensors(pa.struct({"data": data, "shape": pa.list_(pa.int64())}), None, one.axes)
    if all(map(types.is_map, both)):
        return pa.map_(common(one.key_type, other.key_type), common(one.item_type, other.item_type))
    if all(map(types.is_fixed_size_list, both)) and one.list_size == other.list_size:
        return pa.list_(common(one.value_type, other.value_type), one.list_size)
    if all(isinstance(kind, LISTS) and not types.is_map(kind) for kind in both):
        make = pa.list_ if all(map(types.is_list, both)) else pa.large_list
        return make(common(one.value_type, other.value_type))
    if all(map(types.is_struct, both)):
        fields = {field.name: field.type for field in one}
        return pa.struct(fields | {f.name: common(fields.get(f.name, pa.null()), f.type) for f in other})
    if all(map(types.is_timestamp, both)) and one.tz and other.tz and one.tz != other.tz:
        both = pa.timestamp(one.unit, "UTC"), pa.timestamp(other.unit, "UTC")
    if not any(all(map(family, both)) for family in _FAMILIES):
        raise TypeError(f"{one} and {other} have no common type")
    return pa.unify_schemas([pa.schema({"": kind}) for kind in both], promote_options="permissive")[0].type


def always_fits(kind: pa.DataType, target: pa.DataType) -> bool:
    """Whether the types alone show that every value can be cast to their common type."""
    if plain(kind) == plain(target) or types.is_null(kind) or types.is_floating(kind):
        return True
    if isinstance(target, (Tensors, *LISTS)) and not types.is_map(target):
        return not hasattr(kind, "value_type") or always_fits(kind.value_type, target.value_type)
    if types.is_struct(kind) and types.is_struct(target):
        return all(always_fits(field.type, target.field(field.name).type) for field in kind)
    return types.is_integer(kind) and types.is_primitive(target) and kind.bit_width < target.bit_width


def conform(array: pa.Array, target: pa.DataType) -> pa.Array:
    """The same values in a type that `common` gave. Raises ArrowInvalid where one would change."""
    if array.type == target:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if isinstance(target, Tensors):
        data, shapes = array.type.parts(array.storage)
        ragged = [data, pa.array(shapes, pa.list_(pa.int64()))]
        storage = pa.StructArray.from_arrays(ragged, ["data", "shape"], mask=null_mask(array))
        return target.wrap_array(conform(storage, target.storage_type))
    if types.is_struct(target):
        own = dict(zip(array.type.names, array.flatten(), strict=True))
        children = [conform(own.get(field.name, pa.nulls(len(array))), field.type) for field in target]
        return pa.StructArray.from_arrays(children, fields=list(target), mask=null_mask(array))
    if is_list(target):
        make = pa.ListArray if types.is_list(target) else pa.LargeListArray
        items = conform(array.flatten(), target.value_type)
        return make.from_arrays(offsets_of(array), items, target, mask=null_mask(array))
    return array.cast(target)
