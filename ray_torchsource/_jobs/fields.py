"""A sample's fields: finding them by name, and turning those that are stored into columns."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.column import encode_column
from ray_torchsource._columns.layout import Layout
from ray_torchsource._columns.stored import to_stored
from ray_torchsource._columns.tensors import KEEP_IMAGES
from ray_torchsource._reading.samples import Failure
from ray_torchsource._scoring.stacking import has_fields
from ray_torchsource._store.keys import KEY, Indices

_SCALARS = (int, float, str, np.number, np.bool_, os.PathLike)


class Fields(NamedTuple):
    """Each field's values, and which field a model gets if nothing says otherwise."""

    values: dict[str, Sequence[Any]]
    first_input: str | None

    def named(self, argument: str, name: str) -> Sequence[Any]:
        if name not in self.values:
            raise ValueError(
                f"{argument}={name!r} is no field of the samples, which have {list(self.values)}."
            )
        return self.values[name]

    def kept_by_default(self) -> list[str]:
        """Numbers and text. Which texts are too long is settled later, once for the whole folder."""
        return [
            name for name, values in self.values.items() if name != self.first_input and _is_small(values)
        ]


def fields_of(
    samples: Sequence[Any],
    indices: Indices,
    *,
    column_names: Sequence[str] | None,
    index_column: str | None,
    unpack: bool,
    lists_are_values: bool,
) -> Fields:
    """With `lists_are_values`, samples that are lists of unequal length, as of tokens, are one field."""
    first = next((sample for sample in samples if sample is not None), None)
    layout = Layout.of(first, unpack, column_names, index_column).with_keys_of(samples, index_column)
    try:
        values = dict(zip(layout.names, layout.split(samples, indices, unpack), strict=False))
    except Exception:
        if not (lists_are_values and layout.form == "positions" and isinstance(first, list)):
            raise
        values = {"item": samples}
    first_input = next(iter(values)) if layout.form in ("whole", "positions") else None
    if index_column:
        values[index_column] = indices.tolist()
    return Fields(values, first_input)


def misfits(samples: Sequence[Any]) -> dict[int, str]:
    """The rows whose samples have another form than most, such as a tuple that lacks a field, and why."""
    classes = set(map(type, samples))
    if len(classes) == 1 and (classes != {tuple} or len(set(map(len, samples))) == 1):
        return {}
    forms = {row: _form(s) for row, s in enumerate(samples) if not isinstance(s, Failure | None)}
    usual = max(Counter(forms.values()).items(), key=itemgetter(1), default=("", 0))[0]
    return {
        row: f"it is {form}, but most samples are {usual}" for row, form in forms.items() if form != usual
    }


def _form(sample: Any) -> str:
    if isinstance(sample, tuple | list) and has_fields(sample):
        return f"a sequence of {len(sample)} fields"
    return "a mapping" if isinstance(sample, Mapping) else "one value"


def without_a_value(samples: Sequence[Any], name: str) -> dict[int, str]:
    """The rows whose samples are mappings with nothing under this name, and why."""
    values = ((row, s.get(name, "")) for row, s in enumerate(samples) if isinstance(s, Mapping))
    missing = (row for row, value in values if value is None or (type(value) is float and value != value))
    return dict.fromkeys(missing, f"its key {name!r} is missing")


def repeat_their_keys(chunks: Sequence[Any], keys: pa.Array) -> bool:
    """Whether no chunk has anything but its sample's key in a field of that name."""
    for chunk, key in zip(chunks, keys.to_pylist(), strict=True):
        value = chunk.get(KEY, key) if isinstance(chunk, Mapping) else key
        if not (isinstance(value, _SCALARS) and value == key):
            return False
    return True


def table_of(fields: Mapping[str, Sequence[Any]], indices: Indices, *, keeps_images: bool) -> pa.Table:
    """Raises UnstorableError, with its index, for a sample that no column can hold."""
    before = KEEP_IMAGES.set(keeps_images)
    try:
        columns = {name: encode_column(name, _as_texts(values), indices) for name, values in fields.items()}
    finally:
        KEEP_IMAGES.reset(before)
    return table_with_rows({name: to_stored(column) for name, column in columns.items()}, len(indices))


def table_with_rows(columns: Mapping[str, Any], rows: int) -> pa.Table:
    """It has its rows even without a column."""
    return pa.table(columns) if columns else pa.table({"": pa.nulls(rows)}).select([])


def _is_small(values: Sequence[Any]) -> bool:
    classes = set(map(type, values)) - {type(None)}
    if not classes or any(issubclass(cls, _SCALARS) for cls in classes):
        return True
    first = next(value for value in values if value is not None)
    return isinstance(first, torch.Tensor | np.ndarray) and not first.ndim


def _as_texts(values: Sequence[Any]) -> Sequence[Any]:
    """Paths become text. Beside text, a NaN is how pandas says that one is missing."""
    classes = set(map(type, values))
    if any(issubclass(cls, os.PathLike) for cls in classes):
        values = [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]
        classes.add(str)
    if str in classes and any(issubclass(cls, float) for cls in classes):
        values = [None if isinstance(value, float) and value != value else value for value in values]
    if any(cls.__name__ in ("NAType", "NaTType") for cls in classes):
        values = [None if type(value).__name__ in ("NAType", "NaTType") else value for value in values]
    return values
