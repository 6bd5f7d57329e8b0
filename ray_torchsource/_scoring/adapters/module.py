"""The adapter for any `torch.nn.Module`."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ray_torchsource._core.tree import map_leaves
from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.borrowing import borrowed
from ray_torchsource._scoring.channels_last import with_channels_last
from ray_torchsource._scoring.inputs import (
    ATTENTION_MASK,
    Arguments,
    Batch,
    argument_names,
    as_matrix,
    choose_arguments,
)


class Forward(Adapter):
    """A module, which gets the fields that its `forward` asks for.

    The fields that `inputs` names may be a table's columns, whose numbers have 64 bits. The module first gets
    them as they are, since it may need that. If it refuses a dict of them, it gets them as one matrix. If it
    refuses float64, it gets the type of its weights. Its first answer settles both.
    """

    _arguments: Arguments | None = None  # The first batch decides them.
    _has_answered = False
    _takes_matrix = False
    _floats: torch.dtype | None = None  # What float64 is cast to.

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        return isinstance(model, nn.Module)

    def __call__(self, batch: Batch) -> Any:
        while True:
            try:
                output = self._forward(batch)
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                if self._has_answered or not self._adapt_to(error, batch):
                    raise
            else:
                self._has_answered = True
                return output

    def _forward(self, batch: Batch) -> Any:
        arguments = self._chosen(batch)
        if self._takes_matrix:
            return self._faster(as_matrix(batch.selected(arguments.names), self._floats))
        if self._floats is not None:
            batch = replace(batch, value=map_leaves(self._narrowed, batch.value))
        return arguments.call(self._faster, batch)

    def _narrowed(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float64:
            return leaf.to(self._floats)
        return leaf

    def _adapt_to(self, error: Exception, batch: Batch) -> bool:
        """Changes the form of the inputs if the error is about that, and says whether it has."""
        if not self.calling.inputs or self.calling.dtype or self._takes_matrix:
            return False
        if self._chosen(batch).way == "mapping" and re.search(r"\bdict\b", str(error)):
            self._takes_matrix = True
        elif self._floats is not None or not re.search("double|float64", str(error), re.IGNORECASE):
            return False
        weights = (weight.dtype for weight in self.model.parameters() if weight.is_floating_point())
        self._floats = next(weights, torch.float32)
        return True

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with borrowed(self.model, self.calling.device) as self.device:
            self._faster = with_channels_last(self.model, autocast=bool(self.calling.autocast))
            yield

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        return self._chosen(batch).names

    def takes_mask(self) -> bool:
        return ATTENTION_MASK in (self.calling.inputs or argument_names(self.model))

    def _chosen(self, batch: Batch) -> Arguments:
        if self._arguments is None:
            self._arguments = choose_arguments(self.model, batch, self.calling.inputs)
        return self._arguments
