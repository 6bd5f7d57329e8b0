"""Collating samples, and choosing the model's arguments from the batch."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_torchsource._columns.layout import Layout, is_structured
from ray_torchsource._columns.tensors import as_array, as_tensor, is_image_class, is_numeric
from ray_torchsource._core.torch_compat.models import uncompiled
from ray_torchsource._core.tree import children, map_leaves, summary, take_rows
from ray_torchsource._scoring.running import argument_names


@dataclass(frozen=True)
class Batch:
    """`names` are those of a sequence's fields. Any other `value` is a mapping, or else one input."""

    value: Any
    rows: int
    names: tuple[str, ...] | None = None

    def fields(self) -> Mapping[str, Any] | None:
        if self.names is not None:
            return dict(zip(self.names, self.value, strict=True))
        return self.value if isinstance(self.value, Mapping) else None

    def slice(self, start: int, stop: int) -> "Batch":
        """Raises TypeError where the rows cannot be told apart."""
        stop = min(stop, self.rows)
        if self.names is None:
            return replace(self, value=take_rows(self.value, self.rows, start, stop), rows=stop - start)
        fields = [take_rows(field, self.rows, start, stop) for field in self.value]
        value = getattr(type(self.value), "_make", type(self.value))(fields)
        return replace(self, value=value, rows=stop - start)


@dataclass
class Collator:
    """The user's `collate_fn`, or ours."""

    function: Callable[[list[Any]], Any] | None
    column_names: Sequence[str] | None = None
    _list_is_fields: bool | None = None

    def __call__(self, samples: list[Any]) -> Batch:
        value = _collate_samples(samples) if self.function is None else self.function(list(samples))
        value = value if self.function is None else map_leaves(as_tensor, value)
        if isinstance(value, list) and self._list_is_fields is None:
            self._list_is_fields = self._lists_fields(samples, value)
        is_fields = isinstance(value, tuple) and not hasattr(value, "to")
        if not (is_fields or (isinstance(value, list) and self._list_is_fields)):
            return Batch(value, len(samples))
        given = self.column_names if len(self.column_names or ()) == len(value) else None
        return Batch(value, len(samples), Layout.of(value, True, given, None).names)

    def _lists_fields(self, samples: list[Any], value: list[Any]) -> bool:
        """A list of fields, unlike one of rows, is as long for any number of samples."""
        if self.function is None:
            return is_structured(samples[0]) and not _is_numbers(samples[0])
        if len(value) != len(samples):
            return True
        others = samples[:1] if len(samples) > 1 else samples * 2
        return len(self.function([copy.deepcopy(sample) for sample in others])) == len(value)


def _collate_samples(samples: list[Any]) -> Any:
    first = samples[0]
    if isinstance(first, tuple | list) and not _is_numbers(first):
        fields = [_collate(values) for values in zip(*samples, strict=True)]
        return getattr(type(first), "_make", list)(fields)
    return _collate(samples)


def _is_numbers(value: Any) -> bool:
    return type(value) is list and all(type(item) in (int, float) for item in value)


def _collate(values: Sequence[Any]) -> Any:
    """As torch's default, but a list of numbers is a row, and what cannot be stacked stays a list."""
    first = values[0]
    if any(value is None for value in values):
        return list(values)
    if not isinstance(first, tuple | list) and children(first) is not None:
        rows = [dict(children(value) or ()) for value in values]
        return {key: _collate([row.get(key) for row in rows]) for key in rows[0]}
    if is_image_class(type(first)) or (type(first) is np.ndarray and is_numeric(first.dtype)):
        values = [as_tensor(as_array(value)) for value in values]
    elif all(map(_is_numbers, values)):
        values = [torch.from_numpy(np.array(value)) for value in values]
    if isinstance(values[0], torch.Tensor):
        return torch.stack(list(values)) if len({v.shape for v in values}) == 1 else list(values)
    if isinstance(first, int | float | np.number | np.bool_):
        return torch.from_numpy(np.array(values))
    return list(values)


class Arguments(NamedTuple):
    """Which fields go into the model, and how. No `names` means the batch itself."""

    names: tuple[str, ...]
    way: str  # "position", "keyword" or "mapping"

    def call(self, model: Callable[..., Any], batch: Batch) -> Any:
        if not self.names:
            return model(batch.value)
        fields = batch.fields() or {}
        chosen = {name: fields[name] for name in self.names}
        if self.way == "position":
            return model(*chosen.values())
        return model(**chosen) if self.way == "keyword" else model(chosen)


def choose_arguments(model: torch.nn.Module, batch: Batch, inputs: Sequence[str] | None) -> Arguments:
    fields, named = batch.fields(), argument_names(model)
    if fields is None:
        return Arguments((), "position")
    if inputs == () and batch.names is not None:
        return Arguments(batch.names, "position")
    if inputs is not None:
        inputs = inputs or tuple(fields)
        if missing := [name for name in inputs if name not in fields]:
            raise ValueError(f"inputs names {missing}, but the batch has the fields {list(fields)}.")
        if named.issuperset(inputs):
            return Arguments(tuple(inputs), "keyword")
        fits = len(inputs) == 1 or len(_required(model)) >= len(inputs)
        return Arguments(tuple(inputs), "position" if fits else "mapping" if named else "keyword")
    if batch.names is not None:
        return Arguments(batch.names[:1], "position")
    known = tuple(name for name in fields if name in named)
    if known and set(_required(model)) <= set(known):
        return Arguments(known, "keyword")
    tensors = tuple(name for name, field in fields.items() if _has_tensor_rows(field))
    if len(fields) == 1 or (len(tensors) == 1 and not known):
        return Arguments(tensors or tuple(fields), "position")
    raise ValueError(
        f"It is unclear which of the batch's fields the model takes. The batch is {summary(fields)}, and "
        f"forward names {sorted(named)}. Name them, as in inputs={list(tensors or fields)[:1]}, or make the "
        "model's input with collate_fn."
    )


def _has_tensor_rows(field: Any) -> bool:
    if isinstance(field, list | tuple):
        return bool(field) and isinstance(field[0], torch.Tensor) and field[0].ndim > 0
    return isinstance(field, torch.Tensor) and field.ndim > 1


def _required(model: torch.nn.Module) -> list[str]:
    forward = uncompiled(model).forward
    if hasattr(forward, "schema"):  # TorchScript
        return [
            argument.name for argument in forward.schema.arguments[1:] if not argument.has_default_value()
        ]
    parameters = inspect.signature(forward).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
