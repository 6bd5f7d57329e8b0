"""The adapter for a `SentenceTransformer`."""

from typing import Any

import torch

from ray_torchsource._core.checks import is_instance
from ray_torchsource._scoring import listed
from ray_torchsource._scoring.adapters.base import Calling
from ray_torchsource._scoring.adapters.module import Forward
from ray_torchsource._scoring.inputs import Batch


class Encode(Forward):
    """Calls `encode` on each batch's texts. Tokens from a `collate_fn` go to `forward`, as for any module."""

    collates = True
    _fields_taken = 1  # Of a sample.

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        return is_instance(model, "sentence_transformers", "SentenceTransformer")

    def __call__(self, batch: Batch) -> Any:
        if _is_tokenized(batch):
            return super().__call__(batch)
        return self._call_library(
            batch, batch_size=batch.rows, show_progress_bar=False, convert_to_tensor=True
        )

    def _call_library(self, batch: Batch, **options: Any) -> Any:
        return self.model.encode(listed.inputs_of(batch, self.input_names(batch)), **options)

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        if _is_tokenized(batch):
            return super().input_names(batch)
        if self.calling.inputs:
            return listed.check_has(batch, self.calling.inputs)
        names = listed.field_names(batch)
        if listed.is_positional(batch) or len(names) <= self._fields_taken:
            return names[: self._fields_taken]
        first = listed.rows_of(batch)[0]
        longest = sorted(names, key=lambda name: listed.characters(first[name], None))[-self._fields_taken :]
        raise ValueError(
            f"It is unclear which of the fields {list(names)} the {type(self.model).__name__} takes. Name "
            f"its text, as in inputs={[name for name in names if name in longest]}."
        )

    def sorts(self) -> bool:
        return True


def _is_tokenized(batch: Batch) -> bool:
    return isinstance((batch.fields() or {}).get("input_ids"), torch.Tensor)
