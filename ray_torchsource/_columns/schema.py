"""The types and the schema that hold the rows of several Parquet files, such as a job's parts.

These rules are looser than those of `unify.py`, for samples: files from different writers may differ in a
number's width or a struct's fields, where samples that do are a fault.
"""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ray_torchsource._columns.casting import cast_exactly
from ray_torchsource._columns.decode import LISTS
from ray_torchsource._columns.file_tensors import Tensors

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


class SchemaError(ValueError):
    """Some rows have another dtype or rank than others."""


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """The schema that holds the rows of each."""
    types: dict[str, pa.DataType] = {}
    for schema in schemas:
        for name, kind in zip(schema.names, schema.types, strict=True):
            types[name] = _common_type(name, types.get(name, pa.null()), kind)
    return pa.schema(types)


def _common_type(name: str, one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if _may_be_missing_text(one, other):
        return other
    if _may_be_missing_text(other, one):
        return one
    try:
        return common(one, other)
    except TypeError:
        raise _mismatch(name, one, other) from None


def _may_be_missing_text(kind: pa.DataType, target: pa.DataType) -> bool:
    """pandas gives NaN for a missing text, so a batch without any text has a column of floats."""
    return kind == pa.float64() and target in (pa.string(), pa.large_string())


def _mismatch(name: str, one: pa.DataType, other: pa.DataType) -> SchemaError:
    return SchemaError(
        f"Column {name!r} is {one} in some rows and {other} in others, and a folder has one schema. "
        "Give every row the same type and rank."
    )


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The same values in `schema`, which `common_schema` gave. A column that the table lacks is null."""
    if table.schema.equals(schema):
        return table.replace_schema_metadata()
    columns = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        chunks = table[name].chunks if name in table.column_names else [pa.nulls(table.num_rows)]
        columns.append(pa.chunked_array([_conformed(name, chunk, kind) for chunk in chunks], kind))
    return pa.table(columns, schema=schema)


def _conformed(name: str, array: pa.Array, kind: pa.DataType) -> pa.Array:
    if _may_be_missing_text(array.type, kind):
        if not pc.all(array.is_null(nan_is_null=True), min_count=0).as_py():
            raise _mismatch(name, array.type, kind)
        return pa.nulls(len(array), kind)
    try:
        return cast_exactly(array, kind)
    except pa.ArrowInvalid as error:
        raise SchemaError(
            f"Column {name!r} must become {kind} to hold all rows, which would change a value ({error}). "
            "Give every row the same type."
        ) from None
