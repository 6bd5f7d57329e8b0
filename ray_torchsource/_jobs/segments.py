"""Segments: consecutive samples on their way through a job, from the worker that fetched them to the folder.

A *position* counts through the samples that one pass reads, or through one shard of a stream. Each sample
of a segment ends as one of three things: a row, a skipped sample, or a failure.
"""

import contextlib
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.schema import SchemaError, common_schema, conformed
from ray_torchsource._core.timing import Stopwatch, this_process
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.keys import Indices, Key

if TYPE_CHECKING:  # A worker that only writes imports no torch.
    from ray_torchsource._scoring.collating import Collated

SEGMENT = "segment"  # The column that holds pickled segments, on Ray.
_SHOWN_KEYS = 64


class Failed(NamedTuple):
    """A bad sample.

    Args:
        key: None if the key is a field of a sample that could not be had.
        position: In the pass.
        sample: Its index, or its position in a stream's shard.
        step: What could not be done with it: "read", "preprocessed", "collated", "scored" or "stored".
        reason: The error's type and text.
        trace: Its traceback.
        ends_stream: The stream raised, and so gives no more samples.
    """

    key: Key | None
    position: int
    sample: int
    step: str
    reason: str
    trace: str = ""
    ends_stream: bool = False


@dataclass
class Rows:
    """The samples of a segment that become rows.

    Args:
        entries: Their keys and stamps.
        positions: In the pass.
        table: The fields to store. Once they are scored, the outputs stand before those.
        batches: Until they are scored, what the model gets.
        batch_size: The most rows in one.
        samples: With a `collate_fn`, what the batches were made of, so that a batch can be split.
        alone: For samples that cannot leave their worker, a batch of each in their place.
        optional: The columns that are kept by default, unless they are long text.
        doubtful: The outputs that may be one value for a whole batch. Only batches of one row gave them.
    """

    entries: Entries
    positions: Indices
    table: pa.Table
    batches: "list[Collated]" = field(default_factory=list)
    batch_size: int = 1
    samples: list[Any] | None = None
    alone: dict[int, Any] = field(default_factory=dict)
    optional: Sequence[str] = ()
    doubtful: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, rows: Indices) -> "Rows":
        """Some rows, of those that need no more scoring."""
        return Rows(
            self.entries.take(rows),
            self.positions[rows],
            self.table.take(rows),
            optional=self.optional,
            doubtful=self.doubtful,
        )


@dataclass
class Recheck:
    """A finished batch that is made again, to be compared and never stored.

    Args:
        numbers: Its rows' numbers in the folder.
        entries: Its samples' stamps, as they are today.
        samples: The samples, for a job that scores them.
        made: What they give today. None until they are scored, or if they give nothing that can be compared.
        may_differ: Another result shows nothing, as when random numbers were drawn for it.
    """

    numbers: Indices
    entries: Entries
    samples: list[Any] | None = None
    made: pa.Table | None = None
    may_differ: bool = False


@dataclass
class Segment:
    """`span` are its positions. `skipped` are samples that were fetched only for their keys and stamps."""

    shard: int
    span: range
    rows: Rows | None = None
    skipped: Entries | None = None
    failed: list[Failed] = field(default_factory=list)
    recheck: Recheck | None = None
    has_changes: bool = False  # A skipped sample's stamp differs, and so the job is about to be refused.
    notices: set[str] = field(default_factory=set)  # Warnings that a job gives once.
    seconds: dict[str, float] = field(default_factory=dict)
    worker: Hashable = None
    scoring_seconds: dict[str, float] = field(default_factory=dict)
    scorer: Hashable = None
    weights: str | None = None
    tolerance: float = 0.0

    def __len__(self) -> int:
        return len(self.span)

    @property
    def nbytes(self) -> int:
        return self.rows.table.nbytes if self.rows else 0

    def take_seconds(self, watch: Stopwatch) -> None:
        """Carries to the job's report what this worker has timed since its last segment."""
        self.seconds = watch.take()
        self.worker = this_process()


def in_words(keys: pa.Array) -> str:
    """A batch's keys, for an error message."""
    shown = keys[:_SHOWN_KEYS].to_pylist()
    if len(keys) <= _SHOWN_KEYS:
        return f"the keys {shown}"
    return f"the keys {shown} and {len(keys) - _SHOWN_KEYS:,} more, up to {keys[-1].as_py()!r}"


@contextlib.contextmanager
def naming_keys(keys: pa.Array) -> Iterator[None]:
    """Says which rows did not fit the others' types."""
    try:
        yield
    except SchemaError as error:
        raise SchemaError(f"{error} It showed in the rows with {in_words(keys)}.") from None


def joined_tables(tables: Sequence[pa.Table], keys: Sequence[pa.Array], schema: pa.Schema) -> pa.Table:
    """One table, under `schema` as widened to hold them all. `keys` are each table's, for an error."""
    for table, own_keys in zip(tables, keys, strict=True):
        if not table.schema.equals(schema):
            with naming_keys(own_keys):
                schema = common_schema([schema, table.schema])
    fitting = []
    for table, own_keys in zip(tables, keys, strict=True):
        with naming_keys(own_keys):
            fitting.append(conformed(table, schema))
    return pa.concat_tables(fitting)


def as_cells(pickled: bytes, rows: int) -> pa.Array:
    """A pickled segment and then nulls, so that Ray counts a row for each sample."""
    valid = b"\1" + bytes(rows // 8)
    offsets = np.full(rows + 1, len(pickled), np.int64)
    offsets[0] = 0
    return pa.Array.from_buffers(pa.large_binary(), rows, list(map(pa.py_buffer, (valid, offsets, pickled))))


def segments_in(column: pa.ChunkedArray) -> Iterator[tuple[int, Segment]]:
    """Each with its row. Taking a cell as a scalar would copy it."""
    first = 0
    for chunk in column.cast(pa.large_binary()).chunks:
        for row in np.flatnonzero(np.asarray(chunk.is_valid())).tolist():
            _, offsets, content = chunk.buffers()
            start, stop = np.frombuffer(offsets, np.int64, 2, 8 * (chunk.offset + row)).tolist()
            yield first + row, pickle.loads(content[start:stop])
        first += len(chunk)


def free_names(names: Sequence[str], taken: Iterable[str]) -> list[str]:
    """The columns for a sample's fields. One whose name is taken is stored as `sample_<name>`."""
    used = set(taken)
    columns = []
    for name in names:
        column = name
        while column in used or (column != name and column in names):
            column = f"sample_{column}"
        used.add(column)
        columns.append(column)
    return columns
