"""The columns that a `metadata.csv` or `metadata.jsonl` gives to the files beside and below it."""

import logging
import posixpath
import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.decode import decode
from ray_torchsource._datasets.files.file import File, fetch_many
from ray_torchsource._datasets.files.listing import FileList
from ray_torchsource._datasets.keyed import Indices
from ray_torchsource._datasets.tables import read_table

logger = logging.getLogger(__name__)

_FILE_NAME = re.compile(r"file[ _-]name", re.IGNORECASE)
_HEAD_BYTES = 2**16
_NO_ROW = -1


class Metadata:
    """A row for each listed file. A file that no table names has None in every column.

    Attributes:
        names: The columns, without `file_name`.
    """

    def __init__(self, columns: dict[str, pa.Array]) -> None:
        self.names = list(columns)
        self._columns = columns

    def row(self, index: int) -> dict[str, Any]:
        index = int(index)
        return {name: decode(column[index:][:1])[0] for name, column in self._columns.items()}

    def texts(self, indices: Indices) -> list[str]:
        """Each of these rows as text for its file's stamp, whatever the order of the columns."""
        names = sorted(self.names)
        columns = [decode(self._columns[name].take(indices)) for name in names]
        return [ascii(list(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]


def find_metadata(files: FileList) -> Metadata | None:
    """Reads the tables that were listed with the files. None if they add no column."""
    tables: dict[File, pa.Table] = {}
    named: list[tuple[File, str]] = []  # For each row of all tables: its table, and the path that it names.
    for file, table in zip(files.tables, fetch_many(_read, files.tables), strict=True):
        if isinstance(table, Exception):
            raise table
        column = next(filter(_FILE_NAME.fullmatch, table.column_names), None)
        if column is None:
            logger.warning("%s is left out, since it has no column called file_name.", file)
            continue
        tables[file] = table.drop_columns(column)
        named += [(file, _path_of(name, file)) for name in decode(table[column].combine_chunks())]
    columns = _joined(tables)
    if not columns:
        return None

    rows = _rows_of(files, named, Metadata(columns))
    has_none = rows == _NO_ROW
    if has_none.any():
        logger.warning(
            "%d files such as %s have no row of metadata, so their columns are None. A file_name is the "
            "file's path from the table's own folder, with its ending.",
            has_none.sum(),
            files[int(has_none.argmax())],
        )
    return Metadata({name: column.take(pa.array(rows, mask=has_none)) for name, column in columns.items()})


def _read(file: File) -> pa.Table:
    assert file.store is not None
    try:
        return read_table(file.store.filesystem, file.path)
    except ValueError:
        head = file.read_range(0, _HEAD_BYTES).replace(b"\0", b"")
        if _FILE_NAME.search(head.decode("latin-1")):
            raise
        return pa.table({})  # Another program's file of the same name need be no table.


def _path_of(name: Any, table: File) -> str:
    """The full path that a cell of `file_name` means. Windows writes backslashes."""
    if name is None:
        return ""
    folder = posixpath.dirname(table.path)
    return posixpath.normpath(posixpath.join(folder, str(name).replace("\\", "/")))


def _loosely(path: str) -> str:
    """A path as Windows and macOS compare it, and without the spaces around a typed cell."""
    names = (name.strip() for name in path.replace("\\", "/").split("/"))
    return unicodedata.normalize("NFC", "/".join(names).casefold())


def _rows_of(files: FileList, named: list[tuple[File, str]], rows: Metadata) -> Indices:
    """Each file's row: one that names it exactly, or else loosely and names no other file."""
    paths = [file.path for file in files]
    listed = set(paths)
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for number, (_, path) in enumerate(named):
        if path in listed:
            exact.setdefault(path, []).append(number)
        else:
            loose.setdefault(_loosely(path), []).append(number)

    chosen = np.full(len(paths), _NO_ROW, np.int64)
    for index, path in enumerate(paths):
        numbers = exact.get(path) or loose.get(_loosely(path))
        if not numbers:
            continue
        for other in numbers[1:]:
            if rows.row(other) != rows.row(numbers[0]):
                tables = dict.fromkeys(str(named[number][0]) for number in (numbers[0], other))
                raise ValueError(
                    f"{files[index]} has two different rows in {' and '.join(tables)}. Keep one row for each "
                    "file, or rename the table so that it is not read."
                )
        chosen[index] = numbers[0]
    return chosen


def _joined(tables: dict[File, pa.Table]) -> dict[str, pa.Array]:
    """The rows of all tables, with every column that any has."""
    columns = {}
    for name in dict.fromkeys(name for table in tables.values() for name in table.column_names):
        having = {file: table[name] for file, table in tables.items() if name in table.column_names}
        parts = [having.get(file, pa.nulls(len(table))) for file, table in tables.items()]
        try:
            columns[name] = _concatenated(parts)
        except pa.ArrowException as error:
            types = {str(column.type): str(file) for file, column in having.items()}
            raise ValueError(
                f"The column {name!r} has types that do not mix: {types}. Rename one."
            ) from error
    return columns


def _concatenated(parts: list[Any]) -> pa.Array:
    common = _common_type([part.type for part in parts if part.null_count < len(part)])
    chunks = []
    for part in parts:
        if part.null_count == len(part):
            chunks.append(pa.nulls(len(part), common))
        else:
            chunks += part.cast(common).chunks
    return pa.concat_arrays(chunks)


def _common_type(types: list[pa.DataType]) -> pa.DataType:
    schemas = [pa.schema({"values": type_}) for type_ in types or [pa.null()]]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowTypeError:
        if pa.string() in types or pa.large_string() in types:  # One table's numbers beside another's text.
            return pa.large_string()
        raise
