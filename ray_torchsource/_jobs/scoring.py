"""Where the model is: the batches of segments become their outputs.

A batch that fails is split until the rows at fault stand alone. Those become failures, and the others are
scored in the smaller batches.
"""

import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from ray_torchsource._columns.column import encode_column
from ray_torchsource._columns.schema import SchemaError, common_schema, conformed
from ray_torchsource._columns.stored import to_stored
from ray_torchsource._columns.tensors import is_numeric
from ray_torchsource._core.errors import SampleError, UnstorableError, breaks_the_device, is_out_of_memory
from ray_torchsource._core.seeding import DrawWatch
from ray_torchsource._core.timing import Stopwatch, this_process
from ray_torchsource._jobs.assembling import Assembly
from ray_torchsource._jobs.cutting import OUTPUT_BYTES, BatchCutter
from ray_torchsource._jobs.segments import Recheck, Segment, in_words
from ray_torchsource._jobs.settings import Job
from ray_torchsource._scoring.collating import Collated, Collation, Collator
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.model import Model, Raised
from ray_torchsource._scoring.outputs import Outputs
from ray_torchsource._store.keys import KEY

FAILURES_WORTH_TELLING = 100
_LONGEST_SEGMENT_SECONDS = 1


class SegmentScorer:
    """Holds the model until `close`."""

    def __init__(self, job: Job, module: nn.Module) -> None:
        assert job.batching is not None
        self._batching = job.batching
        # Bad samples past a limit do not count, and only the driver knows where that is.
        self._max_errors = job.options.max_errors if job.limit is None else sys.maxsize
        self._collator = Collator(job.batching.collate_fn, job.options.column_names, job.batching.like_torch)
        # A batch of ours is split by cutting it, and one of the user's by collating its samples again.
        self._model = Model(module, job.calling, spares_batches=job.batching.collate_fn is None)
        self.device = self._model.device
        self.close = self._model.close
        self._cutter = BatchCutter(job.batching.batch_size, self._collator, self._model)
        self._last_passed_on = time.monotonic()

    def score(self, segments: Iterable[Segment], *, by_the_clock: bool) -> Iterator[Segment]:
        """In order. A segment with large outputs comes in parts, and `by_the_clock` so does a slow one."""
        watch = Stopwatch()
        waiting: deque[tuple[Assembly, Collated | None]] = deque()
        has_rechecked = False

        def batches() -> Iterator[Batch | None]:
            nonlocal has_rechecked
            for segment in watch.timed("idle", segments):
                if segment.recheck is not None:
                    with watch.phase("model"):
                        segment.recheck = None if has_rechecked else self.rechecked(segment.recheck)
                    has_rechecked = True
                assembly = Assembly(segment, self._max_errors)
                for call in self._cutter.calls(assembly):
                    waiting.append((assembly, call))
                    yield self._numbered(assembly, call)
                waiting.append((assembly, None))
                yield None

        assembly = None
        try:
            for answer in self._answers(batches(), waiting, watch):
                assembly, call = waiting.popleft()
                if call is None:
                    finished = [assembly.rest(*self._naming())]
                    assembly = None
                    yield self._signed(finished.pop(), watch)  # No variable may hold its rows afterwards.
                    continue
                settling = self._settle(assembly, call, answer, watch)
                del answer
                for _ in settling:
                    if self._is_due(assembly, by_the_clock):
                        yield from self._beginning(assembly, watch)
        except (Exception, KeyboardInterrupt):
            if assembly is not None and by_the_clock:  # What is scored is saved before the job ends.
                yield from self._beginning(assembly, watch)
            raise

    def _is_due(self, assembly: Assembly, by_the_clock: bool) -> bool:
        is_slow = time.monotonic() - self._last_passed_on > _LONGEST_SEGMENT_SECONDS
        if by_the_clock and is_slow and not assembly.is_regrouped:
            return True
        return assembly.nbytes >= OUTPUT_BYTES or assembly.failures >= FAILURES_WORTH_TELLING

    def _beginning(self, assembly: Assembly, watch: Stopwatch) -> Iterator[Segment]:
        if (part := assembly.beginning(*self._naming())) is not None:
            yield self._signed(part, watch)

    def rechecked(self, recheck: Recheck) -> Recheck:
        """With today's outputs, unless the batch fails."""
        if recheck.samples is None:
            return recheck
        draws = DrawWatch()
        device_draws = self._device_draws()
        calls = list(Collation(self._collator, recheck.samples).batches(list(range(len(recheck.samples)))))
        tables = []
        for rows, batch in calls:
            if isinstance(batch, Exception):
                return replace(recheck, made=None)
            numbered = replace(batch, number=self._number(int(recheck.entries.indices[min(rows)]), batch))
            (answer,) = self._model.score([numbered], Stopwatch())
            if isinstance(answer, Raised):
                return replace(recheck, made=None)
            tables.append(self._table(answer))
        schema = common_schema(table.schema for table in tables)
        made = pa.concat_tables([conformed(table, schema) for table in tables])
        made = made.take(np.argsort([row for call in calls for row in call.rows]))
        if (doubtful := self._model.output_kinds.doubtful & set(schema.names)) != set(schema.names):
            made = made.drop_columns(list(doubtful))
        has_drawn = bool(draws.drawn()) or device_draws != self._device_draws()
        return replace(recheck, made=made, may_differ=recheck.may_differ or has_drawn)

    def _device_draws(self) -> bytes:
        if self.device.type == "cpu":
            return b""
        return torch.get_device_module(self.device).get_rng_state(self.device).numpy().tobytes()

    def _answers(
        self, batches: Iterable[Batch | None], waiting: deque[tuple[Assembly, Any]], watch: Stopwatch
    ) -> Iterator[Outputs | Raised]:
        """An error that is no single row's gets the keys of the batches that were under way."""
        try:
            yield from self._model.score(batches, watch)
        except Exception as error:
            keys = [assembly.keys(call.rows) for assembly, call in waiting if call is not None]
            if keys and breaks_the_device(error):
                raise self._broken_device(error, pa.concat_arrays(keys)) from error
            if keys:
                error.add_note(f"The batch had {in_words(pa.concat_arrays(keys))}.")
            raise

    def _numbered(self, assembly: Assembly, call: Collated) -> Batch:
        assert isinstance(call.batch, Batch)
        return replace(call.batch, number=self._number(assembly.index(min(call.rows)), call.batch))

    def _number(self, index: int, batch: Batch) -> int:
        return index // (self._batching.batch_size or batch.rows)

    def _settle(
        self, assembly: Assembly, call: Collated, answer: Outputs | Raised, watch: Stopwatch
    ) -> Iterator[None]:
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
                keys = in_words(assembly.keys(call.rows))
                raise SchemaError(
                    f"The model's outputs could not be stored: in the batch with {keys}, {mismatch}"
                ) from None
            else:
                self._cutter.note_outputs(len(call.rows), table.nbytes)
                assembly.add(call.rows, table)
                yield
                return

        error = answer.error
        if breaks_the_device(error):
            raise self._broken_device(error, assembly.keys(call.rows)) from error
        if len(call.rows) == 1:
            assembly.fail(call.rows[0], step, error)
            yield
            return
        was_out_of_memory = is_out_of_memory(error)
        error.__traceback__ = None  # Its frames hold the batch's activations.
        failures = assembly.all_failures
        for smaller in self._cutter.after_an_error(assembly, call, was_out_of_memory):
            if assembly.has_given_up:
                return
            (again,) = self._answers([self._numbered(assembly, smaller)], deque([(assembly, smaller)]), watch)
            yield from self._settle(assembly, smaller, again, watch)
        # A row that runs out of memory even alone says nothing about the others.
        if was_out_of_memory and assembly.all_failures == failures:
            self._cutter.halve(len(call.rows))

    def _broken_device(self, error: Exception, keys: pa.Array) -> RuntimeError:
        return RuntimeError(
            f"The device {self.device} can no longer be used, after the batch with {in_words(keys)} "
            f"({type(error).__name__}: {error}).\nOne of those samples may hold an id that is out of range. "
            "Score them with device='cpu' to find it."
        )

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
        inputs = self._model.input_names if self._batching.keep is None else None
        return inputs, self._model.output_kinds.doubtful

    def _signed(self, segment: Segment, watch: Stopwatch) -> Segment:
        self._last_passed_on = time.monotonic()
        segment.scoring_seconds = watch.take()
        segment.tolerance = self._model.tolerance
        segment.scorer = this_process()
        return segment


def _stored(name: str, column: Any) -> pa.Array:
    if isinstance(column, np.ndarray) and is_numeric(column.dtype):
        return to_stored(column)
    # Rows that come as a list may differ in length in the next batch.
    return to_stored(encode_column(name, list(column)), ragged=True)
