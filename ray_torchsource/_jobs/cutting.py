"""Which rows of a segment go to the model together.

A segment arrives with its batches made. They are made again, smaller or grouped otherwise, where the model
has shown that they do not suit it. The scorer itself halves those that run out of memory.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from ray_torchsource._jobs.assembling import Assembly, SegmentBatch
from ray_torchsource._jobs.batching import consecutive_groups
from ray_torchsource._jobs.sizing import LEAST_ROWS, power_of_two_within
from ray_torchsource._reading.basket import sample_bytes
from ray_torchsource._scoring.collating import Collated
from ray_torchsource._scoring.scorer import Scorer
from ray_torchsource._scoring.stacking import shape_changes

OUTPUT_BYTES = 32 * 2**20  # The most that a default batch gives, and that a segment holds back.
_REGROUPED_BYTES = 128 * 2**20  # Regrouped rows are all held until the last is scored.


class BatchCutter:
    """Remembers what earlier batches have shown of the size of the model's outputs.

    Args:
        batch_size: The user's, or None for the default.
        scorer: It is only asked whether padding shows in its outputs, and what suits its replicas.
    """

    def __init__(self, batch_size: int | None, scorer: Scorer) -> None:
        self._batch_size = batch_size
        self._scorer = scorer
        self._output_row_bytes: float | None = None

    def batches(self, assembly: Assembly) -> Iterator[SegmentBatch]:
        """The batches of a segment. Each is cut only when its turn comes."""
        calls = deque(assembly.rows.batches)
        assembly.rows.batches = []  # So that each is freed once it is scored.
        while calls and not assembly.has_given_up:
            if assembly.is_regrouped and self._scorer.shows_padding is None:
                calls = deque(self._with_a_plain_batch_first(assembly, calls))
            elif assembly.is_regrouped and not self._may_regroup(assembly):
                calls = deque(self._consecutive(assembly, calls))
                assembly.is_regrouped = False
            yield from self._fitting(assembly.to_score([calls.popleft()]))

    def after_an_error(self, failed: SegmentBatch) -> Iterator[SegmentBatch]:
        """The smaller batches to try in place of one that has failed."""
        assert failed.batch is not None
        # Tensors that could not be stacked came as a list, so then each shape gets a batch of its own.
        cuts = shape_changes(failed.batch) if failed.assembly.collator.function is None else []
        return self._fitting(failed.split(cuts or [(len(failed) + 1) // 2]))

    def note_outputs(self, rows: int, nbytes: int) -> None:
        self._output_row_bytes = max(self._output_row_bytes or 1.0, nbytes / rows)

    def _fitting(self, batches: Iterable[SegmentBatch]) -> Iterator[SegmentBatch]:
        for batch in batches:
            if cuts := self._cuts(batch):
                yield from self._fitting(batch.split(cuts))
            else:
                yield batch

    def _cuts(self, batch: SegmentBatch) -> list[int]:
        """Where a batch of the default size would give too much, or is too large for one replica."""
        if self._batch_size is not None:
            return []
        collator = batch.assembly.collator
        is_stacked = collator.function is None and not collator.model_collates
        if self._output_row_bytes is None:
            # Nobody knows yet how large the outputs are, so the very first call is a small one.
            return [LEAST_ROWS] if is_stacked and len(batch) > 2 * LEAST_ROWS else []
        fitting = OUTPUT_BYTES / self._output_row_bytes
        if is_stacked and self._scorer.ahead is not None and batch.batch is not None:
            row_bytes = sample_bytes(batch.batch.value) / len(batch)
            fitting = min(fitting, self._scorer.ahead.batch_bytes / row_bytes)
        most = max(LEAST_ROWS, power_of_two_within(fitting))
        if len(batch) <= most:
            return []
        return [cut for cut in range(-batch.rows[0] % most, len(batch), most) if cut]

    def _may_regroup(self, assembly: Assembly) -> bool:
        """Not where padding shows in the outputs, or where they are too large to hold until the last."""
        held_bytes = (self._output_row_bytes or 0) * len(assembly.rows)
        return not self._scorer.shows_padding and held_bytes <= _REGROUPED_BYTES

    def _plain_groups(self, assembly: Assembly, calls: Iterable[Collated]) -> list[list[int]]:
        """The rows of these batches, as a plain loop would group them."""
        rows = np.array(sorted(row for call in calls for row in call.rows))
        groups = consecutive_groups(assembly.rows.positions[rows], assembly.rows.batch_size)
        return [rows[group].tolist() for group in groups]

    def _consecutive(self, assembly: Assembly, calls: Iterable[Collated]) -> Iterator[Collated]:
        collation = assembly.collation()
        for rows in self._plain_groups(assembly, calls):
            yield from collation.batches(rows)

    def _with_a_plain_batch_first(self, assembly: Assembly, calls: Iterable[Collated]) -> Iterator[Collated]:
        """That batch is right either way, and shows whether the others may stay as they are grouped."""
        collation = assembly.collation()
        first = self._plain_groups(assembly, calls)[0]
        made = [call for call in calls if sorted(call.rows) == first]
        yield from made or collation.batches(first)
        for call in calls:
            others = sorted(set(call.rows).difference(first))
            yield from [call] if len(others) == len(call.rows) else collation.batches(others)
