"""Carries categories of an extension type, such as the intervals of `pd.cut`, through Ray.

Arrow cannot read back a schema that has a dictionary of an extension type, and Ray stores each block's
schema. So our tables hold such a column packed: as plain values, with the categories in field metadata.
"""

import pyarrow as pa

from ray_torchsource._columns.metadata import from_metadata, to_metadata
from ray_torchsource._ray.blocks.categories import (
    from_codes,
    is_categorical,
    join_categoricals,
    locate,
)

_CATEGORIES = b"ray_torchsource.categories"
_ORDERED = b"ray_torchsource.ordered"


def packed(table: pa.Table) -> pa.Table:
    """The table in a form that Ray can store."""
    for position, field in enumerate(table.schema):
        if not (is_categorical(field) and isinstance(field.type.value_type, pa.BaseExtensionType)):
            continue
        array = join_categoricals(table.column(position).chunks or [pa.nulls(0, field.type)])
        categories = pa.record_batch({"categories": array.dictionary})
        metadata = {_CATEGORIES: to_metadata(categories), _ORDERED: str(array.type.ordered)}
        plain_field = pa.field(field.name, field.type.value_type, metadata=metadata)
        table = table.set_column(position, plain_field, array.dictionary_decode())
    return table


def unpacked(table: pa.Table) -> pa.Table:
    """The table with its packed columns as categorical ones."""
    for position, field in enumerate(table.schema):
        if _CATEGORIES not in (field.metadata or {}):
            continue
        dictionary = from_metadata(field.metadata[_CATEGORIES]).column(0).chunk(0)
        if dictionary.type != field.type:  # An Arrow function has put other values under the same field.
            continue
        codes, dictionary = locate(table.column(position).combine_chunks(), dictionary)
        ordered = field.metadata.get(_ORDERED) == b"True"
        array = from_codes(codes, dictionary, ordered=ordered, index_type=pa.int32())
        table = table.set_column(position, field.name, array)
    return table
