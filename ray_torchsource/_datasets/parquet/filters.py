"""Which rows to keep, and which row groups need not be read to know."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from ray_torchsource._columns.schema import plain
from ray_torchsource._datasets.parquet.part import Part

Filters: TypeAlias = pc.Expression | list[tuple[str, str, Any]] | list[list[tuple[str, str, Any]]] | None

# A folder's name has no type, so a filter may take `month=09` as any of these that it can be.
_FOLDER_TYPES = (pa.large_string(), pa.int64(), pa.float64(), pa.date32(), pa.bool_(), pa.timestamp("us"))


def parse_filters(filters: Filters) -> pc.Expression | None:
    if filters is None or (isinstance(filters, list) and not filters):
        return None
    try:
        return pq.filters_to_expression(filters)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise ValueError(
            "filters must be a pyarrow.compute.Expression or a list like [('year', '>=', 2020)], "
            f"but got {filters!r} ({error})."
        ) from error


def columns_of(expression: pc.Expression, names: Collection[str]) -> list[str]:
    """Arrow does not list an expression's columns, but it prints them: bare, or in Name(...) if nested."""
    printed = str(expression)
    return [name for name in names if re.search(rf"(?<![^ (]){re.escape(name)}(?![^ ),])", printed)]


class Filter:
    """`schema` has the columns that the expression uses, in the types that it compares."""

    def __init__(self, expression: pc.Expression, schema: pa.Schema, parts: Sequence[Part]) -> None:
        self._expression = expression
        errors = []
        for fields in product(*(_readings(field, parts) for field in schema)):
            self.schema = pa.schema(fields)
            try:
                ds.InMemoryDataset([], schema=self.schema).count_rows(filter=expression)
                return
            except pa.ArrowException as error:
                errors.append(error)
        raise errors[0]

    def apply(self, table: pa.Table, part: Part) -> pa.Table:
        """The rows that pass, in the table's own types."""
        compared = table
        for field in self.schema:
            if field.type != table[field.name].type:
                compared = _with_column(compared, field.name, table[field.name].cast(field.type))
        kept = ds.InMemoryDataset(compared).to_table(filter=self._expression, use_threads=False)
        if len(kept) == len(table) and part.constants.keys() >= set(self.schema.names):
            return table
        # This undoes the casts, and keeps the bytes on which the shuffled order depends.
        for name in part.constants.keys() & table.column_names:
            kept = _with_column(kept, name, table[name][: len(kept)])
        return kept

    def known_counts(self, part: Part, footer: bytes) -> dict[int, int]:
        """The matches in those row groups that the folders' names or the statistics decide."""
        facts = pc.scalar(True)
        for field in self.schema:
            if (value := part.constants.get(field.name)) is not None:
                column = pc.field(field.name)
                facts &= column == value.cast(field.type) if value.is_valid else column.is_null()
        form = ds.ParquetFileFormat()
        fragment = form.make_fragment(pa.py_buffer(footer), partition_expression=facts)
        # Statistics leave NaN out, and are in the file's own type.
        stored = [field for field in self.schema if field.name not in part.constants]
        trusted = all(f.type == plain(part.type_of(f.name)) and not _may_hold_nan(f.type) for f in stored)

        def groups_that_may(expression: pc.Expression) -> Collection[int]:
            if not list(ds.FileSystemDataset([fragment], self.schema, form).get_fragments(expression)):
                return ()
            if trusted:
                return {group.id for group in fragment.subset(expression, self.schema).row_groups}
            return range(len(part.lengths))

        match = groups_that_may(self._expression)
        fail = groups_that_may(~self._expression | self._expression.is_null()) if match else ()
        return {
            n: rows * (n in match) for n, rows in enumerate(part.lengths) if n not in match or n not in fail
        }


def _with_column(table: pa.Table, name: str, column: pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, column)


def _may_hold_nan(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or any(
        _may_hold_nan(kind.field(n).type) for n in range(kind.num_fields)
    )


def _readings(field: pa.Field, parts: Sequence[Part]) -> Iterator[pa.Field]:
    yield field
    if all(field.name in part.constants for part in parts):
        texts = pa.array([part.constants[field.name] for part in parts])
        for kind in _FOLDER_TYPES:
            with suppress(pa.ArrowException):
                yield field.with_type(texts.cast(kind).type)
