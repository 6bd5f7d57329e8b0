"""The dataset: whole examples, packed into rows of one length."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import Dataset

from ray_torchsource._core.checks import whole_number
from ray_torchsource._core.held import is_or_holds
from ray_torchsource._core.seeding import RandomStream, generators_restored
from ray_torchsource._datasets.ahead import Guesser, ReadsAhead, announce, reads_ahead
from ray_torchsource._datasets.blend.dataset import Blend
from ray_torchsource._datasets.kinds import MapStyle, is_map_style
from ray_torchsource._datasets.packed.examples import fetch_examples
from ray_torchsource._datasets.packed.plan import Numbers, plan_rows

NO_LOSS = -100  # The label that torch's cross entropy ignores.
_MEASURED_AT_ONCE = 1024


class Packed(ReadsAhead, Dataset[dict[str, torch.Tensor]]):
    """Rows of `length` tokens, each filled with whole examples, for fine-tuning a causal language model.

    A row has `input_ids`, `labels` and `position_ids`. The positions restart at each example, which is how a
    transformers model keeps examples from attending to one another. It does so only when it is called with
    `use_cache=False` and no `attention_mask`. Padding and each example's first token have the label -100.

    Args:
        dataset: A map-style dataset of dicts with `input_ids`, and optionally `labels` of the same length.
        length: The tokens in a row. A longer example is an error.
        lengths: Each example's number of tokens. Without them, every example is fetched once to count.
        pad_id: The token that fills the end of a row.
    """

    def __init__(
        self,
        dataset: MapStyle,
        length: int,
        *,
        lengths: Sequence[int] | ArrayLike | None = None,
        pad_id: int = 0,
    ) -> None:
        _check_dataset(dataset)
        self.dataset = dataset
        self.length = whole_number("length", length)
        self.pad_id = whole_number("pad_id", pad_id, minimum=0)
        if lengths is None:
            self._lengths = _measured_lengths(dataset, self.length)
        else:
            self._lengths = _given_lengths(lengths, len(dataset))
            _check_none_is_too_long(self._lengths, self.length)
        self._plan = plan_rows(self._lengths, self.length)
        if reads_ahead(dataset):
            self._guesser = Guesser()

    def __repr__(self) -> str:
        rows = f"{len(self):,} rows of {self.length:,} tokens"
        return f"{type(self).__name__}({len(self._lengths):,} examples in {rows}, {self.padding:.1%} padding)"

    def __len__(self) -> int:
        return len(self._plan.bounds) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        input_ids = np.full(self.length, self.pad_id, np.int64)
        labels = np.full(self.length, NO_LOSS, np.int64)
        position_ids = np.empty(self.length, np.int64)
        indices = self.examples_of(index)
        self._guess_after([index])
        start = 0
        for number, example in zip(indices, fetch_examples(self.dataset, indices), strict=True):
            self._check_fits(number, len(example.input_ids))
            end = start + len(example.input_ids)
            input_ids[start:end] = example.input_ids
            # The first token would be predicted from the example before.
            labels[start + 1 : end] = example.labels[1:]
            position_ids[start:end] = np.arange(end - start)
            start = end
        # The padding is apart too, as one more example.
        position_ids[start:] = np.arange(self.length - start)
        return {
            "input_ids": torch.from_numpy(input_ids),
            "labels": torch.from_numpy(labels),
            "position_ids": torch.from_numpy(position_ids),
        }

    @property
    def padding(self) -> float:
        """The share of all rows' tokens that is padding."""
        places = len(self) * self.length
        return 1 - int(self._lengths.sum()) / places if places else 0.0

    def examples_of(self, index: int) -> list[int]:
        """Returns the indices in `dataset` of the examples in `self[index]`, in their order there.

        Args:
            index: A row's position in this dataset.
        """
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Index {index} is out of range for a Packed of {len(self)} rows.")
        row = operator.index(index) % len(self)
        start, end = self._plan.bounds[row : row + 2]
        return self._plan.examples[start:end].tolist()

    def _announce(self, indices: Sequence[int]) -> None:
        announce(self.dataset, [number for index in indices for number in self.examples_of(index)])

    def _check_fits(self, number: int, found: int) -> None:
        planned = self._lengths[number]
        if found > planned:
            raise ValueError(
                f"Example {number} has {found} tokens, but was packed as one of {planned}. Pass `lengths` "
                "with the most tokens that each example can have, special tokens included."
            )


def _check_dataset(dataset: Any) -> None:
    if isinstance(dataset, str | bytes | dict) or not is_map_style(dataset):
        raise TypeError(f"Packed needs a map-style dataset of examples, but got {dataset!r:.80}.")
    if is_or_holds(dataset, Blend):
        raise TypeError(
            "A Blend cannot be packed, since each epoch gives its indices other examples. Pack each source, "
            "and blend those: Blend([Packed(a, length), Packed(b, length)], weights)."
        )


def _measured_lengths(dataset: MapStyle, row_length: int) -> Numbers:
    lengths = np.zeros(len(dataset), np.int64)
    # With fixed draws, a dataset that augments has the same plan in every process.
    with RandomStream(0), generators_restored(dataset):
        for start in range(0, len(lengths), _MEASURED_AT_ONCE):
            end = min(start + _MEASURED_AT_ONCE, len(lengths))
            examples = fetch_examples(dataset, list(range(start, end)))
            lengths[start:end] = [len(example.input_ids) for example in examples]
            _check_none_is_too_long(lengths[start:end], row_length, first_index=start)
    return lengths


def _given_lengths(lengths: Any, count: int) -> Numbers:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise TypeError(f"lengths must be a sequence of whole numbers of 0 or more, but got {lengths!r:.80}.")
    if len(array) != count:
        raise ValueError(f"lengths has {len(array):,} entries, but the dataset has {count:,} examples.")
    return array.astype(np.int64)


def _check_none_is_too_long(lengths: Numbers, row_length: int, first_index: int = 0) -> None:
    too_long = np.flatnonzero(lengths > row_length)
    if len(too_long):
        raise ValueError(
            f"Example {first_index + too_long[0]} has {lengths[too_long[0]]:,} tokens, which is more than "
            f"length={row_length}. Raise length, or truncate or filter out such examples first."
        )
