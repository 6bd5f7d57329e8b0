"""The adapter for a function of one batch."""

from typing import Any

from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.signatures import BOTH_FORMS, name_of, takes_one_argument


class Function(Adapter):
    """Any callable that needs one argument. It gets each batch where that was made."""

    moves_batches = False
    _has_answered = False

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        return takes_one_argument(model)

    def __call__(self, batch: Batch) -> Any:
        try:
            output = self.model(batch.selected(self.calling.inputs))
        except Exception as error:
            if not self._has_answered:
                error.add_note(f"{self._guess()}. {BOTH_FORMS}")
            raise
        if callable(output):
            raise TypeError(f"{self._guess()}, but it returned a {type(output).__name__}. {BOTH_FORMS}")
        self._has_answered = True
        return output

    def _guess(self) -> str:
        return f"{name_of(self.model)} needs one argument, so it was called with a batch"
