"""Putting a segment together again, in the dataset's order, from the outputs of its batches."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ray_torchsource._jobs.batching import is_regrouped
from ray_torchsource._jobs.segments import Failed, Rows, Segment, free_names, joined_tables
from ray_torchsource._jobs.settings import Job
from ray_torchsource._reading.samples import BadSample
from ray_torchsource._scoring.collating import Collated, Collation, Collator
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.stacking import restacked
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.keys import CHUNK, KEY, Indices
from ray_torchsource._store.stamps import no_stamps


class Assembly:
    """A segment that is being scored. Its batches may end in any order. Rows are numbers in the segment's."""

    def __init__(self, segment: Segment, job: Job, collator: Collator) -> None:
        assert job.batching is not None
        self.collator = collator
        self._users_batch_size = job.batching.batch_size
        self._keeps_samples = job.batching.keeps_samples
        self._segment = segment  # What has not been passed on yet.
        no_rows = np.empty(0, np.int64)
        self.rows = segment.rows or Rows(Entries.unbatched(None, no_stamps(0), no_rows), no_rows)
        # Bad samples past a limit do not count, and only the driver knows where that is.
        self._max_errors = job.options.max_errors if job.limit is None else sys.maxsize
        if segment.expansion is not None:  # Many bad chunks may be one bad sample.
            self._max_errors = sys.maxsize
        self._all_failures = len(segment.failed)
        self._outputs: list[tuple[Indices, pa.Table]] = []
        self._batches = 0
        self.is_regrouped = is_regrouped(batch.rows for batch in self.rows.batches)
        self._has_own_failure = False
        self._is_settled = np.zeros(len(self.rows), bool)

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for _, table in self._outputs)

    @property
    def failures(self) -> int:
        """Those that have not been passed on yet."""
        return len(self._segment.failed)

    @property
    def has_given_up(self) -> bool:
        """The job ends with this segment, since it holds more bad samples than `max_errors`."""
        return self._has_own_failure and self._all_failures > self._max_errors

    def collation(self) -> Collation:
        return Collation(self.collator, self.rows.samples or None, dict(self.rows.alone))

    def to_score(self, batches: Iterable[Collated]) -> Iterator["SegmentBatch"]:
        """These batches, for the scorer. A sample that could not be collated becomes a failure."""
        for rows, batch in batches:
            if self.has_given_up:
                return
            if isinstance(batch, BadSample):
                self.fail(rows[0], "collated", batch)
                continue
            if self._keeps_samples:
                batch = replace(batch, samples=[self.rows.samples[row] for row in rows])
            yield SegmentBatch(self, rows, numbered(batch, self.index(min(rows)), self._users_batch_size))

    def keys(self, rows: list[int] | Indices) -> pa.Array:
        return self.rows.entries.keys.take(rows)  # type: ignore[union-attr]

    def index(self, row: int) -> int:
        return int(self.rows.entries.indices[row])

    def add(self, rows: list[int], outputs: pa.Table) -> None:
        numbers = np.array(rows)
        self._batches += 1
        self.rows.entries.batches[numbers] = self._batches
        self._outputs.append((numbers, outputs))
        self._is_settled[numbers] = True

    def fail(self, row: int, step: str, bad: BadSample) -> None:
        position = int(self.rows.positions[row])
        key = self.keys([row])[0].as_py()
        self._segment.failed.append(Failed(key, position, self.index(row), step, bad.reason, bad.trace))
        self._is_settled[row] = True
        self._all_failures += 1
        self._has_own_failure = True

    def beginning(self, inputs: Collection[str] | None, doubtful: Collection[str]) -> Segment | None:
        """The first samples that are all settled, as a segment of their own. None if there are none.

        Args:
            inputs: The fields that the default `keep` leaves out. None if the user has chosen the fields.
            doubtful: The outputs that may be one value for a whole batch.
        """
        if self._is_settled.all():  # `rest` comes next.
            return None
        end = int(np.argmin(self._is_settled))
        cut = int(self.rows.positions[end])
        whole = self._segment
        if cut <= whole.span.start:
            return None
        first = replace(whole, span=range(whole.span.start, cut), rows=self._scored(end, inputs, doubtful))
        self._segment = Segment(whole.shard, range(cut, whole.span.stop), expansion=whole.expansion)
        first.failed = [failure for failure in whole.failed if failure.position < cut]
        self._segment.failed = [failure for failure in whole.failed if failure.position >= cut]
        if skipped := whole.skipped:
            first.skipped = skipped.where(skipped.positions < cut)
            self._segment.skipped = skipped.where(skipped.positions >= cut)
        return first

    def rest(self, inputs: Collection[str] | None, doubtful: Collection[str]) -> Segment:
        """All that `beginning` has not given."""
        return replace(self._segment, rows=self._scored(len(self.rows), inputs, doubtful))

    def _scored(self, end: int, inputs: Collection[str] | None, doubtful: Collection[str]) -> Rows | None:
        """Takes out the scored rows before `end`."""
        ready, waiting = [], []
        for numbers, table in self._outputs:
            is_ready = numbers < end
            if is_ready.all():
                ready.append((numbers, table))
            elif is_ready.any():
                ready.append((numbers[is_ready], table.filter(is_ready)))
                waiting.append((numbers[~is_ready], table.filter(~is_ready)))
            else:
                waiting.append((numbers, table))
        self._outputs = waiting
        if not ready:
            return None
        tables = [table for _, table in ready]
        outputs = joined_tables(tables, [self.keys(numbers) for numbers, _ in ready], tables[0].schema)
        numbers = np.concatenate([numbers for numbers, _ in ready])
        if np.any(np.diff(numbers) < 0):
            outputs = outputs.take(np.argsort(numbers))
        return self._beside_the_fields(np.sort(numbers), outputs, inputs, doubtful)

    def _beside_the_fields(
        self, numbers: Indices, outputs: pa.Table, inputs: Collection[str] | None, doubtful: Collection[str]
    ) -> Rows:
        rows = self.rows
        fields = rows.table.select([name for name in rows.table.column_names if name not in (inputs or ())])
        own = [KEY] if self._segment.expansion is None else [KEY, CHUNK]
        names = free_names(fields.column_names, [*own, *outputs.column_names])
        table = outputs
        for name, column in zip(names, fields.columns, strict=True):
            table = table.append_column(
                name, column if len(numbers) == len(self.rows) else column.take(numbers)
            )
        return Rows(
            rows.entries.take(numbers),
            rows.positions[numbers],
            table,
            optional=() if inputs is None else names,
            doubtful=[name for name in outputs.column_names if name in doubtful],
        )


@dataclass
class SegmentBatch:
    """Some rows of a segment, as the scorer's `Divisible`. Without a batch, it marks the segment's end."""

    assembly: Assembly
    rows: list[int]
    batch: Batch | None

    def __len__(self) -> int:
        return len(self.rows)

    def keys(self) -> pa.Array:
        return self.assembly.keys(self.rows)

    def first_row(self) -> Batch:
        """As a batch of its own, which the assembly knows nothing of."""
        assert self.batch is not None
        if self.assembly.collator.function is None:
            alone: Batch | BadSample = restacked(self.batch, 0, 1)
        else:
            alone = self.assembly.collation().single(self.rows[0])
        if isinstance(alone, BadSample):
            raise ValueError(alone.reason)
        return replace(alone, number=self.batch.number, samples=self.batch.samples and self.batch.samples[:1])

    def split(self, cuts: Sequence[int]) -> Iterator["SegmentBatch"]:
        """A batch of ours is cut. One of a `collate_fn` is made again from its samples."""
        assert self.batch is not None
        for start, stop in pairwise([0, *cuts, len(self)]):
            batches: Iterable[Collated]
            if self.assembly.collator.function is None:
                batches = [Collated(self.rows[start:stop], restacked(self.batch, start, stop))]
            else:
                batches = self.assembly.collation().batches(sorted(self.rows)[start:stop])
            yield from self.assembly.to_score(batches)


def numbered(batch: Batch, first_index: int, batch_size: int | None) -> Batch:
    """The batch with the number that it would have in a plain loop."""
    return replace(batch, number=first_index // (batch_size or batch.rows))
