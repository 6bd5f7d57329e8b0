"""The adapter for a `LightningModule` with a `predict_step` of its own."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ray_torchsource._core.torch_compat.models import uncompiled
from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.adapters.module import Forward
from ray_torchsource._scoring.inputs import ATTENTION_MASK, Batch

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class PredictStep(Forward):
    """Calls the module and its hooks as `Trainer.predict` does."""

    _takes_number: bool | None = None  # Whether `predict_step` takes `batch_idx`. None until the first batch.

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        if not Forward.takes(model, calling):
            return False
        cls: Any = type(uncompiled(model))
        bases = [sys.modules[name].LightningModule for name in _PACKAGES if name in sys.modules]
        return any(issubclass(cls, base) and cls.predict_step is not base.predict_step for base in bases)

    def __call__(self, batch: Batch) -> Any:
        module: Any = uncompiled(self._faster)
        if self._takes_number is None:
            _call_hook(module.on_predict_start)
            _call_hook(module.on_predict_epoch_start)
            parameters = inspect.signature(module.predict_step).parameters.values()
            self._takes_number = len(parameters) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
        value = module.on_before_batch_transfer(batch.selected(self.calling.inputs), 0)
        value = module.on_after_batch_transfer(value, 0)
        _call_hook(module.on_predict_batch_start, value, batch.number)
        output = (
            module.predict_step(value, batch.number) if self._takes_number else module.predict_step(value)
        )
        _call_hook(module.on_predict_batch_end, output, value, batch.number)
        return output

    def opened(self) -> AbstractContextManager[None]:  # type: ignore[override]
        module: Any = uncompiled(self.model)
        _call_hook(module.setup, "predict")  # Before the model is moved, since it may add layers.
        return super().opened()

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        return Adapter.input_names(self, batch)

    def takes_mask(self) -> bool:
        return ATTENTION_MASK in (self.calling.inputs or ())


def _call_hook(hook: Callable[..., Any], *arguments: Any) -> None:
    """One that only talks to the `Trainer` has nothing to do here."""
    try:
        hook(*arguments)
    except RuntimeError as error:
        if "is not attached to a `Trainer`" not in str(error):
            raise
