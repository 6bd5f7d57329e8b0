"""Pieces: some samples on their way through a job, from the worker that fetched them to the folder."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_torchsource._datasets.parquet.schema import common, conform

if TYPE_CHECKING:  # A worker that only writes imports no torch.
    from ray_torchsource._jobs.batching import Batches
    from ray_torchsource._jobs.keys import Key, Stamps

KEY = "key"
PIECE = "piece"  # The column that holds pickled pieces, on Ray.
RAW = "model: "  # Before the names of a probe's outputs from before `postprocess`.


class Failed(NamedTuple):
    key: "Key"
    sample: int  # Its index, or its position in a stream's shard.
    reason: str
    trace: str
    ends_stream: bool = False


@dataclass
class Rows:
    """`table` has the key and the kept fields, and once it is scored the outputs, in the stored types."""

    table: pa.Table
    stamps: "Stamps | None" = None
    batches: "Batches" = field(default_factory=list)  # Each with its rows in `table`.
    samples: list[Any] | None = None  # If the batches are sorted by length, what they were made from.
    optional: Sequence[str] = ()  # The columns that are kept by default, unless they are long text.


@dataclass
class Piece:
    """Each of the `probes` is one row that is scored alone, and is compared but never stored."""

    rows: Rows | None = None
    probes: list[Rows] = field(default_factory=list)
    skipped: pa.Array | None = None  # Keys that had to be fetched to show that they are finished.
    failed: list[Failed] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    worker: object = None
    scorer: object = None
    weights: str | None = None
    tolerance: float = 1e-6

    def __len__(self) -> int:
        """The samples that it accounts for."""
        return (self.rows.table.num_rows if self.rows else 0) + len(self.skipped or ()) + len(self.failed)

    @property
    def nbytes(self) -> int:
        return self.rows.table.nbytes if self.rows else 0


def as_cells(pickled: bytes, rows: int) -> pa.Array:
    """A pickled piece and then nulls, so that Ray counts a row for each sample. `pa.array` would copy it."""
    valid, offsets = b"\1" + bytes(rows // 8), np.array([0, *[len(pickled)] * rows], np.int64)
    return pa.Array.from_buffers(pa.large_binary(), rows, list(map(pa.py_buffer, (valid, offsets, pickled))))


def pieces_in(column: pa.ChunkedArray) -> Iterator[tuple[int, Piece]]:
    """Each with its row. Taking a cell as a scalar would copy it."""
    first = 0
    for chunk in column.cast(pa.large_binary()).chunks:
        for row in np.flatnonzero(np.asarray(chunk.is_valid())).tolist():
            _, offsets, content = chunk.buffers()
            start, stop = np.frombuffer(offsets, np.int64, 2, 8 * (chunk.offset + row)).tolist()
            yield first + row, pickle.loads(content[start:stop])
        first += len(chunk)


def beside(table: pa.Table, fields: pa.Table, names: Iterable[str]) -> pa.Table:
    """Appends a sample's fields. One whose name is taken is stored as `sample_<name>`."""
    for name in names:
        stored = name
        while stored in table.column_names or (stored != name and stored in fields.column_names):
            stored = f"sample_{stored}"
        table = table.append_column(stored, fields[name])
    return table


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Holds the rows of each, with no value changed."""
    types: dict[str, pa.DataType] = {}
    for schema in schemas:
        for name, kind in zip(schema.names, schema.types, strict=True):
            try:
                types[name] = common(types.get(name, pa.null()), kind)
            except TypeError:
                raise ValueError(
                    f"Column {name!r} is {types[name]} in some rows and {kind} in others, and a folder has "
                    "one schema. Give every row the same type and rank."
                ) from None
    return pa.schema(types)


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema.equals(schema):
        return table.replace_schema_metadata()
    columns = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        chunks = table[name].chunks if name in table.column_names else [pa.nulls(table.num_rows)]
        try:
            columns.append(pa.chunked_array([conform(chunk, kind) for chunk in chunks], kind))
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"Column {name!r} must become {kind} to hold all rows, which would change a value ({error}). "
                "Give every row the same type."
            ) from None
    return pa.table(columns, schema=schema)
