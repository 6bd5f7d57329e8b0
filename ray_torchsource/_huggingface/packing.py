"""Keeping the examples of a `Packed` row apart under the Trainer.

A transformers model tells packed examples apart by their `position_ids`, but only where it supports that,
and gets neither an attention mask nor a cache. In every other case they attend to one another in silence.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import DataCollatorWithPadding, default_data_collator

from ray_torchsource._core.held import is_or_holds
from ray_torchsource._datasets.packed.dataset import NO_LOSS, Packed

# An example's logits may move by this share of its changed neighbour's, since low precision rounds coarsely.
_ROUNDING = 0.02
# The first example is the longer, so that it gets most of any attention that crosses over.
_FIRST_TOKENS = 12
_SECOND_TOKENS = 4


def is_packed(dataset: object) -> bool:
    """Whether this is a `Packed`, or wraps one as a `Subset` or a `Blend` does."""
    return is_or_holds(dataset, Packed)


class PackedCollator:
    """The Trainer's collator, without its padding and the attention mask that comes with that."""

    def __init__(self, collator: Callable[[list[Any]], Any]) -> None:
        if type(collator) is DataCollatorWithPadding:  # The Trainer's own choice, which needs a pad token.
            collator = default_data_collator
        self._collator = collator

    def __call__(self, rows: list[Mapping[str, Any]]) -> Any:
        if "position_ids" not in rows[0]:  # The Trainer has removed what `forward` does not name.
            raise ValueError(
                "The model's forward takes no position_ids, so the examples in a Packed row would attend to "
                "one another. Train this model on the examples themselves, without Packed."
            )
        batch = self._collator(rows)
        if "attention_mask" in batch and batch["attention_mask"].ndim == 2:
            del batch["attention_mask"]
        if not _has_the_rows_masks(batch, rows):
            name = getattr(self._collator, "__name__", type(self._collator).__name__)
            raise ValueError(
                f"The data_collator {name} replaces the labels or drops the position_ids of Packed rows, "
                "which keep their examples apart. Leave data_collator out: the rows need none."
            )
        return batch


def _has_the_rows_masks(batch: Mapping[str, Any], rows: list[Mapping[str, Any]]) -> bool:
    """Whether the batch has positions, and no loss where an example starts."""
    if "position_ids" not in batch:
        return False
    if "labels" not in rows[0] or "labels" not in batch:
        return True
    return bool((batch["labels"][batch["position_ids"] == 0] == NO_LOSS).all())


def check_examples_stay_apart(model: torch.nn.Module, batch: Mapping[str, Any]) -> None:
    """Refuses a model in which one example of a row changes the next. It scores two short batches."""
    # Flash attention takes another path for a batch of one row, so this has as many as will show that.
    rows = min(len(batch["input_ids"]), 2)
    position_ids = batch["position_ids"].new_tensor([[*range(_FIRST_TOKENS), *range(_SECOND_TOKENS)]] * rows)
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            logits = []
            for lowest in 0, _FIRST_TOKENS:
                tokens = [*range(lowest, lowest + _FIRST_TOKENS), *range(_SECOND_TOKENS)]
                input_ids = batch["input_ids"].new_tensor([tokens] * rows)
                logits.append(_logits(model(input_ids=input_ids, position_ids=position_ids)))
    finally:
        for module, was_training in modes:
            module.training = was_training
    moved = (logits[0] - logits[1]).abs()
    if moved[:, _FIRST_TOKENS:].mean() > _ROUNDING * moved[:, :_FIRST_TOKENS].mean():
        raise ValueError(
            "This model lets the examples in a Packed row attend to one another. Leave use_cache=False in "
            "TrainingArguments, and with flash attention pass a batch size of 1 and a longer row. If that is "
            "so already, the model cannot tell packed examples apart: train it without Packed."
        )


def _logits(output: Any) -> torch.Tensor:
    if isinstance(output, Mapping):
        return output["logits"].float()
    if isinstance(output, tuple):
        return output[0].float()
    return output.float()
