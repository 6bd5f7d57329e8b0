"""How each kind of model is called on a batch. No library is imported that the user has not."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import nn

from ray_torchsource._core.torch_compat.models import uncompiled
from ray_torchsource._scoring.inputs import Arguments, Batch, choose_arguments
from ray_torchsource._scoring.running import argument_names

ATTENTION_MASK = "attention_mask"
_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class Adapter(Protocol):
    """One kind of model. To add a kind, write one of these and list it in `_ADAPTERS`."""

    def __init__(self, module: Any, inputs: Sequence[str] | None) -> None:
        """`inputs` is the user's argument of that name."""

    @staticmethod
    def takes(module: nn.Module) -> bool:
        """Whether the model is of this kind."""

    def takes_mask(self) -> bool:
        """Whether the model is sure to get a batch's attention mask, so that padding changes no row."""

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        """The fields that are the model's inputs. Empty if it gets the whole batch."""

    def __call__(self, batch: Batch) -> Any:
        """The model's output."""


class Forward:
    """Any module, which gets the fields that its `forward` asks for."""

    def __init__(self, module: nn.Module, inputs: Sequence[str] | None) -> None:
        self._module = module
        self._inputs = inputs
        self._arguments: Arguments | None = None

    @staticmethod
    def takes(module: nn.Module) -> bool:
        return True

    def takes_mask(self) -> bool:
        return ATTENTION_MASK in (self._inputs or argument_names(self._module))

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        return self._chosen(batch).names

    def __call__(self, batch: Batch) -> Any:
        return self._chosen(batch).call(self._module, batch)

    def _chosen(self, batch: Batch) -> Arguments:
        if self._arguments is None:
            self._arguments = choose_arguments(self._module, batch, self._inputs)
        return self._arguments


class PredictStep:
    """A `LightningModule` with a `predict_step` of its own, called as `Trainer.predict` calls it."""

    def __init__(self, module: Any, inputs: Sequence[str] | None) -> None:
        self._module: Any = uncompiled(module)
        self._inputs = tuple(inputs or ())
        self._has_started = False
        step: Any = self._module.predict_step
        parameters = inspect.signature(step).parameters.values()
        self._takes_number = len(parameters) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)

    @staticmethod
    def takes(module: nn.Module) -> bool:
        cls: Any = type(uncompiled(module))
        bases = [sys.modules[name].LightningModule for name in _LIGHTNING_PACKAGES if name in sys.modules]
        return any(issubclass(cls, base) and cls.predict_step is not base.predict_step for base in bases)

    def takes_mask(self) -> bool:
        return ATTENTION_MASK in self._inputs

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        fields = batch.fields() or {}
        if missing := [name for name in self._inputs if name not in fields]:
            raise ValueError(f"inputs names {missing}, but the batch has the fields {list(fields)}.")
        return self._inputs

    def __call__(self, batch: Batch) -> Any:
        module = self._module
        if not self._has_started:
            _call_hook(module.on_predict_start)
            _call_hook(module.on_predict_epoch_start)
            self._has_started = True
        value = module.on_before_batch_transfer(self._given(batch), 0)
        value = module.on_after_batch_transfer(value, 0)
        _call_hook(module.on_predict_batch_start, value, batch.number)
        output = (
            module.predict_step(value, batch.number) if self._takes_number else module.predict_step(value)
        )
        _call_hook(module.on_predict_batch_end, output, value, batch.number)
        return output

    def _given(self, batch: Batch) -> Any:
        fields = batch.fields()
        if fields is None or not self._inputs:
            return batch.value
        if len(self._inputs) == 1:
            return fields[self._inputs[0]]
        return {name: fields[name] for name in self._inputs}


def _call_hook(hook: Callable[..., Any], *arguments: Any) -> None:
    """One that only talks to the `Trainer` has nothing to do here."""
    try:
        hook(*arguments)
    except RuntimeError as error:
        if "is not attached to a `Trainer`" not in str(error):
            raise


def set_up(module: nn.Module) -> None:
    """Call it before the model is moved, since Lightning's `setup` may add layers."""
    if PredictStep.takes(module):
        lightning_module: Any = uncompiled(module)
        _call_hook(lightning_module.setup, "predict")


_ADAPTERS: tuple[type[Adapter], ...] = (PredictStep, Forward)  # The first that takes a model calls it.


def adapter_for(module: nn.Module, inputs: Sequence[str] | None) -> Adapter:
    kind = next(kind for kind in _ADAPTERS if kind.takes(module))
    return kind(module, inputs)
