"""A folder's files, as any process reads and writes them. It imports no torch."""

import contextlib
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ray_torchsource._columns.schema import conformed
from ray_torchsource._columns.types import FOLDER_KEY, FOLDER_VERSION
from ray_torchsource._core.storage import STAGED, Store
from ray_torchsource._datasets.parquet.files import reading
from ray_torchsource._datasets.parquet.footer import open_parquet
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.keys import KEY, Indices
from ray_torchsource._store.stamps import Stamps, no_stamps

_GROUP_BYTES = 8 * 2**20


def _no_rows() -> Indices:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Edit:
    """What changes in one part, by its samples' numbers: some samples go, and some get other stamps."""

    dropped: Indices = field(default_factory=_no_rows)
    dropped_rows: int = 0
    restamped: Indices = field(default_factory=_no_rows)
    stamps: Stamps = field(default_factory=lambda: no_stamps(0))


@dataclass(frozen=True)
class Place:
    """Where a folder is. The names of the files that are staged through it hold the id of their `writer`."""

    filesystem: fs.FileSystem
    path: str
    writer: str = ""

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @cached_property
    def store(self) -> Store:
        return Store(self.filesystem)

    def listing(self) -> dict[str, fs.FileInfo]:
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return {info.base_name: info for info in found}

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[pq.ParquetFile]:
        with reading(path := f"{self.path}/{name}"), self.filesystem.open_input_file(path) as file:
            yield open_parquet(file)

    def read_bytes(self, name: str) -> bytes:
        with reading(path := f"{self.path}/{name}"):
            return self.store.read(path)

    def stage(self, table: pa.Table, notes: Mapping[bytes, bytes]) -> str:
        """Writes a Parquet file under a hidden name, and returns that. `publish` makes it appear whole."""
        return self.stage_rows(table.schema, [table], notes)

    def stage_rows(self, schema: pa.Schema, tables: Iterable[pa.Table], notes: Mapping[bytes, bytes]) -> str:
        """As `stage`, for rows that may not all fit in memory. Each of `tables` has `schema`."""
        schema = schema.with_metadata({FOLDER_KEY: str(FOLDER_VERSION)})
        # A dictionary gains nothing on tensors, and takes most of the time to write them.
        flat = [column.name for column in schema if not column.type.num_fields]
        options = {"use_dictionary": [name for name in flat if name != KEY], "write_statistics": flat}
        with self._staging() as (name, file), pq.ParquetWriter(file, schema, **options) as writer:
            for table in _large_enough(tables):
                writer.write_table(table, max(1, _GROUP_BYTES * table.num_rows // max(1, table.nbytes)))
            writer.add_key_value_metadata(notes)
        return name

    def stage_bytes(self, content: bytes) -> str:
        with self._staging() as (name, file):
            file.write(content)
        return name

    @contextlib.contextmanager
    def _staging(self) -> Iterator[tuple[str, pa.NativeFile]]:
        name = f"{STAGED}{self.writer}{uuid.uuid4().hex}"
        path = f"{self.path}/{name}"
        try:
            with self.store.creating(path) as file:
                yield name, file
        except BaseException as error:
            with contextlib.suppress(OSError):
                self.delete(name)
            error.add_note(f"A file could not be written in {self.path}. Its finished parts are kept.")
            raise

    def restage(self, name: str, schema: pa.Schema, edit: Edit) -> str:
        """Stages an edited copy of a part, in `schema`."""
        with self.open(name) as part:
            entries = entries_in(part)
            stamps = entries.stamps.copy()
            stamps[edit.restamped] = edit.stamps
            staying = replace(entries, stamps=stamps).take(np.delete(np.arange(len(entries)), edit.dropped))
            tables = (conformed(table, schema) for table in _without(part, entries, edit.dropped))
            return self.stage_rows(schema, tables, staying.as_notes())

    def read_groups(self, name: str) -> Iterator[pa.Table]:
        """A part's rows, a row group at a time."""
        with self.open(name) as part:
            yield from _row_groups(part)

    def check_fit(self, name: str, schema: pa.Schema) -> None:
        """Raises if a value of this part would change in `schema`, which may name only some columns."""
        with self.open(name) as part:
            for table in _row_groups(part, schema.names):
                conformed(table, schema)

    def publish(self, staged: str, name: str) -> None:
        """Not every store can rename, but on each a copy appears whole."""
        self.store.move(f"{self.path}/{staged}", f"{self.path}/{name}")

    def touch(self, name: str) -> None:
        self.store.create(f"{self.path}/{name}", b"")

    def delete(self, name: str) -> None:
        self.store.delete(f"{self.path}/{name}")


def _row_groups(part: pq.ParquetFile, columns: list[str] | None = None) -> Iterator[pa.Table]:
    for group in range(part.num_row_groups):
        yield part.read_row_group(group, columns, use_threads=False)


def _without(part: pq.ParquetFile, entries: Entries, dropped: Indices) -> Iterator[pa.Table]:
    """The row groups of a part, without the rows of the `dropped` samples."""
    first = 0
    for table in _row_groups(part):
        samples, _ = entries.owners(first, table.num_rows)
        first += table.num_rows
        staying = np.flatnonzero(~np.isin(samples, dropped))
        yield table if len(staying) == table.num_rows else table.take(staying)


def _large_enough(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, with small tables joined until they are worth a row group."""
    held: list[pa.Table] = []
    nbytes = 0
    for table in tables:
        if table.num_rows:
            held.append(table)
            nbytes += table.nbytes
        if nbytes >= _GROUP_BYTES // 2:
            yield pa.concat_tables(held)
            held = []
            nbytes = 0
    if held:
        yield pa.concat_tables(held)


def entries_in(part: pq.ParquetFile) -> Entries:
    return Entries.from_notes(part.metadata.metadata or {}, part.metadata.num_rows)
