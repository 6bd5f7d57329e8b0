"""The score stage: the batches of segments become their outputs.

A batch that fails is split until the rows at fault stand alone. Those become failures, and the others are
scored in the smaller batches.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.column import encode_column
from ray_torchsource._columns.schema import SchemaError, common_schema, conformed
from ray_torchsource._columns.stored import to_stored
from ray_torchsource._columns.tensors import is_numeric
from ray_torchsource._core.errors import SampleError, UnstorableError, breaks_the_device
from ray_torchsource._core.seeding import DrawWatch
from ray_torchsource._core.timing import Stopwatch, this_process
from ray_torchsource._jobs.assembling import Assembly, SegmentBatch, numbered
from ray_torchsource._jobs.cutting import OUTPUT_BYTES, BatchCutter
from ray_torchsource._jobs.expanding.runs import BadSamples
from ray_torchsource._jobs.segments import Recheck, Segment, in_words
from ray_torchsource._jobs.settings import Job
from ray_torchsource._reading.samples import BadSample, Failure
from ray_torchsource._scoring.collating import Collation
from ray_torchsource._scoring.drift import Gap, Schedule, notices_a_call
from ray_torchsource._scoring.outputs import Outputs
from ray_torchsource._scoring.scorer import Raised, Scorer
from ray_torchsource._store.keys import KEY

_FAILURES_WORTH_TELLING = 100
_LONGEST_SEGMENT_SECONDS = 1


def share_of_the_most(nbytes: int, failures: int) -> float:
    """How much of what may be held back these outputs and failures are. At 1, they are passed on."""
    return max(nbytes / OUTPUT_BYTES, failures / _FAILURES_WORTH_TELLING)


class SegmentScorer:
    """Puts the batches of segments through the scorer. It holds the model until `close`."""

    def __init__(self, job: Job, scorer: Scorer) -> None:
        assert job.batching is not None
        self._job = job
        self._batching = replace(job.batching, model_collates=scorer.adapter.collates)
        self._collator = self._batching.collator(job.options.column_names)
        self._scorer = scorer
        self._cutter = BatchCutter(job.batching.batch_size, scorer)
        self._last_passed_on = time.monotonic()
        self._bad_samples = BadSamples()
        self._schedule = Schedule()
        self._gaps: list[Gap] = []  # Since the last segment was passed on.
        with contextlib.ExitStack() as stack:
            stack.enter_context(scorer.adapter.opened())
            self._tolerance = scorer.tolerance()
            is_inexact = bool(job.calling.autocast or job.calling.precision)
            self._compares = is_inexact and not notices_a_call(scorer.adapter.modules())
            self.close = stack.pop_all().close

    def score(self, segments: Iterable[Segment], *, by_the_clock: bool) -> Iterator[Segment]:
        """In order. A segment with large outputs comes in parts, and `by_the_clock` so does a slow one."""
        watch = Stopwatch()
        self._bad_samples = BadSamples()
        assembly = None  # The segment that is partly scored.
        try:
            for batch, answer in self._scorer.score(self._batches(segments, watch), watch, self._name_keys):
                if batch.batch is None:
                    assembly = None
                    yield self._passed_on(batch.assembly.rest(*self._naming()), watch)
                    continue
                assembly = batch.assembly
                settling = self._settle(batch, answer, watch)
                del answer
                for _ in settling:
                    if self._is_due(assembly, by_the_clock):
                        yield from self._beginning(assembly, watch)
        except (Exception, KeyboardInterrupt):
            if assembly is not None and by_the_clock:  # What is scored is saved before the job ends.
                yield from self._beginning(assembly, watch)
            raise

    def _batches(self, segments: Iterable[Segment], watch: Stopwatch) -> Iterator[SegmentBatch]:
        """Each segment's batches, and then a mark for its end. The first recheck is scored on the way."""
        has_rechecked = False
        for segment in watch.timed("idle", segments):
            if segment.recheck is not None:
                with watch.phase("model"):
                    segment.recheck = None if has_rechecked else self.rechecked(segment.recheck)
                has_rechecked = True
            assembly = Assembly(self._bad_samples.left_out_of(segment), self._job, self._collator)
            yield from self._cutter.batches(assembly)
            yield SegmentBatch(assembly, [], None)

    def _is_due(self, assembly: Assembly, by_the_clock: bool) -> bool:
        is_slow = time.monotonic() - self._last_passed_on > _LONGEST_SEGMENT_SECONDS
        if by_the_clock and is_slow and not assembly.is_regrouped:
            return True
        return share_of_the_most(assembly.nbytes, assembly.failures) >= 1

    def _beginning(self, assembly: Assembly, watch: Stopwatch) -> Iterator[Segment]:
        if (part := assembly.beginning(*self._naming())) is not None:
            yield self._passed_on(part, watch)

    def rechecked(self, recheck: Recheck) -> Recheck:
        """With today's outputs, unless the batch fails."""
        if recheck.samples is None:
            return recheck
        draws = DrawWatch()
        device_draws = self._device_draws()
        calls = list(Collation(self._collator, recheck.samples).batches(list(range(len(recheck.samples)))))
        tables = []
        for rows, batch in calls:
            if isinstance(batch, BadSample):
                return replace(recheck, made=None)
            if self._batching.keeps_samples:
                batch = replace(batch, samples=[recheck.samples[row] for row in rows])
            first_index = int(recheck.entries.indices[min(rows)])
            answer = self._scorer(numbered(batch, first_index, self._batching.batch_size))
            if isinstance(answer, Raised):
                return replace(recheck, made=None)
            tables.append(self._table(answer))
        schema = common_schema(table.schema for table in tables)
        made = pa.concat_tables([conformed(table, schema) for table in tables])
        made = made.take(np.argsort([row for call in calls for row in call.rows]))
        if (doubtful := self._scorer.output_kinds.doubtful & set(schema.names)) != set(schema.names):
            made = made.drop_columns(list(doubtful))
        has_drawn = bool(draws.drawn()) or device_draws != self._device_draws()
        return replace(recheck, made=made, may_differ=recheck.may_differ or has_drawn)

    def _device_draws(self) -> bytes:
        device = self._scorer.adapter.device
        if device.type == "cpu":
            return b""
        return torch.get_device_module(device).get_rng_state(device).numpy().tobytes()

    def _settle(self, batch: SegmentBatch, answer: Outputs | Raised, watch: Stopwatch) -> Iterator[None]:
        """Gives each row of a batch its outputs or its failure. It pauses after each that is settled."""
        step = "scored"
        if not isinstance(answer, Raised):
            try:
                with watch.phase("copies"):
                    table = self._table(answer)
            except UnstorableError as unstorable:
                answer = Raised(unstorable)
                step = "stored"
            except SampleError as mismatch:
                keys = in_words(batch.keys())
                raise SchemaError(
                    f"The model's outputs could not be stored: in the batch with {keys}, {mismatch}"
                ) from None
            else:
                self._cutter.note_outputs(len(batch), table.nbytes)
                batch.assembly.add(batch.rows, table)
                if self._compares and self._schedule.picks(len(batch)):
                    self._compare(batch, watch)
                yield
                return

        if breaks_the_device(answer.error):
            self._name_keys(answer.error, [batch])
        if len(batch) == 1:
            batch.assembly.fail(batch.rows[0], step, BadSample.of(0, Failure(answer.error)))
            yield
            return
        answer.error.__traceback__ = None  # Its frames hold the batch's activations.
        for smaller in self._cutter.after_an_error(batch):
            for part, again in self._scorer.score([smaller], watch, self._name_keys):
                yield from self._settle(part, again, watch)

    def _compare(self, batch: SegmentBatch, watch: Stopwatch) -> None:
        # The rows are good already, so nothing that goes wrong here may end the job.
        with watch.phase("model"), contextlib.suppress(Exception):
            self._gaps += self._scorer.gaps(batch.first_row())

    def _name_keys(self, error: Exception, batches: Iterable[SegmentBatch]) -> None:
        """Adds these batches' keys to an error that is no single row's, or raises that the device is lost."""
        keys = [batch.keys() for batch in batches if batch.rows]
        if not keys:
            return
        which = in_words(pa.concat_arrays(keys))
        if breaks_the_device(error):
            raise RuntimeError(
                f"The device {self._scorer.adapter.device} can no longer be used, after the batch with "
                f"{which} ({type(error).__name__}: {error}).\nOne of those samples may hold an id that is "
                "out of range. Score them with device='cpu' to find it."
            ) from error
        error.add_note(f"The batch had {which}.")

    def _table(self, outputs: Outputs) -> pa.Table:
        if KEY in outputs:
            raise ValueError(
                f"The model has an output named {KEY!r}, as the keys are. Rename it in postprocess."
            )
        if clashes := [name for name in self._batching.keep or () if name in outputs]:
            raise ValueError(
                f"keep names {clashes}, which the outputs have too. Rename those in postprocess."
            )
        return pa.table({name: _stored(name, column) for name, column in outputs.items()})

    def _naming(self) -> tuple[tuple[str, ...] | None, set[str]]:
        """The inputs, which the default `keep` leaves out, and the outputs that may be a whole batch's."""
        inputs = self._scorer.input_names if self._batching.keep is None else None
        return inputs, self._scorer.output_kinds.doubtful

    def _passed_on(self, segment: Segment, watch: Stopwatch) -> Segment:
        self._last_passed_on = time.monotonic()
        self._bad_samples.note(segment)
        segment.tolerance = self._tolerance
        segment.gaps = [gap._asdict() for gap in self._gaps]
        self._gaps = []
        segment.backends = [(str(this_process()), self._scorer.adapter.backend.name)]
        return segment.with_seconds(watch)


def _stored(name: str, column: Any) -> pa.Array:
    if isinstance(column, np.ndarray) and is_numeric(column.dtype):
        return to_stored(column)
    # Rows that come as a list may differ in length in the next batch.
    return to_stored(encode_column(name, list(column)), ragged=True)
