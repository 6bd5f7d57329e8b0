"""Fetching the examples of a dataset of token ids, and checking their form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Tokens = NDArray[np.int64]


class Example(NamedTuple):
    input_ids: Tokens
    labels: Tokens


def fetch_examples(dataset: Any, indices: list[int]) -> list[Example]:
    if callable(getattr(dataset, "__getitems__", None)):
        samples = dataset.__getitems__(indices)
    else:
        samples = [dataset[index] for index in indices]
    return [_as_example(sample, index) for sample, index in zip(samples, indices, strict=True)]


def _as_example(sample: Any, index: int) -> Example:
    if not isinstance(sample, Mapping):
        sample = {"input_ids": sample}
    if "input_ids" not in sample:
        raise ValueError(
            f"Example {index} has no 'input_ids'; its fields are {list(sample)}. Tokenise the dataset first."
        )
    input_ids = _tokens(sample, "input_ids", index)
    labels = _beside(input_ids, sample, "labels", index)
    if labels is None:
        labels = input_ids
    mask = _beside(input_ids, sample, "attention_mask", index)
    if mask is None:
        return Example(input_ids, labels)
    is_real = mask != 0  # The example's own padding would be attended to, since a row has no mask.
    return Example(input_ids[is_real], labels[is_real])


def _beside(input_ids: Tokens, sample: Mapping[str, Any], field: str, index: int) -> Tokens | None:
    """An optional field that has a value for each token."""
    if sample.get(field) is None:
        return None
    values = _tokens(sample, field, index)
    if len(values) != len(input_ids):
        raise ValueError(
            f"Example {index} has {len(input_ids)} input_ids, but {len(values)} in {field!r}. Packed is for "
            f"causal language models, so give {field!r} one value for each token."
        )
    return values


def _tokens(sample: Mapping[str, Any], field: str, index: int) -> Tokens:
    value = sample[field]
    try:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except (TypeError, ValueError):  # Such as lists of unequal lengths.
        array = np.empty(1, object)
    if array.ndim == 2 and len(array) == 1:  # As a tokenizer gives one text with return_tensors.
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise TypeError(
            f"{field!r} of example {index} must be one sequence of whole numbers, but is {value!r:.80}. "
            "Each example must be a dict of a tokenizer's 'input_ids', with 'labels' if you have them."
        )
    return array.astype(np.int64, copy=False)
