"""From samples to batches whose every row is known to be a certain sample's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_torchsource._columns.layout import Layout
from ray_torchsource._columns.tensors import as_tensor
from ray_torchsource._core.tree import copied, map_leaves, map_values
from ray_torchsource._reading.samples import BadSample, Failure
from ray_torchsource._scoring.inputs import ATTENTION_MASK, Batch
from ray_torchsource._scoring.padding import is_padded_in_front
from ray_torchsource._scoring.row_order import cannot_be_undone, is_in_order, likely_order
from ray_torchsource._scoring.stacking import Unstacked, has_fields, stack_samples

ONE_AT_A_TIME = (
    "The rows that collate_fn makes cannot be matched to its samples, so each sample is scored in a batch "
    "of its own, which is slower. For whole batches, let it keep the samples' order and draw nothing."
)


def _own(leaf: Any) -> Any:
    """A copy, since a function may fill the same buffer in its next call. An array becomes a tensor."""
    if isinstance(leaf, Mapping):  # A tokenizer's output, whose deep copy would take long.
        return map_values(copied, leaf)
    return as_tensor(copied(leaf))


class Collated(NamedTuple):
    """A batch and the sample of each of its rows, or one sample that cannot be collated."""

    rows: list[int]
    batch: Batch | BadSample


@dataclass
class Collator:
    """The user's `collate_fn`, or ours. The user's gets copies, since it may be called again."""

    function: Callable[[list[Any]], Any] | None
    column_names: Sequence[str] | None = None
    like_torch: bool = False  # Without a function: a list in a sample holds fields, as for a `DataLoader`.
    model_collates: bool = False  # Without a function: a batch is the list of its samples.
    has_split_a_batch: bool = False  # The order of its rows could not be established.
    _list_is_fields: bool | None = None

    def __call__(self, samples: list[Any]) -> Batch:
        if self.function is None and self.model_collates:
            names = self._names(samples[0]) if has_fields(samples[0]) else None
            return Batch(Unstacked(samples), len(samples), sample_names=names)
        if self.function is None:
            value = stack_samples(samples, like_torch=self.like_torch)
        else:
            value = map_leaves(_own, self.function(copied(samples)))
        if not self._is_fields(samples, value):
            return Batch(value, len(samples))
        return Batch(value, len(samples), self._names(value))

    def _names(self, fields: Sequence[Any]) -> tuple[str, ...]:
        given = self.column_names if len(self.column_names or ()) == len(fields) else None
        return Layout.of(fields, True, given, None).names

    def _is_fields(self, samples: list[Any], value: Any) -> bool:
        """A list of fields, unlike one of rows, is as long for any number of samples."""
        if self.function is None:
            return has_fields(samples[0])
        if not isinstance(value, list):
            return isinstance(value, tuple) and not hasattr(value, "to")
        if self._list_is_fields is None and value:
            others = samples[:1] if len(samples) > 1 else samples * 2
            try:
                self._list_is_fields = len(self.function(copied(others))) == len(value)
            except Exception:  # The fault is those samples', and this batch is sound.
                return len(value) != len(samples)
        return bool(self._list_is_fields)


@dataclass
class Collation:
    """Cuts some samples into batches. Rows are numbers in `samples`.

    `alone` has the batch of each sample that has been collated by itself. Without `samples`, it has all.
    """

    collator: Collator
    samples: Sequence[Any] | None
    alone: dict[int, Batch | BadSample] = field(default_factory=dict)

    def tokens(self, count: int, *, unpadded: bool) -> np.ndarray | None:
        """How many tokens each of the `count` samples has, if the batches have an attention mask.

        `unpadded` leaves out the padding that a sample gets even alone, as a clip does for Whisper.
        """
        counts = np.zeros(count, np.int64)
        for row in range(count):
            if isinstance(batch := self.single(row), Batch):
                mask = (batch.fields() or {}).get(ATTENTION_MASK)
                if not (isinstance(mask, torch.Tensor) and mask.ndim == 2):
                    return None
                counts[row] = mask.count_nonzero() if unpadded else mask.shape[1]
        return counts

    def pads_in_front(self, long: int, short: int) -> bool:
        """By a batch of these two samples."""
        try:
            return is_padded_in_front((self._of([long, short]).fields() or {}).get(ATTENTION_MASK))
        except Exception:  # Nothing shows that it does not.
            return True

    def batches(self, rows: list[int]) -> Iterator[Collated]:
        """One batch of these samples, unless some are bad or the order of its rows is not certain."""
        if len(rows) <= 1 or self.samples is None:
            yield from (Collated([row], self.single(row)) for row in rows)
            return
        try:
            batch = self._of(rows)
        except Exception:
            yield from self._around_the_error(rows)
            return
        if self.collator.function is None:
            yield Collated(rows, batch)
        elif ordered := self._in_known_order(rows, batch):
            yield ordered
        else:
            self.collator.has_split_a_batch = True
            yield from (Collated([row], self.single(row)) for row in rows)

    def _of(self, rows: list[int]) -> Batch:
        assert self.samples is not None
        return self.collator([self.samples[row] for row in rows])

    def single(self, row: int) -> Batch | BadSample:
        if row not in self.alone:
            try:
                self.alone[row] = self._of([row])
            except Exception as error:
                self.alone[row] = BadSample.of(row, Failure(error))
        return self.alone[row]

    def _around_the_error(self, rows: list[int]) -> Iterator[Collated]:
        bad = [row for row in rows if isinstance(self.single(row), BadSample)]
        if bad:
            yield from (Collated([row], self.single(row)) for row in bad)
            yield from self.batches([row for row in rows if row not in bad])
        else:  # They fail only together, as images of two sizes do.
            yield from self.batches(rows[: len(rows) // 2])
            yield from self.batches(rows[len(rows) // 2 :])

    def _in_known_order(self, rows: list[int], batch: Batch) -> Collated | None:
        """The batch with the sample of each row, if that is certain.

        The model or `postprocess` may undo a sorting itself, if the batch tells it how. So then the function
        gets its samples again, already sorted, and has to leave them so.
        """
        try:
            if self._is_in_order(rows, batch):
                return Collated(rows, batch)
            alone = self._values_alone(rows)
            if alone is None or (order := likely_order(batch.value, alone)) is None:
                return None
            rows = [rows[number] for number in order]
            if cannot_be_undone(batch.value, [alone[number] for number in order]):
                return Collated(rows, batch)
            batch = self._of(rows)
            return Collated(rows, batch) if self._is_in_order(rows, batch) else None
        except Exception:  # It raised on another call, or its batch holds what cannot be compared.
            return None

    def _is_in_order(self, rows: list[int], batch: Batch) -> bool:
        def collate(numbers: list[int]) -> Any:
            return self._of([rows[number] for number in numbers]).value

        return is_in_order(batch.value, self._values_alone(rows), len(rows), collate)

    def _values_alone(self, rows: list[int]) -> list[Any] | None:
        values = [single.value for single in map(self.single, rows) if isinstance(single, Batch)]
        return values if len(values) == len(rows) else None
