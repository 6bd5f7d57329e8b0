"""A batch as a list with one input for each row, for the libraries that make their own tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.stacking import Unstacked


def rows_of(batch: Batch) -> list[Any]:
    """The batch's samples, or the rows of what a `collate_fn` made of them."""
    if (fields := batch.fields()) is not None:
        return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
    return list(batch.value)


def field_names(batch: Batch) -> tuple[str, ...]:
    """Those of the batch's first row. Empty if a row is one value."""
    if (fields := batch.fields()) is not None:
        return tuple(fields)
    if isinstance(batch.value, Unstacked) and isinstance(batch.value[0], Mapping):
        return tuple(batch.value[0])
    return batch.sample_names or ()


def is_positional(batch: Batch) -> bool:
    """Whether its rows are tuples, whose first fields are a model's inputs by default."""
    return batch.names is not None or batch.sample_names is not None


def check_has(batch: Batch, inputs: Sequence[str]) -> tuple[str, ...]:
    """Refuses the user's `inputs` if one is no field."""
    names = field_names(batch)
    if missing := [name for name in inputs if name not in names]:
        raise ValueError(f"inputs names {missing}, but the samples have the fields {list(names)}.")
    return tuple(inputs)


def values_of(batch: Batch, names: Sequence[str]) -> list[dict[str, Any]]:
    """These fields of each row. One that is empty makes its sample a bad one."""
    chosen = []
    for row in rows_of(batch):
        fields = row if isinstance(row, Mapping) else dict(zip(field_names(batch), row, strict=True))
        if empty := [name for name in names if fields.get(name) is None]:
            raise ValueError(f"its field {empty[0]!r} is empty")
        chosen.append({name: fields[name] for name in names})
    return chosen


def inputs_of(batch: Batch, names: Sequence[str]) -> list[Any]:
    """For each row: the one field with this name, a dict of the several, or without names the whole row."""
    if not names:
        return rows_of(batch)
    chosen = values_of(batch, names)
    return [row[names[0]] for row in chosen] if len(names) == 1 else chosen


def characters(sample: Any, inputs: Sequence[str] | None) -> int:
    """The length of a sample's text, by which such a library sorts."""
    if isinstance(sample, str):
        return len(sample)
    if isinstance(sample, Mapping):
        return sum(characters(sample.get(name), None) for name in inputs or sample)
    if isinstance(sample, tuple | list):
        return sum(len(field) for field in sample if isinstance(field, str))
    return 0
