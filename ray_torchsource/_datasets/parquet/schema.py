"""The one schema that a dataset's files share."""

from collections.abc import Mapping, Sequence

import pyarrow as pa


class SharedSchema:
    """`arrow` has the columns that every file holds with one type.

    Arrow would fill the others with nulls, or cast them, in silence. Here they fail once they are asked for.
    """

    def __init__(self, schemas: Mapping[str, pa.Schema]) -> None:
        # Most files repeat a schema, so each is looked at once, under the name of its first file.
        distinct: dict[tuple[pa.Field, ...], str] = {}
        for path, schema in schemas.items():
            distinct.setdefault(tuple(schema), path)
        self._types = {path: {f.name: _plain(f.type) for f in fields} for fields, path in distinct.items()}
        self.names = list(dict.fromkeys(name for types in self._types.values() for name in types))
        self.faults: dict[str, str] = {}
        shared = []
        for name in self.names:
            try:
                shared.append(self._field(name))
            except ValueError as error:
                self.faults[name] = f"{error} Write the files alike, or pass `columns` without it."
        self.arrow = pa.schema(shared)

    def check(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.faults:
                raise ValueError(self.faults[name])
            if name not in self.names:
                path, types = next(iter(self._types.items()))
                raise ValueError(f"{path} has no column {name!r}. Choose from {list(types)}.")

    def _field(self, name: str) -> pa.Field:
        first = next(path for path, types in self._types.items() if name in types)
        shared = pa.schema([(name, self._types[first][name])])
        for path, types in self._types.items():
            if name not in types:
                raise ValueError(f"{path} has no column {name!r}, which {first} has.")
            try:
                shared = pa.unify_schemas([shared, pa.schema([(name, types[name])])])
            except pa.ArrowException:
                raise ValueError(
                    f"{path} holds column {name!r} as {types[name]}, but earlier files as {shared[0].type}."
                ) from None
        return shared[0]


def _plain(kind: pa.DataType) -> pa.DataType:
    """One name for types that differ only in layout, as text from different writers does."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.binary_view()):
        return pa.large_binary()
    return kind
