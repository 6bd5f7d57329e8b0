"""The adapter for sentence-transformers' `CrossEncoder`."""

from typing import Any

from ray_torchsource._core.checks import is_instance
from ray_torchsource._scoring import listed
from ray_torchsource._scoring.adapters.base import Calling
from ray_torchsource._scoring.adapters.sentence_transformer import Encode
from ray_torchsource._scoring.inputs import Batch


class ScorePairs(Encode):
    """Calls `predict` on each batch's pairs of texts."""

    _fields_taken = 2

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        return is_instance(model, "sentence_transformers", "CrossEncoder")

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        names = super().input_names(batch)
        if names and not (self.calling.inputs or listed.is_positional(batch) or "input_ids" in names):
            # Nothing says which of a dict's fields is the query, and the order changes the score.
            raise ValueError(f"Name the query and the document in that order, as in inputs={list(names)}.")
        return names

    def _call_library(self, batch: Batch, **options: Any) -> Any:
        names = self.input_names(batch)
        pairs = listed.inputs_of(batch, names)
        if len(names) > 1:
            pairs = [tuple(row.values()) for row in pairs]
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise ValueError(
                'A CrossEncoder takes a pair of texts. Pass pairs, or inputs=["query", "document"].'
            )
        return self.model.predict(pairs, **options)
