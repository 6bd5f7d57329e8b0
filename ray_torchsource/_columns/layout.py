"""How samples map to columns."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.types import PickledType, is_known, type_name
from ray_torchsource._core.errors import SampleError

Indices = Sequence[int] | np.ndarray
Form = Literal["whole", "positions", "keys", "attributes"]


class Carry(enum.Flag):
    """A false value for `unpack`, with which each sample stays the very object that it was."""

    AS_THEY_ARE = 0


def is_structured(sample: Any) -> bool:
    """Whether the sample is a mapping, tuple, list, named tuple or dataclass."""
    return _form(type(sample)) != "whole"


def _form(cls: type) -> Form:
    if issubclass(cls, Mapping):
        return "keys"
    if dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return "attributes"
    return "positions" if issubclass(cls, tuple | list) else "whole"


def _keys(sample: Any) -> tuple[Any, ...]:
    form = _form(type(sample))
    if form == "attributes":
        if dataclasses.is_dataclass(sample):
            return tuple(field.name for field in dataclasses.fields(sample))
        return sample._fields
    if form == "positions":
        return tuple(range(len(sample)))
    return tuple(sample) if form == "keys" else ()


def _in_words(form: Form, keys: tuple[Any, ...]) -> str:
    if form == "positions":
        return f"{len(keys)} fields"
    return "a single value" if form == "whole" else f"the {form} {list(keys)}"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How samples map to columns, and each column's type as far as it is known.

    `names` holds a name for each of a sample's fields, and then the index column's, if there is one.
    """

    names: tuple[str, ...]
    form: Form
    keys: tuple[Any, ...]
    types: tuple[pa.DataType, ...] = dataclasses.field(hash=False)

    @classmethod
    def of(cls, sample: Any, unpack: bool, column_names: Sequence[str] | None, index: str | None) -> "Layout":
        form: Form = _form(type(sample)) if unpack else "whole"
        keys = _keys(sample) if unpack else ()
        names = _names(form, keys, column_names)
        if index in names:
            raise ValueError(
                f"index_column={index!r} collides with a column of the samples, which has {list(names)}. "
                "Choose another name."
            )
        names += () if index is None else (index,)
        return cls(names, form, keys, (pa.null(),) * len(names))

    def descriptions(self) -> dict[str, str]:
        """Each column's type in words, for people."""
        return {
            name: "only nulls so far" if pa.types.is_null(type_) else type_name(type_)
            for name, type_ in zip(self.names, self.types, strict=True)
        }

    def signatures(self) -> dict[str, str | None]:
        """Each column's type in words, equal wherever two columns can be joined.

        None stands for a type that is not fully known, and for a pickled column, which can hold anything.
        """
        return {
            name: type_name(type_, loosely=True)
            if is_known(type_) and not isinstance(type_, PickledType)
            else None
            for name, type_ in zip(self.names, self.types, strict=True)
        }

    def split(self, samples: Sequence[Any], indices: Indices, unpack: bool) -> list[Sequence[Any]]:
        """The values of each field. Raises SampleError for a sample that has a field too many."""
        if not unpack:
            return [samples]
        classes = set(map(type, samples))
        if set(map(_form, classes)) == {self.form}:
            try:
                return self._fields(samples, classes)
            except (KeyError, ValueError):
                pass
        for sample, index in zip(samples, indices, strict=True):
            self.check(sample, index)
        if self.form == "keys":
            # A defaultdict would invent a missing key.
            return [[sample[key] if key in sample else None for sample in samples] for key in self.keys]  # noqa: SIM401
        return self._fields(samples, classes)

    def with_keys_of(self, samples: Sequence[Any], index: str | None) -> "Layout":
        """With a column for each key that only some of the mappings have."""
        if self.form != "keys":
            return self
        known, count = set(self.keys), len(self.keys)
        new = [key for s in samples if isinstance(s, Mapping) for key in s if key not in known]
        if not new:
            return self
        wider = Layout.of(dict.fromkeys([*self.keys, *new]), True, None, index)
        types = *self.types[:count], *wider.types[count : len(wider.keys)], *self.types[count:]
        return dataclasses.replace(wider, types=types)

    def check(self, sample: Any, index: int) -> None:
        form, keys = _form(type(sample)), _keys(sample)
        if form == self.form == "keys":
            if new := [key for key in keys if key not in self.keys]:
                raise SampleError(
                    f"sample {index} has the keys {new}, which the first samples lack, and so there is no "
                    f"column for them beside {list(self.keys)}. Give the first sample every key, with None "
                    "where it has no value.",
                    int(index),
                )
        elif form != self.form or set(keys) != set(self.keys):
            found = "is None" if sample is None else f"has {_in_words(form, keys)}"
            raise SampleError(
                f"sample {index} {found}, but other samples have {_in_words(self.form, self.keys)}. Return "
                "the same fields for every sample, or pass unpack=False to keep each whole in one column.",
                int(index),
            )

    def _fields(self, samples: Sequence[Any], classes: set[type]) -> list[Sequence[Any]]:
        if self.form == "whole":
            return [samples]
        if self.form == "positions":
            if len(samples[0]) != len(self.keys):
                raise ValueError("The samples differ in their fields.")
            return list(zip(*samples, strict=True))
        if self.form == "attributes":
            alike = len(classes) == 1 and set(_keys(samples[0])) == set(self.keys)
            alike = alike or set(map(frozenset, map(_keys, samples))) == {frozenset(self.keys)}
        elif self.form == "keys" and classes != {dict}:  # A defaultdict would invent a missing key.
            alike = set(map(frozenset, samples)) == {frozenset(self.keys)}
        else:
            alike = set(map(len, samples)) == {len(self.keys)}
        if not alike:
            raise ValueError("The samples differ in their fields.")
        getter: Any = attrgetter if self.form == "attributes" else itemgetter
        return [list(map(getter(key), samples)) for key in self.keys]


def _names(form: Form, keys: tuple[Any, ...], column_names: Sequence[str] | None) -> tuple[str, ...]:
    if form == "whole":
        names: tuple[str, ...] = ("item",)
    else:
        names = tuple(f"item_{key}" if form == "positions" else str(key) for key in keys)
    if not names:
        raise ValueError(
            "The samples have no fields, so they give no columns. Pass unpack=False to keep them."
        )
    if column_names is not None:
        if form == "keys":
            raise ValueError(
                f"column_names={list(column_names)} names the fields of tuples, but the samples are mappings "
                f"with the keys {list(keys)}. Leave it out, and use Dataset.rename_columns."
            )
        if len(column_names) != len(names):
            raise ValueError(
                f"column_names={list(column_names)} has {len(column_names)} names, but each sample has "
                f"{_in_words(form, keys)}. Give one name for each column."
            )
        names = tuple(column_names)
    if len(set(names)) < len(names):
        raise ValueError(f"The column names {list(names)} repeat. Give each column a name of its own.")
    return names
