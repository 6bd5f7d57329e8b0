"""The collate stage: fetched samples become segments, with their keys, stamps, fields and batches."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.builder import BlockBuilder, Columns
from ray_torchsource._columns.layout import is_structured
from ray_torchsource._columns.stored import to_stored
from ray_torchsource._core.errors import SampleError, UnstorableError
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._jobs import sizing
from ray_torchsource._jobs.batching import add_batches, can_be_sent
from ray_torchsource._jobs.chunking import Chunker
from ray_torchsource._jobs.fields import (
    Fields,
    fields_of,
    misfits,
    repeat_their_keys,
    table_of,
    without_a_value,
)
from ray_torchsource._jobs.segments import Failed, Recheck, Rows, Segment, free_names
from ray_torchsource._jobs.settings import Batching, Job
from ray_torchsource._jobs.skipping import Skipper
from ray_torchsource._jobs.stamping import Stamper
from ray_torchsource._jobs.work import Purpose, Work, is_expanded
from ray_torchsource._reading.samples import BadSample, Failure
from ray_torchsource._reading.stacked import Gather, find_gather
from ray_torchsource._scoring.collating import ONE_AT_A_TIME
from ray_torchsource._store.digests import digests_of_samples, digests_of_stacked
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.keys import CHUNK, KEY, Indices, key_array

if TYPE_CHECKING:
    from ray_torchsource._jobs.preprocessing import Preprocessing

_EXPORTED_TOGETHER = 8  # An export has no batches, so the first rows of each segment stand for one.


class Preparer:
    """Does for each sample what the pass is for. It goes to every worker, without the data and the model."""

    def __init__(self, job: Job, work: Work) -> None:
        self.work = work
        self.options = job.options
        self._stamper = Stamper(job, work)
        self._key_field = self._stamper.key_field
        # That field is the column of keys, and is not stored twice.
        self._named_key = KEY in (job.key, work.source.key_field)
        self._expand = job.expand
        self._is_expanded = is_expanded(job, work.source)
        self._own_columns = [] if job.call == "write_parquet" else [KEY]
        if self._is_expanded:
            self._own_columns.append(CHUNK)
        self._is_prediction = job.batching is not None
        self.batching = None if work.purpose is Purpose.LIST else job.batching
        if self.batching is not None and work.batch_size:
            self.batching = replace(self.batching, batch_size=work.batch_size)
        self._stages = self.batching.stages if self.batching else ()
        self._collator = (self.batching or Batching()).collator(job.options.column_names)
        self._skipper = None if work.finished is None else Skipper(work, verify=job.options.verify)
        # Whether a None is a bad sample. Among an export's single values, it is one of them.
        self._none_is_bad: bool | None = True if self._is_prediction else None

    @property
    def rows_together(self) -> int:
        """The samples must be cut at multiples of this."""
        if self.work.purpose is Purpose.RECHECK:
            return len(self.work.indices)
        return 1 if self._is_expanded else sizing.rows_together(self.batching)

    @property
    def expands(self) -> bool:
        """Whether the pass makes segments of chunks. Its samples then go through an `Expander`."""
        return self._is_expanded and self.work.purpose is Purpose.STORE

    @cached_property
    def chunker(self) -> Chunker:
        source = self.work.source
        return Chunker(source.own_expand, self._expand, self.options, by_stamp=source.is_counted)

    def gather_for(self, dataset: Any) -> Gather | None:
        """For tensors in memory, where no step needs them one by one."""
        needs_samples = self.batching is not None or self._stamper.needs_fields or self._is_expanded
        return None if needs_samples else find_gather(dataset)

    def is_bad(self, sample: Any) -> bool:
        return isinstance(sample, Failure) or (sample is None and self._none_is_bad is not False)

    def from_samples(
        self, shard: int, start: int, samples: list[Any], nbytes: int, watch: Stopwatch
    ) -> Iterator[Segment]:
        """`start` is the first sample's position, and `nbytes` the size of all."""
        row_bytes = max(1.0, nbytes / len(samples))
        rows = len(samples)
        if self.batching is not None and not self._stages and self.work.purpose is Purpose.STORE:
            rows = sizing.segment_rows(self.batching, row_bytes)
        for at in range(0, len(samples), rows):
            some = samples[at : at + rows]
            segment = Segment(shard, range(start + at, start + at + len(some)))
            with watch.phase("conversion"):
                self._fill(segment, some, row_bytes, watch)
            yield segment

    def from_stacked(self, start: int, fields: Sequence[torch.Tensor]) -> Segment:
        """For the tuples `(field[row] for field in fields)`, which need no model."""
        segment = Segment(0, range(start, start + len(fields[0])))
        positions = np.arange(start, segment.span.stop)
        entries = self._stamper.entries(0, positions, None, lambda: digests_of_stacked(fields))
        if self.work.purpose is Purpose.LIST:
            segment.skipped = Rows(entries, positions)
            return segment
        options = self.options
        builder = BlockBuilder(
            column_names=options.column_names, unpack=options.unpack, index_column=options.index_column
        )
        builder.add_stacked(fields, entries.indices)
        self._export(segment, Rows(entries, positions, _stored(builder.finish())))
        return segment

    def from_columns(self, start: int, columns: Columns, samples: list[Any]) -> Segment:
        """For the export of a Ray dataset's rows, whose columns keep their types. `samples` are the same."""
        segment = Segment(0, range(start, start + len(samples)))
        positions, samples = self._without_bad(segment, self._with_misfits_marked(samples))
        if not samples:
            return segment
        good = self._identified(segment, positions, samples)
        good = self._without_finished(segment, good)
        if good:
            self._export(
                segment, Rows(good.entries, good.positions, _stored(columns).take(good.positions - start))
            )
        return segment

    def before_expansion(self, shard: int, start: int, samples: list[Any]) -> Segment:
        """A segment whose rows are only the entries and the samples of those that are to be expanded."""
        segment = Segment(shard, range(start, start + len(samples)))
        positions, samples = self._without_bad(segment, self._with_misfits_marked(samples))
        if samples:
            segment.rows = self._without_finished(segment, self._identified(segment, positions, samples))
        return segment

    def from_chunks(self, entries: Entries, chunks: list[Any], nbytes: int, watch: Stopwatch) -> Segment:
        """One segment, whose positions count through `chunks`. `entries` has the sample of each."""
        segment = Segment(0, range(len(chunks)))
        with watch.phase("conversion"):
            self._of_chunks(entries, chunks)._fill(segment, chunks, max(1.0, nbytes / len(chunks)), watch)
        return segment

    def _of_chunks(self, entries: Entries, chunks: list[Any]) -> "Preparer":
        """A preparer that takes these chunks for the samples of a dataset."""
        assert entries.keys is not None
        preparer = copy.copy(self)
        preparer.work = Work(
            source=replace(self.work.source, length=len(entries)),
            indices=entries.indices,
            keys=pa.chunked_array([entries.keys]),
            stamps=entries.stamps,
        )
        preparer._stamper = self._stamper.of_listed(preparer.work)
        preparer._key_field = None
        preparer._named_key = self._named_key and repeat_their_keys(chunks, entries.keys)
        preparer._is_expanded = False
        preparer._skipper = None
        preparer._none_is_bad = True if self._is_prediction else None
        return preparer

    def _fill(self, segment: Segment, samples: list[Any], row_bytes: float, watch: Stopwatch) -> None:
        positions, samples = self._without_bad(segment, self._with_misfits_marked(samples))
        if not samples:
            return
        # The preprocessor may drop or move rows, and make the key.
        if self._stages and self._key_field and not self._is_expanded:
            with watch.phase("preprocessing"):
                good = self._with_moved_rows(segment, positions, samples)
            if good is None:
                return
        else:
            good = self._identified(segment, positions, samples)
        if self.work.purpose is Purpose.LIST:
            segment.skipped = Rows(good.entries, good.positions)
        elif self.work.purpose is Purpose.RECHECK:
            if len(samples) == len(segment):
                segment.recheck = self._recheck(self.work.batches[0], good)
        else:
            self._make_rows(segment, self._without_finished(segment, good), row_bytes, watch)

    def _make_rows(self, segment: Segment, good: Rows, row_bytes: float, watch: Stopwatch) -> None:
        if self._stages and not self._key_field:
            with watch.phase("preprocessing"):
                good = self._preprocessed(segment, good)
        good = self._with_stored_fields(segment, good)
        if not good:
            return
        rows = replace(good, samples=[])
        if self.batching is None:
            self._export(segment, rows)
            return
        with watch.phase("preprocessing" if self._collator.function else "conversion"):
            add_batches(rows, good.samples, self._collator, self.batching, row_bytes)
        if self._collator.has_split_a_batch:
            segment.notices = [ONE_AT_A_TIME]
        segment.rows = rows

    def _with_misfits_marked(self, samples: list[Any]) -> list[Any]:
        """A sample without a key is bad, and so is one that a model would get in another form."""
        causes = misfits(samples) if self._is_prediction and not self._is_expanded else {}
        if self._key_field:
            causes |= without_a_value(samples, self._key_field)
        if not causes:
            return samples
        return [
            Failure(ValueError(causes[row]), in_conversion=True) if row in causes else sample
            for row, sample in enumerate(samples)
        ]

    def _without_bad(self, segment: Segment, samples: list[Any]) -> tuple[Indices, list[Any]]:
        positions = np.arange(segment.span.start, segment.span.stop)
        if self._none_is_bad is None:
            first = next((s for s in samples if s is not None and not isinstance(s, Failure)), None)
            self._none_is_bad = None if first is None else is_structured(first)
        if {Failure, type(None)}.isdisjoint(map(type, samples)):
            return positions, samples
        is_bad = np.array([self.is_bad(sample) for sample in samples])
        for row in np.flatnonzero(is_bad).tolist():
            self._fail(segment, int(positions[row]), "read", samples[row])
        return positions[~is_bad], [sample for sample in samples if not self.is_bad(sample)]

    def _fail(
        self, segment: Segment, position: int, step: str, failure: Failure | None, key: Any = None
    ) -> None:
        positions = np.array([position])
        if self._key_field is None:
            key = self._stamper.known_keys(segment.shard, positions)[0].as_py()
        elif failure is not None and failure.key is not None:
            key = key_array([failure.key])[0].as_py()
        in_stream = self.work.source.length is None and step == "read"
        bad = BadSample.of(int(self.work.indices_at(positions)[0]), failure, in_stream=in_stream)
        segment.failed.append(Failed(key, position, bad.at, step, bad.reason, bad.trace, bad.ends_stream))

    def _identified(self, segment: Segment, positions: Indices, samples: list[Any]) -> Rows:
        fields = None
        if self._stamper.needs_fields:
            fields = self._fields(samples, positions, is_preprocessed=False)
        entries = self._stamper.entries(segment.shard, positions, fields, lambda: digests_of_samples(samples))
        return Rows(entries, positions, samples=samples)

    def _fields(self, samples: list[Any], positions: Indices, *, is_preprocessed: bool) -> Fields:
        options = self.options
        return fields_of(
            samples,
            self.work.indices_at(positions),
            column_names=None if is_preprocessed else options.column_names,
            index_column=None if is_preprocessed else options.index_column,
            unpack=self._is_prediction or options.unpack,
            lists_are_values=self._is_prediction,
        )

    def _without_finished(self, segment: Segment, good: Rows) -> Rows:
        if self._skipper is None:
            return good
        is_skipped, segment.has_changes, batch = self._skipper.look(good.entries, good.samples)
        if batch is not None:
            segment.recheck = self._recheck(*batch)
        if not is_skipped.any():
            return good
        segment.skipped = Rows(good.entries, good.positions).where(is_skipped)
        return good.where(~is_skipped)

    def _recheck(self, numbers: Indices, good: Rows) -> Recheck:
        if self._is_expanded:
            return self._recheck_of_chunks(numbers, good)
        ignored = Segment(0, range(0))  # A sample that fails now leaves nothing to compare.
        recheck = Recheck(numbers, good.entries)
        if self.batching is None:
            table = self._with_stored_fields(ignored, good).table
            recheck.made = None if ignored.failed else self._named(table)
            return recheck
        if self._stages and not self._key_field:
            # The batch was preprocessed with other samples, which only a step that takes each alone forgives.
            alone = [
                self._preprocessed(ignored, good.take(row)).samples
                for row in np.arange(len(numbers))[:, None]
            ]
            good = self._preprocessed(ignored, good)
            if ignored.failed or any(
                digests_of_samples(alone) != digests_of_samples([[s] for s in good.samples])
            ):
                return recheck
        elif self._stages:  # They were preprocessed as they went by, perhaps beside others than before.
            recheck.may_differ = True
        if not ignored.failed and can_be_sent(good.samples[0]):
            recheck.samples = good.samples
        return recheck

    def _recheck_of_chunks(self, numbers: Indices, good: Rows) -> Recheck:
        """Each sample is expanded only as far as the batch's last chunk of it."""
        wanted = [self.work.batched_chunks[number] for number in numbers.tolist()]
        owners = np.repeat(np.arange(len(numbers)), [len(own) for own in wanted])
        entries = good.entries.take(owners)
        recheck = Recheck(numbers[owners], entries, chunks=np.concatenate(wanted))
        chunks = self.chunker.pick(good.entries, good.samples, wanted)
        if any(isinstance(chunk, Failure) for own in chunks for chunk in own.values()):
            return recheck
        is_missing = [
            number not in own for own, asked in zip(chunks, wanted, strict=True) for number in asked
        ]
        if any(is_missing):  # Fewer chunks than before are a difference as well.
            return replace(
                recheck, made=pa.table({CHUNK: pa.array(recheck.chunks, mask=np.array(is_missing))})
            )
        samples = [chunk for own in chunks for chunk in own.values()]
        rows = Rows(entries, np.arange(len(owners)), samples=samples)
        return replace(
            self._of_chunks(entries, samples)._recheck(recheck.numbers, rows), chunks=recheck.chunks
        )

    @cached_property
    def _preprocessing(self) -> "Preprocessing":
        from ray_torchsource._jobs.preprocessing import Preprocessing  # It imports Ray.

        return Preprocessing(self._stages, self.options, keeps_rows=not self._key_field)

    def _preprocessed(self, segment: Segment, good: Rows) -> Rows:
        """For a preprocessor that leaves each row where it is."""
        kept: list[int] = []
        samples: list[Any] = []
        for rows, made in self._preprocessing.runs(good.samples, good.entries.indices):
            if isinstance(made, Exception):
                self._fail(segment, int(good.positions[rows.start]), "preprocessed", Failure(made))
            else:
                kept += rows
                samples += made
        return replace(good.take(np.array(kept, np.int64)), samples=samples)

    def _with_moved_rows(self, segment: Segment, positions: Indices, samples: list[Any]) -> Rows | None:
        """For a preprocessor that may drop, move or add rows. None if it leaves none."""
        own = self._fields(samples, positions, is_preprocessed=False)
        own_keys = own.values.get(self._key_field or "")
        made_rows: list[Any] = []
        for rows, made in self._preprocessing.runs(samples, self.work.indices_at(positions)):
            if isinstance(made, Exception):
                key = None if own_keys is None else own_keys[rows.start]
                self._fail(segment, int(positions[rows.start]), "preprocessed", Failure(made, key=key))
            else:
                made_rows += made
        if not made_rows:
            return None
        # Until it is known which sample a row came from, it goes by the sample in its place, or the last.
        guessed = positions[np.minimum(np.arange(len(made_rows)), len(positions) - 1)]
        fields = self._fields(made_rows, guessed, is_preprocessed=True)
        origins = self._stamper.origins(own, fields)
        if origins is None:
            entries = self._stamper.entries(
                segment.shard, guessed, fields, lambda: digests_of_samples(made_rows), has_positions=False
            )
            return Rows(entries, guessed, samples=made_rows)
        order = np.argsort(origins).tolist()
        good = self._identified(segment, positions, samples).take(origins[order])
        return replace(good, samples=[made_rows[row] for row in order])

    def _with_stored_fields(self, segment: Segment, good: Rows) -> Rows:
        """The samples whose fields can be stored, with those fields as their table."""
        while good.samples:
            fields = self._fields(good.samples, good.positions, is_preprocessed=bool(self._stages))
            chosen = {name: fields.values[name] for name in self._stored_names(fields)}
            keeps_images = not (self._is_prediction or self.options.unpack)
            try:
                return replace(good, table=table_of(chosen, good.entries.indices, keeps_images=keeps_images))
            except SampleError as error:
                row = int(np.argmax(good.entries.indices == error.index))
                key = good.entries.keys[row].as_py()  # type: ignore[index]
                if not isinstance(error, UnstorableError):
                    raise SampleError(f"{error} Its key is {key!r}.", error.index) from None
                self._fail(segment, int(good.positions[row]), "stored", Failure(error), key)
                is_bad = np.arange(len(good)) == row
                if CHUNK in self._own_columns:  # The index is that of all its sample's chunks.
                    is_bad = good.entries.indices == error.index
                good = good.where(~is_bad)
        return good

    def _stored_names(self, fields: Fields) -> list[str]:
        if self.batching is None:
            names = list(fields.values)
        elif self.batching.keep is None:
            names = fields.kept_by_default()
        else:
            names = list(self.batching.keep)
            if missing := [name for name in names if name not in fields.values]:
                whose = "chunks" if CHUNK in self._own_columns else "samples"
                fix = (
                    " To keep a sample's field, have expand put it in each chunk."
                    if whose == "chunks"
                    else ""
                )
                raise ValueError(
                    f"keep names {missing}, but the {whose} have the fields {list(fields.values)}.{fix}"
                )
        return [name for name in names if not (name == KEY and self._named_key)]

    def _named(self, table: pa.Table) -> pa.Table:
        """An export's fields, under the names of their columns."""
        if self._named_key and KEY in table.column_names:
            table = table.drop_columns([KEY])
        return table.rename_columns(free_names(table.column_names, self._own_columns))

    def _export(self, segment: Segment, rows: Rows) -> None:
        rows.table = self._named(rows.table)
        if self.work.purpose is Purpose.RECHECK:
            segment.recheck = Recheck(self.work.batches[0], rows.entries, made=rows.table)
        else:
            rows.entries.batches[:_EXPORTED_TOGETHER] = 1
            segment.rows = rows


def _stored(columns: Columns) -> pa.Table:
    return pa.table({name: to_stored(column) for name, column in columns.items()})
