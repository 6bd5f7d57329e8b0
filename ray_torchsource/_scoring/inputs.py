"""A batch, and the choice of the model's arguments from it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ray_torchsource._core.torch_compat.models import exported_by_position, uncompiled
from ray_torchsource._core.tree import summary

ATTENTION_MASK = "attention_mask"


@dataclass(frozen=True)
class Batch:
    """What a collator made of some samples.

    Args:
        value: A sequence of fields, a mapping of them, or else one input.
        rows: How many samples it was made of.
        names: Those of a sequence's fields.
        number: Which batch of a plain loop its first sample is in.
        samples: The sample of each row, if `call` or `postprocess` asks for them.
        sample_names: Those of each sample's fields, where the value is a list of tuples.
        output: The model's, if a replica has called it already.
    """

    value: Any
    rows: int
    names: tuple[str, ...] | None = None
    number: int = 0
    samples: list[Any] | None = None
    sample_names: tuple[str, ...] | None = None
    output: Any = None

    def fields(self) -> Mapping[str, Any] | None:
        if self.names is not None:
            return dict(zip(self.names, self.value, strict=True))
        return self.value if isinstance(self.value, Mapping) else None

    def selected(self, inputs: Sequence[str] | None) -> Any:
        """The one field that `inputs` names, or a dict of the several. Without `inputs`, the whole batch."""
        fields = self.fields()
        if fields is None or not inputs:
            return self.value
        if len(inputs) == 1:
            return fields[inputs[0]]
        return {name: fields[name] for name in inputs}

    def check_has(self, inputs: Sequence[str]) -> None:
        """Refuses the user's `inputs` if one is no field."""
        fields = self.fields() or {}
        if missing := [name for name in inputs if name not in fields]:
            raise ValueError(f"inputs names {missing}, but the batch has the fields {list(fields)}.")


class Arguments(NamedTuple):
    """Which fields go into the model, and how. No `names` means the batch itself."""

    names: tuple[str, ...]
    way: str  # "position", "keyword" or "mapping"
    positional: tuple[str, ...] = ()  # Keywords that an exported program takes only by position.

    def call(self, model: Callable[..., Any], batch: Batch) -> Any:
        if not self.names:
            return model(batch.value)
        fields = batch.fields() or {}
        chosen = {name: fields[name] for name in self.names}
        if self.way == "position":
            return model(*chosen.values())
        if self.way == "mapping":
            return model(chosen)
        first = [chosen.pop(name) for name in self.positional if name in chosen]
        return model(*first, **chosen)


def choose_arguments(model: torch.nn.Module, batch: Batch, inputs: Sequence[str] | None) -> Arguments:
    fields = batch.fields()
    named = argument_names(model)
    if fields is None:
        return Arguments((), "position")
    if inputs is not None:
        batch.check_has(inputs)
        if named.issuperset(inputs):
            return Arguments(tuple(inputs), "keyword", _only_by_position(model))
        if len(inputs) == 1 or len(_required(model)) >= len(inputs):
            return Arguments(tuple(inputs), "position")
        return Arguments(tuple(inputs), "mapping" if named else "keyword")
    if batch.names is not None:
        return Arguments(batch.names[:1], "position")
    known = tuple(name for name in fields if name in named)
    if known and set(_required(model)) <= set(known):
        return Arguments(known, "keyword", _only_by_position(model))
    if (name := sole_input(fields)) is not None and (len(fields) == 1 or not known):
        return Arguments((name,), "position")
    tensors = [name for name, field in fields.items() if _has_tensor_rows(field)]
    raise ValueError(
        f"It is unclear which of the batch's fields the model takes. The batch is {summary(fields)}, and "
        f"forward names {sorted(named)}. Name them, as in inputs={list(tensors or fields)[:1]}, or make the "
        "model's input with collate_fn."
    )


def _only_by_position(model: torch.nn.Module) -> tuple[str, ...]:
    count = exported_by_position(model)
    return tuple(_required(model)[:count]) if count else ()


def sole_input(fields: Mapping[str, Any]) -> str | None:
    """The only field, or else the only one with a tensor in each row."""
    names = [name for name, field in fields.items() if len(fields) == 1 or _has_tensor_rows(field)]
    return names[0] if len(names) == 1 else None


def as_matrix(columns: Mapping[str, Any], dtype: torch.dtype | None) -> torch.Tensor:
    """Fields with one number in each row, side by side."""
    for name, column in columns.items():
        if not (isinstance(column, torch.Tensor) and column.ndim == 1):
            raise ValueError(
                f"The inputs {list(columns)} go to the model as one matrix, but {name!r} is empty or is not "
                "one number"
            )
    return torch.stack([column.to(dtype or column.dtype) for column in columns.values()], dim=1)


def _has_tensor_rows(field: Any) -> bool:
    if isinstance(field, list | tuple):
        return any(isinstance(row, torch.Tensor) and row.ndim > 0 for row in field)
    return isinstance(field, torch.Tensor) and field.ndim > 1


def argument_names(model: torch.nn.Module) -> frozenset[str]:
    """The names under which the model's `forward` takes keyword arguments."""
    # torch.compile's wrapper takes (*args, **kwargs), and passes them on.
    forward = getattr(uncompiled(model), "forward", None)
    if forward is None:  # TorchScript, with other methods alone.
        return frozenset()
    if hasattr(forward, "schema"):  # TorchScript
        return frozenset(argument.name for argument in forward.schema.arguments[1:])
    parameters = inspect.signature(forward).parameters.values()
    return frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))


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
