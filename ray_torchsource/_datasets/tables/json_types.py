"""The type of a column of JSON values: one that gives each of them back as it was written."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from ray_torchsource._columns.pickling import pickle_values
from ray_torchsource._columns.types import PICKLED

MAX_DEPTH = 32
_EXACT_INTEGERS = 2**53


class JsonValues:
    """What a column, or one place inside its values, has held so far."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._classes: set[type] = set()
        self._least = 0
        self._most = 0
        self._items: JsonValues | None = None
        self._fields: dict[str, JsonValues] | None = None
        self._is_irregular = False

    def add(self, values: Sequence[Any]) -> None:
        """Takes note of more values."""
        classes = set(map(type, values))
        self._classes |= classes - {type(None)}
        if classes & {list, dict} and self._depth == MAX_DEPTH:
            raise ValueError(f"its values are nested over the limit of {MAX_DEPTH} levels. Flatten them.")
        notes: dict[type, Callable[[Sequence[Any]], None]] = {
            int: self._add_integers,
            str: self._add_texts,
            list: self._add_lists,
            dict: self._add_objects,
        }
        for cls in classes & notes.keys():
            notes[cls](values if len(classes) == 1 else [value for value in values if type(value) is cls])

    def _add_integers(self, integers: Sequence[int]) -> None:
        self._least = min(self._least, min(integers))
        self._most = max(self._most, max(integers))

    def _add_texts(self, texts: Sequence[str]) -> None:
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:  # Half of a surrogate pair, which Arrow's text cannot hold.
            self._is_irregular = True

    def _add_lists(self, lists: Sequence[list[Any]]) -> None:
        self._items = self._items or JsonValues(self._depth + 1)
        self._items.add(list(chain.from_iterable(lists)))

    def _add_objects(self, objects: Sequence[dict[str, Any]]) -> None:
        if self._fields is None:
            self._fields = {name: JsonValues(self._depth + 1) for name in objects[0]}
            self._add_texts(list(self._fields))
        names = self._fields.keys()
        if names and all(value.keys() == names for value in objects):
            for name, field in self._fields.items():
                field.add([value[name] for value in objects])
        else:  # A struct would give each object the others' fields.
            self._is_irregular = True
            inside = list(chain.from_iterable(map(dict.values, objects)))
            JsonValues(self._depth + 1).add(inside)  # For the limit on nesting.

    @property
    def arrow_type(self) -> pa.DataType:
        """The type for all values. They are pickled if none of Arrow's keeps them as they are."""
        try:
            return self._plain_type()
        except TypeError:
            return PICKLED

    def _plain_type(self) -> pa.DataType:
        classes = self._classes
        if self._is_irregular:
            raise TypeError
        if not classes:
            return pa.null()
        if classes == {bool}:
            return pa.bool_()
        if classes == {str}:
            return pa.large_string()
        if classes == {int} and self._least >= -(2**63) and self._most < 2**63:
            return pa.int64()
        # JavaScript writes 1.0 as 1.
        if classes <= {int, float} and max(-self._least, self._most) <= _EXACT_INTEGERS:
            return pa.float64()
        if classes == {list} and self._items:
            return pa.list_(self._items._plain_type())
        if classes == {dict} and self._fields:
            return pa.struct({name: field._plain_type() for name, field in self._fields.items()})
        raise TypeError


def typed_values(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """JSON values as a column of the type that `JsonValues` gave."""
    return pickle_values(values) if kind == PICKLED else pa.array(values, kind)
