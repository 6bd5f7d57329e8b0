"""What goes from one stage of a job to the next: segments of consecutive samples.

A *position* counts through the samples that one pass reads, or through one shard of a stream. Each sample
of a segment ends as one of three things: a row, a skipped sample, or a failure.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_torchsource._columns.schema import SchemaError, common_schema, conformed
from ray_torchsource._core.timing import Stopwatch, this_process
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.keys import Indices, Key

if TYPE_CHECKING:  # A worker that only writes imports no torch.
    from ray_torchsource._scoring.collating import Collated

_SHOWN_KEYS = 64


class Failed(NamedTuple):
    """A bad sample.

    Args:
        key: None if the key is a field of a sample that could not be had.
        position: In the pass.
        sample: Its index, or its position in a stream's shard.
        step: What could not be done with it: "read", "expanded", "preprocessed", "collated", "scored" or
            "stored".
        reason: The error's type and text.
        trace: Its traceback.
        ends_stream: The stream raised, and so gives no more samples.
        chunk: Where samples are expanded, the number of the first chunk that has failed.
    """

    key: Key | None
    position: int
    sample: int
    step: str
    reason: str
    trace: str = ""
    ends_stream: bool = False
    chunk: int | None = None


@dataclass
class Rows:
    """Some of a segment's samples: those that become rows, or those that are skipped.

    Args:
        entries: Their keys and stamps.
        positions: In the pass.
        table: The fields to store. Once they are scored, the outputs stand before those.
        batches: Until they are scored, what the model gets.
        batch_size: The most rows in one.
        samples: Until they are collated. With a `collate_fn` until they are scored, to split a batch.
        alone: For samples that cannot leave their worker, a batch of each in their place.
        optional: The columns that are kept by default, unless they are long text.
        doubtful: The outputs that may be one value for a whole batch. Only batches of one row gave them.
    """

    entries: Entries
    positions: Indices
    table: pa.Table = field(default_factory=lambda: pa.table({}))
    batches: "list[Collated]" = field(default_factory=list)
    batch_size: int = 1
    samples: list[Any] = field(default_factory=list)
    alone: dict[int, Any] = field(default_factory=dict)
    optional: Sequence[str] = ()
    doubtful: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, rows: Indices) -> "Rows":
        """Only these, without any batches."""
        return Rows(
            self.entries.take(rows),
            self.positions[rows],
            self.table.take(rows),
            samples=[self.samples[row] for row in rows.tolist()] if self.samples else [],
            optional=self.optional,
            doubtful=self.doubtful,
        )

    def where(self, is_taken: NDArray[np.bool_]) -> "Rows":
        return self.take(np.flatnonzero(is_taken))


@dataclass
class Recheck:
    """A finished batch that is made again, to be compared and never stored.

    Args:
        numbers: For each of its rows, the sample's number in the folder.
        entries: Its samples' stamps, as they are today.
        samples: The samples, for a job that scores them.
        made: What they give today. None until they are scored, or if they give nothing that can be compared.
        may_differ: Another result shows nothing, as when random numbers were drawn for it.
        chunks: Where samples are expanded, each row's number among those of its sample.
    """

    numbers: Indices
    entries: Entries
    samples: list[Any] | None = None
    made: pa.Table | None = None
    may_differ: bool = False
    chunks: Indices | None = None


@dataclass
class Segment:
    """Consecutive samples on their way through a job.

    Args:
        shard: Of a stream, or else 0.
        span: Their positions.
        rows: Those that become rows.
        skipped: Those that were fetched only for their keys and stamps.
        failed: The bad ones.
        recheck: A finished batch that they complete.
        has_changes: A skipped sample's stamp differs, and so the job is about to be refused.
        notices: Warnings that a job gives once.
        timings: For each worker that has had it, the seconds per phase since that worker's last segment.
        weights: The digest of the scoring worker's weights, if it has built the model itself.
        tolerance: The scorer's.
        gaps: The fields of each `Gap` that the scorer has found since its last segment.
        backends: The name of the scorer's back end so far, by its worker.
        expansion: For a segment of chunks, the samples that they were made from. See `expanding/`.
    """

    shard: int
    span: range
    rows: Rows | None = None
    skipped: Rows | None = None
    failed: list[Failed] = field(default_factory=list)
    recheck: Recheck | None = None
    has_changes: bool = False
    notices: Sequence[str] = ()
    timings: dict[str, dict[str, float]] = field(default_factory=dict)
    weights: str | None = None
    tolerance: float = 0.0
    gaps: Sequence[dict[str, Any]] = ()
    backends: Sequence[tuple[str, str]] = ()
    expansion: "Expansion | None" = None

    def __len__(self) -> int:
        return len(self.span)

    @property
    def nbytes(self) -> int:
        return self.rows.table.nbytes if self.rows else 0

    def with_seconds(self, watch: Stopwatch) -> "Segment":
        """Carries to the job's report what this worker has timed since its last segment."""
        worker = str(this_process())
        watch.add(self.timings.get(worker, {}))
        self.timings[worker] = watch.take()
        return self


class Cursor(NamedTuple):
    """A point in the chunks of a pass, or of a stream's shard: just before this chunk of this sample."""

    position: int
    chunk: int


@dataclass
class Run:
    """Consecutive whole samples, or consecutive chunks of one sample.

    Args:
        samples: Their segment. Its rows are only entries, with the count of each one's chunks in this run.
        start, stop: Where it begins, and where the next begins.
        rows: Its chunks' positions in the segment that holds them.
    """

    samples: Segment
    start: Cursor
    stop: Cursor
    rows: range


@dataclass
class Expansion:
    """The samples of one segment of chunks, whose own positions count from 0.

    Args:
        runs: In the order of their chunks.
        length: The segment's. The scorer may pass it on in several parts.
        attempt: How often the workers had been started again. Two attempts' chunks are never joined.
    """

    runs: list[Run]
    length: int
    attempt: int

    @property
    def name(self) -> tuple[int, Cursor, int]:
        """What tells the segment from the others of its pass."""
        return self.runs[0].samples.shard, self.runs[0].start, self.attempt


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
