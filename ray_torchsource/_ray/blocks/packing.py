"""Carries categories of an extension type, such as the intervals of `pd.cut`, through Ray.

Arrow cannot read back a schema that has a dictionary of an extension type, and Ray stores each block's
schema. So our tables hold such a column packed: as plain values, with the categories in field metadata.
"""

import base64

import pyarrow as pa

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
        metadata = {_CATEGORIES: _serialised(array.dictionary), _ORDERED: str(array.type.ordered)}
        plain_field = pa.field(field.name, field.type.value_type, metadata=metadata)
        table = table.set_column(position, plain_field, array.dictionary_decode())
    return table


def unpacked(table: pa.Table) -> pa.Table:
    """The table with its packed columns as categorical ones."""
    for position, field in enumerate(table.schema):
        if _CATEGORIES not in (field.metadata or {}):
            continue
        dictionary = _deserialised(field.metadata[_CATEGORIES])
        if dictionary.type != field.type:  # An Arrow function has put other values under the same field.
            continue
        codes, dictionary = locate(table.column(position).combine_chunks(), dictionary)
        ordered = field.metadata.get(_ORDERED) == b"True"
        array = from_codes(codes, dictionary, ordered=ordered, index_type=pa.int32())
        table = table.set_column(position, field.name, array)
    return table


def _serialised(dictionary: pa.Array) -> bytes:
    batch = pa.record_batch({"categories": dictionary})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    # Parquet wants metadata to be text.
    return base64.b64encode(sink.getvalue())


def _deserialised(text: bytes) -> pa.Array:
    batch = pa.ipc.open_stream(base64.b64decode(text)).read_next_batch()
    batch.validate(full=True)  # It may come from a file.
    return batch.column(0)
