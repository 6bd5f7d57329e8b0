"""Which rows of a segment go to the model together.

A segment arrives with its batches made. They are made again, smaller or grouped otherwise, where the model
has shown that they do not suit it.
"""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from ray_torchsource._jobs.assembling import Assembly
from ray_torchsource._jobs.batching import consecutive_groups
from ray_torchsource._jobs.sizing import LEAST_ROWS, power_of_two_within
from ray_torchsource._scoring.collating import Collated, Collator
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.model import Model
from ray_torchsource._scoring.stacking import restacked, shape_changes

logger = logging.getLogger(__name__)

OUTPUT_BYTES = 32 * 2**20  # The most that a default batch gives, and that a segment holds back.
_REGROUPED_BYTES = 128 * 2**20  # Regrouped rows are all held until the last is scored.


class BatchCutter:
    """Remembers what earlier batches have shown of the model's memory and of the size of its outputs.

    Args:
        batch_size: The user's, or None for the default.
        collator: It makes the batches that cannot simply be cut.
        model: It is only asked whether padding shows in its outputs.
    """

    def __init__(self, batch_size: int | None, collator: Collator, model: Model) -> None:
        self._batch_size = batch_size
        self._collator = collator
        self._model = model
        self._rows_that_fit: int | None = None  # Since a batch ran out of memory.
        self._output_row_bytes: float | None = None

    def calls(self, assembly: Assembly) -> Iterator[Collated]:
        """The batches of a segment, cut down to the rows that fit. Each is cut only when its turn comes."""
        calls = deque(assembly.take_batches())
        while calls and not assembly.has_given_up:
            if assembly.is_regrouped and self._model.shows_padding is None:
                calls = deque(self._with_a_plain_batch_first(assembly, calls))
            elif assembly.is_regrouped and not self._may_regroup(assembly):
                calls = deque(self._consecutive(assembly, calls))
                assembly.is_regrouped = False
            for call in self._fitting(assembly, calls.popleft()):
                if not assembly.has_given_up:
                    yield call

    def after_an_error(
        self, assembly: Assembly, call: Collated, was_out_of_memory: bool
    ) -> Iterator[Collated]:
        """The smaller batches to try in place of one that has failed."""
        assert isinstance(call.batch, Batch)
        # Tensors that could not be stacked came as a list, so then each shape gets a batch of its own.
        is_ours = self._collator.function is None and not was_out_of_memory
        cuts = (shape_changes(call.batch) if is_ours else []) or [(len(call.rows) + 1) // 2]
        for part in self._split(assembly, call, cuts):
            yield from self._fitting(assembly, part)

    def note_outputs(self, rows: int, nbytes: int) -> None:
        self._output_row_bytes = max(self._output_row_bytes or 1.0, nbytes / rows)

    def halve(self, rows: int) -> None:
        """A batch of `rows` has run out of memory, and its halves have not."""
        if self._rows_that_fit is None:
            logger.warning(
                "A batch of %d rows ran out of memory, so batches are halved until they fit.", rows
            )
        self._rows_that_fit = min(self._rows_that_fit or rows, (rows + 1) // 2)

    def _fitting(self, assembly: Assembly, call: Collated) -> Iterator[Collated]:
        if isinstance(call.batch, Exception):
            assembly.fail(call.rows[0], "collated", call.batch)
        elif cuts := self._cuts(call):
            for part in self._split(assembly, call, cuts):
                yield from self._fitting(assembly, part)
        else:
            yield call

    def _cuts(self, call: Collated) -> list[int]:
        """Where a batch is too large. Cuts are at even positions, so that each worker makes the same."""
        most = self._rows_that_fit or len(call.rows)
        if self._batch_size is None and self._output_row_bytes is not None:
            most = min(most, max(LEAST_ROWS, power_of_two_within(OUTPUT_BYTES / self._output_row_bytes)))
        elif self._batch_size is None and self._collator.function is None:
            # Nobody knows yet how large the outputs are, so the very first call is a small one.
            return [LEAST_ROWS] if len(call.rows) > 2 * LEAST_ROWS else []
        if len(call.rows) <= most:
            return []
        return [cut for cut in range(-call.rows[0] % most, len(call.rows), most) if cut]

    def _split(self, assembly: Assembly, call: Collated, cuts: list[int]) -> Iterator[Collated]:
        assert isinstance(call.batch, Batch)
        for start, stop in pairwise([0, *cuts, len(call.rows)]):
            if self._collator.function is None:
                yield Collated(call.rows[start:stop], restacked(call.batch, start, stop))
            else:
                yield from assembly.collation(self._collator).batches(sorted(call.rows)[start:stop])

    def _may_regroup(self, assembly: Assembly) -> bool:
        """Not where padding shows in the outputs, or where they are too large to hold until the last."""
        held_bytes = (self._output_row_bytes or 0) * assembly.size
        return not self._model.shows_padding and held_bytes <= _REGROUPED_BYTES

    def _plain_groups(self, assembly: Assembly, calls: Iterable[Collated]) -> list[list[int]]:
        """The rows of these batches, as a plain loop would group them."""
        rows = np.array(sorted(row for call in calls for row in call.rows))
        groups = consecutive_groups(assembly.rows.positions[rows], assembly.rows.batch_size)
        return [rows[group].tolist() for group in groups]

    def _consecutive(self, assembly: Assembly, calls: Iterable[Collated]) -> Iterator[Collated]:
        collation = assembly.collation(self._collator)
        for rows in self._plain_groups(assembly, calls):
            yield from collation.batches(rows)

    def _with_a_plain_batch_first(self, assembly: Assembly, calls: Iterable[Collated]) -> Iterator[Collated]:
        """That batch is right either way, and shows whether the others may stay as they are grouped."""
        collation = assembly.collation(self._collator)
        first = self._plain_groups(assembly, calls)[0]
        yield from collation.batches(first)
        for call in calls:
            others = sorted(set(call.rows).difference(first))
            yield from [call] if len(others) == len(call.rows) else collation.batches(others)
