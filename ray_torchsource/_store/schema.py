"""One schema for all of a folder's rows, reached without changing a value."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from ray_torchsource._datasets.parquet.schema import common, conform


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
        return conform(array, kind)
    except pa.ArrowInvalid as error:
        raise SchemaError(
            f"Column {name!r} must become {kind} to hold all rows, which would change a value ({error}). "
            "Give every row the same type."
        ) from None
