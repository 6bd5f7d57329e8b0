"""One file of a dataset: what its footer and its folders say, and reading its row groups."""

import json
import re
import zlib
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ray_torchsource._columns.casting import cast_exactly
from ray_torchsource._columns.types import FOLDER_KEY, FOLDER_VERSION
from ray_torchsource._core.storage import Store
from ray_torchsource._datasets.parquet.extensions import as_type, type_of
from ray_torchsource._datasets.parquet.files import reading
from ray_torchsource._datasets.parquet.footer import open_parquet, parse_footer, read_footer

# The shuffled order depends on a table's bytes, and those on its chunks.
_CHUNK_ROWS = 2**17
_PANDAS_FLOATS = re.compile(r"(list\[)*float(16|32|64)\]*")

Types: TypeAlias = dict[str, pa.DataType | str]
"""A column's type, or why it cannot be read."""


class Part:
    """It holds no open file, so it pickles. `known` lets the files that repeat a schema share its types."""

    def __init__(self, filesystem: fs.FileSystem, path: str, known: dict[bytes, Types]) -> None:
        self.path = path
        with reading(path), filesystem.open_input_file(path) as file:
            footer = read_footer(file)
            opened = parse_footer(footer)
            schema, metadata = opened.schema_arrow, opened.metadata
        self.checksum = zlib.crc32(footer)
        self.lengths = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        self.nbytes = sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
        key = schema.remove_metadata().serialize().to_pybytes()
        self.stored = known.get(key) or known.setdefault(key, _types(schema))
        self.constants: dict[str, pa.Scalar] = {}
        self.ranges: dict[str, range] = {}
        self.with_nans: list[str] = []
        self.is_a_jobs = FOLDER_KEY in (schema.metadata or {})
        if self.is_a_jobs and int(schema.metadata[FOLDER_KEY]) > FOLDER_VERSION:
            raise ValueError(f"{path} was written by a newer ray-torchsource. Upgrade it.")
        # Other writers copy pandas' note along, whether or not it still fits.
        with suppress(ValueError, LookupError, TypeError):
            self._read_note(json.loads((schema.metadata or {})[b"pandas"]))

    def _read_note(self, note: dict[str, Any]) -> None:
        """pandas stores NaN as null, and an index that counts evenly only as its start, stop and step."""
        for column in note["columns"]:
            kind = column["pandas_type" if column["numpy_type"] == "object" else "numpy_type"]
            if _PANDAS_FLOATS.fullmatch(kind):
                self.with_nans.append(column.get("field_name", column["name"]))
        for index in note["index_columns"]:
            if (
                isinstance(index, dict)
                and isinstance(index["name"], str)
                and index["name"] not in self.stored
            ):
                values = range(index["start"], index["stop"], index["step"])
                if len(values) == sum(self.lengths):
                    self.ranges[index["name"]] = values

    @property
    def names(self) -> list[str]:
        return [*self.stored, *self.constants, *self.ranges]

    def type_of(self, name: str) -> pa.DataType:
        """Null for a column that the file lacks."""
        if name in self.constants:
            return self.constants[name].type
        kind = self.stored.get(name, pa.int64() if name in self.ranges else pa.null())
        if isinstance(kind, str):
            raise ValueError(f"Column {name!r} of {self.path} {kind}. Pass `columns` without it.")
        return kind

    def footer(self, filesystem: fs.FileSystem) -> bytes:
        with reading(self.path), filesystem.open_input_file(self.path) as file:
            footer = read_footer(file)
        if zlib.crc32(footer) != self.checksum:
            raise OSError(f"{self.path} has changed since it was opened. Create the ParquetDataset again.")
        return footer

    def read(
        self, filesystem: fs.FileSystem, metadata: pq.FileMetaData, group: int, schema: pa.Schema
    ) -> pa.Table:
        """One row group, with the columns and types of `schema`."""
        wanted = [name for name in schema.names if name in self.stored]

        def read_group(arrow: fs.FileSystem) -> pa.Table:
            with arrow.open_input_file(self.path) as file:
                opened = open_parquet(file, metadata, pre_buffer=True)
                return opened.read_row_group(group, wanted, use_threads=False)

        with reading(self.path):
            table = Store(filesystem).with_arrow(read_group)
        chunks, first = [], sum(self.lengths[:group]) if self.ranges else 0
        for stored in table.to_batches(_CHUNK_ROWS):
            columns = [self._conform(self._column(field.name, stored, first), field) for field in schema]
            chunks.append(pa.RecordBatch.from_arrays(columns, schema=schema))
            first += len(stored)
        return pa.Table.from_batches(chunks, schema)

    def _conform(self, array: pa.Array, field: pa.Field) -> pa.Array:
        try:
            return cast_exactly(array, field.type)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ValueError(
                f"{self.path} holds column {field.name!r} as {array.type}, but other files need "
                f"{field.type}, which would change a value ({error}). "
                "Write the files alike, or pass `columns` without it."
            ) from error

    def _column(self, name: str, stored: pa.RecordBatch, first: int) -> pa.Array:
        rows = len(stored)
        if name in self.stored:
            return as_type(stored[name], self.stored[name])
        if name in self.constants:
            return pa.repeat(self.constants[name], rows)
        if name in self.ranges:
            values = self.ranges[name][first : first + rows]
            return pa.array(np.arange(values.start, values.stop, values.step, dtype=np.int64))
        return pa.nulls(rows)


def _types(schema: pa.Schema) -> Types:
    types: Types = {}
    for field in schema:
        try:
            types[field.name] = "is there twice" if field.name in types else type_of(field)
        except ValueError as error:
            types[field.name] = str(error)
    return types
