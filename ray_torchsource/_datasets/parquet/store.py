"""A dataset's row groups: found and counted once, then read one at a time."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from ray_torchsource._columns.schema import always_fits, common, plain
from ray_torchsource._core.listing import list_infos
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.storage import StrPath, locate, redact
from ray_torchsource._datasets.parquet import files
from ray_torchsource._datasets.parquet.filters import Filter, Filters, columns_of, parse_filters
from ray_torchsource._datasets.parquet.footer import parse_footer
from ray_torchsource._datasets.parquet.part import Part
from ray_torchsource._datasets.parquet.petastorm import Field, read_fields
from ray_torchsource._datasets.parquet.tables import current_files
from ray_torchsource._datasets.parquet.unfinished import check_finished
from ray_torchsource._datasets.splits import check_one_split

_FOOTER_THREADS = 8
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


class Store:
    """`rows[g]` is how many rows of row group g pass the filters. It holds no open file, so it pickles."""

    def __init__(
        self, path_or_uri: StrPath | Sequence[StrPath], columns: Sequence[str] | None, filters: Filters
    ) -> None:
        _check_names(columns)
        expression = parse_filters(filters)
        self._filesystem, self.path, roots, self.fields = _find_all(path_or_uri)
        paths = list(roots)
        with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
            self._parts = parts = list(pool.map(partial(Part, self._filesystem, known={}), paths))
            self._add_partitions(roots)
            names = list(dict.fromkeys(name for part in parts for name in part.names))
            self.columns = self._all_columns(names) if columns is None else list(columns)
            if absent := [name for name in self.columns if name not in names]:
                raise ValueError(f"{paths[0]} has no column {absent[0]!r}. Choose from {names}.")
            used = [] if expression is None else columns_of(expression, names)
            self._schema = pa.schema({name: self._type_of(name) for name in [*self.columns, *used]})
            self._filter = None if expression is None else self._bind(expression, used, names)
            list(pool.map(self._check_values, parts))
            lengths = list(pool.map(self._count_matches, parts))
        self._groups = [(part, number) for part in parts for number in range(len(part.lengths))]
        self.rows = np.array([rows for groups in lengths for rows in groups], dtype=np.int64)
        self.with_nans = {name for part in parts for name in part.with_nans}
        self.nbytes, self.checksum = (
            sum(part.nbytes for part in parts),
            mix(*(part.checksum for part in parts)),
        )
        self.is_a_jobs = all(part.is_a_jobs for part in parts)
        self.unstored = [name for name in self.columns if all(name in part.ranges for part in parts)]

    def reader(self, columns: Sequence[str] | None = None) -> Callable[[int], tuple[str, pa.Table]]:
        """Returns a function that reads one row group, or only its `columns`, and says from which file."""
        wanted = self.columns if columns is None else list(columns)
        needed = {*wanted, *(() if self._filter is None else self._filter.schema.names)}
        schema = pa.schema([field for field in self._schema if field.name in needed])
        filesystem = self._filesystem

        @cache
        def metadata(part: Part) -> pq.FileMetaData:
            return parse_footer(part.footer(filesystem)).metadata

        def read(group: int) -> tuple[str, pa.Table]:
            part, number = self._groups[group]
            table = part.read(filesystem, metadata(part), number, schema)
            if self._filter is not None:
                table = self._filter.apply(table, part)
            if len(table) != self.rows[group]:
                raise OSError(
                    f"{part.path} has changed since it was opened. Create the ParquetDataset again."
                )
            return part.path, table.select(wanted)

        return read

    def has_files_in(self, filesystem: fs.FileSystem, folder: str) -> bool:
        """Whether any of its files lies directly in that folder."""
        folders = {part.path.rpartition("/")[0] for part in self._parts}
        if isinstance(self._filesystem, fs.LocalFileSystem):
            folders = set(map(os.path.realpath, folders))
            folder = os.path.realpath(folder)
        return folder in folders and filesystem.equals(self._filesystem)

    def _add_partitions(self, roots: dict[str, str]) -> None:
        folders = {part: files.partition_values(roots[part.path], part.path) for part in self._parts}
        for name in dict.fromkeys(name for values in folders.values() for name in values):
            texts = {
                part: own[name] for part, own in folders.items() if name in own and name not in part.stored
            }
            field = self.fields.get(name)
            kind = (field and field.partition_type) or files.partition_type(list(texts.values()))
            for part, text in texts.items():
                with files.reading(part.path):
                    part.constants[name] = pa.scalar(text, pa.large_string()).cast(kind)

    def _all_columns(self, names: list[str]) -> list[str]:
        everywhere = set(names).intersection(*(part.names for part in self._parts if any(part.lengths)))
        if names and not everywhere:
            first = next(part for part in self._parts if any(part.lengths))
            other = min(self._parts, key=lambda part: len(set(part.names).intersection(first.names)))
            raise ValueError(
                f"The files of {self.path} share no column, so they are not one table: {first.path} has "
                f"{first.names}, and {other.path} has {other.names}. Name one table's files with a pattern."
            )
        # pandas stores the row labels of a frame only once rows have been dropped from it.
        return [name for name in names if name in everywhere or not _UNNAMED_INDEX.fullmatch(name)]

    def _type_of(self, name: str) -> pa.DataType:
        holders: dict[pa.DataType, list[Part]] = {}
        for part in self._parts:
            holders.setdefault(part.type_of(name), []).append(part)
        try:
            return plain(reduce(common, holders))
        except (TypeError, pa.ArrowException):
            shared = pa.null()
        # The type of a column without values says nothing: pandas makes it a float.
        for kind, parts in holders.items():
            schema = pa.schema({name: kind})
            filled = (p for p in parts if any(t[0].null_count < len(t) for t in self._tables(p, schema)))
            if holder := next(filled, None):
                try:
                    shared = common(shared, kind)
                except (TypeError, pa.ArrowException):
                    raise ValueError(
                        f"{holder.path} holds column {name!r} as {kind}, but earlier files as {shared}. "
                        "Write the files alike, or pass `columns` without it."
                    ) from None
        return plain(shared)

    def _tables(self, part: Part, schema: pa.Schema) -> Iterator[pa.Table]:
        metadata = parse_footer(part.footer(self._filesystem)).metadata
        return (part.read(self._filesystem, metadata, number, schema) for number in range(len(part.lengths)))

    def _check_values(self, part: Part) -> None:
        """A value that the common type would change is refused now, and not in the middle of an epoch."""
        if doubtful := [f for f in self._schema if not always_fits(part.type_of(f.name), f.type)]:
            for _ in self._tables(part, pa.schema(doubtful)):
                pass

    def _bind(self, expression: pc.Expression, used: list[str], names: list[str]) -> Filter:
        try:
            return Filter(expression, pa.schema([self._schema.field(name) for name in used]), self._parts)
        except pa.ArrowException as error:
            cause, first = str(error).splitlines()[0].split(" in ")[0], self._parts[0]
            listed = (f"{name} ({first.stored[name]})" if name in first.stored else name for name in names)
            raise ValueError(
                f"filters={expression} cannot be applied to {first.path} ({cause}). "
                f"Its columns are: {', '.join(listed)}."
            ) from error

    def _count_matches(self, part: Part) -> list[int]:
        """Shards are equal only if these are known. Statistics and folder names spare most of the reading."""
        if self._filter is None:
            return part.lengths
        footer = part.footer(self._filesystem)
        counts, metadata = self._filter.known_counts(part, footer), parse_footer(footer).metadata
        schema = pa.schema([self._schema.field(name) for name in self._filter.schema.names])
        for number in set(range(len(part.lengths))) - counts.keys():
            table = part.read(self._filesystem, metadata, number, schema)
            counts[number] = len(self._filter.apply(table, part))
        return [counts[number] for number in range(len(part.lengths))]


def _find_all(
    given: StrPath | Sequence[StrPath],
) -> tuple[fs.FileSystem, str, dict[str, str], dict[str, Field]]:
    """The file system, a name for messages, each data file's root, and the fields of a Petastorm store."""
    places: Any = given if isinstance(given, list | tuple) else [given]
    if not (places and all(isinstance(place, str | os.PathLike) for place in places)):
        raise TypeError(
            f"path_or_uri must be a file, a folder, a URI, a pattern, or a list of them, "
            f"but got {redact(repr(given)):.200}."
        )
    (filesystem, first), *_ = located = list(map(locate, places))
    roots: dict[str, str] = {}
    fields: dict[str, Field] | None = None
    for other, path in located:
        if not other.equals(filesystem):
            raise ValueError(f"{first} and {path} are on different file systems. Make a dataset of each.")
        root, paths, own = _find_files(filesystem, path)
        if twice := roots.keys() & paths:
            raise ValueError(f"{min(twice)} is named twice, so its rows would be repeated. Name it once.")
        if fields not in (None, own):
            raise ValueError(f"{first} and {path} differ in their Petastorm schemas. Make a dataset of each.")
        roots, fields = roots | dict.fromkeys(paths, root), own
    return filesystem, first + ", ..." * (len(located) > 1), roots, fields or {}


def _find_files(filesystem: fs.FileSystem, path: str) -> tuple[str, list[str], dict[str, Field]]:
    """The root, the data files, and the fields if they are a Petastorm store's."""
    root, entries = list_infos(filesystem, path, "a Parquet file, a folder or a glob pattern")
    found = [entry.path for entry in entries]
    if found == [root]:
        return root, found, {}
    whole = root == path
    paths = current_files(filesystem, root, found, [p for p in found if files.is_data(root, p)], whole=whole)
    fields = read_fields(filesystem, root, found if whole else None)
    # A pattern says which files are meant.
    if whole:
        check_finished(filesystem, root, found, paths)
        check_one_split(paths)
    if not paths:
        raise FileNotFoundError(f"{path} holds no Parquet files. Has the job that writes it finished?")
    return root, paths, fields


def _check_names(columns: Sequence[str] | None) -> None:
    if columns is None:
        return
    if isinstance(columns, str) or not isinstance(columns, Sequence):
        raise TypeError(f"columns must be a list of names, but got {columns!r}.")
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(f"columns must name one or more columns, each once, but got {columns!r}.")
