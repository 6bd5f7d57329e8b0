"""A dataset's row groups: found and counted once, then read one at a time."""

import copy
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow import fs

from ray_torchsource._core.storage import StrPath, locate
from ray_torchsource._datasets.parquet import files
from ray_torchsource._datasets.parquet.petastorm import read_fields
from ray_torchsource._datasets.parquet.schema import SharedSchema

_FORMAT = ds.ParquetFileFormat(
    default_fragment_scan_options=ds.ParquetFragmentScanOptions(page_checksum_verification=True)
)
_FOOTER_THREADS = 8

Filters: TypeAlias = pc.Expression | list[tuple[str, str, Any]] | list[list[tuple[str, str, Any]]] | None


class Store:
    """`rows[g]` is how many rows of row group g pass the filters. It holds no open file, so it pickles."""

    def __init__(self, path_or_uri: StrPath, columns: Sequence[str] | None, filters: Filters) -> None:
        if not isinstance(path_or_uri, str | os.PathLike):
            raise TypeError(f"path_or_uri must be one file, folder or URI, but got {path_or_uri!r}.")
        _check_names(columns)
        self._filter = _expression(filters)
        self._filesystem, root = locate(path_or_uri)
        self.root = root
        found = files.list_files(self._filesystem, root)
        paths = [path for path in found if files.is_data(root, path)]
        self.fields = read_fields(self._filesystem, root, found)
        if not paths:
            raise FileNotFoundError(f"{root} holds no Parquet files. Has the job that writes it finished?")
        with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
            stored, lengths = zip(*pool.map(self._footer, paths), strict=True)
            schemas = dict(zip(paths, stored, strict=True))
            self._partitions = self._add_partitions(root, schemas)
            shared = SharedSchema(schemas)
            self.columns = list(shared.names if columns is None else columns)
            shared.check(self.columns)
            self._schema = shared.arrow
            if self._filter is not None:
                self._check_filter(shared, paths[0])
                lengths = tuple(pool.map(self._count_matches, paths))
        self._groups = [(p, n) for p, groups in zip(paths, lengths, strict=True) for n in range(len(groups))]
        self.rows = np.array([rows for groups in lengths for rows in groups], dtype=np.int64)

    def reader(self) -> Callable[[int], tuple[str, pa.Table]]:
        """Returns a function that reads one row group, and says from which file."""
        # A forked DataLoader worker must not talk over its parent's connections.
        filesystem = copy.deepcopy(self._filesystem)

        @cache
        def opened(path: str) -> ds.ParquetFileFragment:
            return self._open(filesystem, path, self._partitions[path])

        def read(group: int) -> tuple[str, pa.Table]:
            path, number = self._groups[group]
            with files.reading(path):
                piece = opened(path).subset(row_group_ids=[number])
                table = piece.to_table(self._schema, self.columns, self._filter, use_threads=False)
            if len(table) != self.rows[group]:
                raise OSError(f"{path} has changed since it was opened. Create the ParquetDataset again.")
            return path, table

        return read

    @staticmethod
    def _open(filesystem: fs.FileSystem, path: str, partition: Any = None) -> ds.ParquetFileFragment:
        fragment = _FORMAT.make_fragment(path, filesystem, partition_expression=partition)
        fragment.ensure_complete_metadata()
        return fragment

    def _footer(self, path: str) -> tuple[pa.Schema, list[int]]:
        with files.reading(path):
            fragment = self._open(self._filesystem, path)
            return fragment.physical_schema, [group.num_rows for group in fragment.row_groups]

    def _add_partitions(self, root: str, schemas: dict[str, pa.Schema]) -> dict[str, pc.Expression]:
        """Appends the folders' columns to `schemas`, and returns what each file's folders say."""
        folders = {path: files.partition_values(root, path) for path in schemas}
        types: dict[str, dict[str, pa.DataType]] = {path: {} for path in schemas}
        for name in dict.fromkeys(name for values in folders.values() for name in values):
            texts = {p: v[name] for p, v in folders.items() if name in v and name not in schemas[p].names}
            field = self.fields.get(name)
            kind = (field and field.partition_type) or files.partition_type(list(texts.values()))
            for path in texts:
                types[path][name], schemas[path] = kind, schemas[path].append(pa.field(name, kind))
        facts = {}
        for path in schemas:
            with files.reading(path):
                facts[path] = ds.HivePartitioning(pa.schema(types[path])).parse(path.removeprefix(root))
        return facts

    def _check_filter(self, shared: SharedSchema, path: str) -> None:
        try:
            ds.InMemoryDataset([], schema=self._schema).count_rows(filter=self._filter)
        except pa.ArrowException as error:
            cause = str(error).splitlines()[0]
            shared.check([name for name in shared.faults if f"Name({name})" in cause])
            raise ValueError(
                f"filters={self._filter} cannot be applied to {path} ({cause.split(' in ')[0]}). "
                f"Its columns are: {', '.join(f'{f.name} ({f.type})' for f in self._schema)}."
            ) from error

    def _count_matches(self, path: str) -> list[int]:
        """Shards are equal only if these are known. Statistics and folder names spare most of the reading."""
        with files.reading(path):
            fragment = self._open(self._filesystem, path, self._partitions[path])
            pieces = (fragment.subset(row_group_ids=[group.id]) for group in fragment.row_groups)
            return [
                piece.scanner(self._schema, [], self._filter, use_threads=False).count_rows()
                for piece in pieces
            ]


def _check_names(columns: Sequence[str] | None) -> None:
    if columns is None:
        return
    if isinstance(columns, str) or not isinstance(columns, Sequence):
        raise TypeError(f"columns must be a list of names, but got {columns!r}.")
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(f"columns must name one or more columns, each once, but got {columns!r}.")


def _expression(filters: Filters) -> pc.Expression | None:
    if filters is None or (isinstance(filters, list) and not filters):
        return None
    try:
        return pq.filters_to_expression(filters)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise ValueError(
            "filters must be a pyarrow.compute.Expression or a list like [('year', '>=', 2020)], "
            f"but got {filters!r} ({error})."
        ) from error
