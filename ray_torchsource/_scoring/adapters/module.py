"""The adapter for any `torch.nn.Module`."""

import contextlib
import enum
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ray_torchsource._core.errors import is_out_of_memory
from ray_torchsource._core.tree import leaves, map_leaves
from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.borrowing import borrowed
from ray_torchsource._scoring.inputs import (
    ATTENTION_MASK,
    Arguments,
    Batch,
    argument_names,
    as_matrix,
    choose_arguments,
)
from ray_torchsource._scoring.reentrancy import stays_as_it_is


class _Form(enum.Enum):
    """How a module gets the fields that `inputs` names."""

    AS_THEY_ARE = "as they are"
    NARROWED = "in the type of the weights"
    MATRIX = "as one matrix"


def _is_float64(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float64


def _refusal(errors: dict[_Form, Exception]) -> Exception:
    """The module's own error if it was the same in each form, and else one that tells of them all."""
    first = errors[_Form.AS_THEY_ARE]
    if len(set(map(str, errors.values()))) == 1:
        return first
    tries = [f"{form.value} ({type(error).__name__}: {error})" for form, error in errors.items()]
    refusal = ValueError(f"The model refused its inputs {', and '.join(tries)}")
    refusal.__cause__ = first
    return refusal


class Forward(Adapter):
    """A module, which gets the fields that its `forward` asks for.

    The fields that `inputs` names may be a table's columns, whose numbers have 64 bits. The module first gets
    them as they are, since it may need that. If it raises, it gets them in the type of its weights, and then
    as one matrix. The first form that it answers is kept.
    """

    _arguments: Arguments | None = None  # The first batch decides them.
    _form: _Form | None = None

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        return isinstance(model, nn.Module)

    def __call__(self, batch: Batch) -> Any:
        if self._form is not None:
            return self._forward(batch, self._form)
        errors: dict[_Form, Exception] = {}
        for form in self._forms(batch):
            try:
                output = self._forward(batch, form)
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                errors[form] = error
            else:
                self._form = form
                return output
        raise _refusal(errors)

    def _forms(self, batch: Batch) -> list[_Form]:
        """Those that are worth a try, in order."""
        forms = [_Form.AS_THEY_ARE]
        if not self.calling.inputs or self.calling.dtype:
            return forms
        fields = list(leaves(batch.selected(self.calling.inputs)))
        if any(map(_is_float64, fields)) and self._weights_type() != torch.float64:
            forms.append(_Form.NARROWED)
        if self._chosen(batch).way == "mapping":
            forms.append(_Form.MATRIX)
        return forms

    def _forward(self, batch: Batch, form: _Form) -> Any:
        arguments = self._chosen(batch)
        if form is _Form.MATRIX:
            return self._faster(as_matrix(batch.selected(arguments.names), self._weights_type()))
        if form is _Form.NARROWED:
            batch = replace(batch, value=map_leaves(self._narrowed, batch.value))
        return arguments.call(self._faster, batch)

    def _narrowed(self, leaf: Any) -> Any:
        return leaf.to(self._weights_type()) if _is_float64(leaf) else leaf

    def _weights_type(self) -> torch.dtype:
        types = (weight.dtype for weight in self.model.parameters() if weight.is_floating_point())
        return next(types, torch.float32)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with borrowed(self.model, self.calling.device) as self.device:
            self._faster = self.backend.faster(self.model, self.is_fixed)
            yield

    def is_fixed(self) -> bool:
        """Whether neither a call of the open model nor `postprocess` can change it."""
        if type(self) is not Forward:  # It calls more than `forward`.
            return False
        return stays_as_it_is(self.model, self.calling.postprocess)

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        return self._chosen(batch).names

    def takes_mask(self) -> bool:
        return ATTENTION_MASK in (self.calling.inputs or argument_names(self.model))

    def _chosen(self, batch: Batch) -> Arguments:
        if self._arguments is None:
            self._arguments = choose_arguments(self.model, batch, self.calling.inputs)
        return self._arguments
