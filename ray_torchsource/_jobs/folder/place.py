"""A folder's files, as any process reads and writes them. It imports no torch."""

import base64
import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import fs

from ray_torchsource._columns.types import FOLDER_KEY, FOLDER_VERSION
from ray_torchsource._datasets.parquet.files import reading
from ray_torchsource._datasets.parquet.footer import open_parquet
from ray_torchsource._jobs.pieces import KEY, conformed

STAGED = ".staged-"
_STAMPS = b"ray_torchsource.stamps"
_GROUP_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Place:
    filesystem: fs.FileSystem
    path: str

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def listing(self) -> dict[str, fs.FileInfo]:
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return {info.base_name: info for info in found}

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[pq.ParquetFile]:
        with reading(path := f"{self.path}/{name}"), self.filesystem.open_input_file(path) as file:
            yield open_parquet(file)

    def stage(
        self,
        table: pa.Table,
        stamps: NDArray[np.uint32] | None = None,
        notes: Mapping[bytes, bytes] | None = None,
    ) -> str:
        """Writes a file under a hidden name, and returns that. `publish` makes it appear whole."""
        name = f"{STAGED}{uuid.uuid4().hex}"
        table = table.replace_schema_metadata({FOLDER_KEY: str(FOLDER_VERSION)})
        notes = {
            **(notes or {}),
            **({} if stamps is None else {_STAMPS: base64.b64encode(stamps.astype("<u4").tobytes())}),
        }
        # A dictionary gains nothing on tensors, and takes most of the time to write them.
        flat = [field.name for field in table.schema if not field.type.num_fields]
        options = {"use_dictionary": [name for name in flat if name != KEY], "write_statistics": flat}
        try:
            with (
                self.filesystem.open_output_stream(path := f"{self.path}/{name}") as file,
                pq.ParquetWriter(file, table.schema, **options) as writer,
            ):
                if table.num_rows:
                    writer.write_table(table, max(1, _GROUP_BYTES * table.num_rows // max(1, table.nbytes)))
                writer.add_key_value_metadata(notes)
            if self.is_local:
                with open(path, "rb+") as written:
                    os.fsync(written.fileno())
        except BaseException as error:
            with contextlib.suppress(OSError):
                self.delete(name)
            error.add_note(f"A file could not be written in {self.path}. Its finished parts are kept.")
            raise
        return name

    def restage(self, name: str, schema: pa.Schema, without: NDArray[np.int64]) -> str:
        """Stages a copy of a part in `schema`, without the rows at these places."""
        with self.open(name) as part:
            table, stamps = part.read(), stamps_in(part)
        if len(without):
            stays = np.delete(np.arange(table.num_rows), without)
            table, stamps = table.take(stays), None if stamps is None else stamps[stays]
        return self.stage(conformed(table, schema), stamps)

    def publish(self, staged: str, name: str) -> None:
        self.filesystem.move(f"{self.path}/{staged}", f"{self.path}/{name}")

    def touch(self, name: str) -> None:
        self.filesystem.open_output_stream(f"{self.path}/{name}").close()

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.path}/{name}")


def stamps_in(part: pq.ParquetFile) -> NDArray[np.uint32] | None:
    stored = part.metadata.metadata.get(_STAMPS)
    return None if stored is None else np.frombuffer(base64.b64decode(stored), "<u4")
