"""A checkpoint's files, in memory or on a file system."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pyarrow import fs

from ray_torchsource._core.storage import Store, StrPath, locate


def sha256(data: np.ndarray) -> str:
    return hashlib.sha256(data.data).hexdigest()


@dataclass(frozen=True)
class Folder:
    filesystem: fs.FileSystem
    path: str

    @classmethod
    def at(cls, uri: StrPath, filesystem: fs.FileSystem | None = None) -> "Folder":
        """The folder at a URI or a local path, or at a path on `filesystem`."""
        if not os.fspath(uri):
            raise ValueError("A checkpoint needs the path or the URI of a folder, but got ''.")
        return cls(*locate(uri, filesystem))

    def join(self, name: str) -> str:
        return f"{self.path}/{name}"

    def size(self, name: str) -> int | None:
        """The file's size, or None if there is no such file."""
        info = self.filesystem.get_file_info(self.join(name))
        return info.size if info.is_file else None

    def sizes(self) -> dict[str, int]:
        """The size of every file, at any depth."""
        found = self.filesystem.get_file_info(
            fs.FileSelector(self.path, recursive=True, allow_not_found=True)
        )
        return {info.path.removeprefix(self.path).lstrip("/"): info.size for info in found if info.is_file}

    def read(self, name: str) -> np.ndarray:
        with self.filesystem.open_input_file(self.join(name)) as file:
            return np.frombuffer(file.read_buffer(), np.uint8)

    def write(self, name: str, data: np.ndarray) -> None:
        path = self.join(name)
        if "/" in name:
            self.filesystem.create_dir(path.rpartition("/")[0])
        Store(self.filesystem).create(path, data.data)

    def leads_outside(self, name: str) -> bool:
        """Whether the file is reached through a symbolic link that leaves this folder."""
        is_local = isinstance(self.filesystem, fs.LocalFileSystem)
        return is_local and not Path(self.join(name)).resolve().is_relative_to(Path(self.path).resolve())

    def delete(self, name: str) -> None:
        if self.size(name) is not None:
            self.filesystem.delete_file(self.join(name))

    def damaged(self, cause: str) -> ValueError:
        return ValueError(f"The checkpoint in {self.path!r} is damaged: {cause}. Copy or save it again.")


@dataclass(frozen=True, eq=False)
class MemoryFile:
    """Its bytes are a NumPy array, which Ray's object store shares between a node's processes."""

    data: np.ndarray

    @classmethod
    def of(cls, data: bytes | memoryview) -> "MemoryFile":
        return cls(np.frombuffer(data, np.uint8))

    @property
    def size(self) -> int:
        return self.data.nbytes

    @cached_property
    def checksum(self) -> str:
        return sha256(self.data)

    def read(self) -> np.ndarray:
        return self.data


@dataclass(frozen=True)
class StoredFile:
    """`checksum` is None for a file that something else wrote."""

    folder: Folder
    name: str
    size: int
    checksum: str | None = None

    def check_size(self) -> None:
        size = self.folder.size(self.name)
        if size is None:
            raise self.folder.damaged(f"{self.name} is missing, or a later save replaced it")
        if size != self.size:
            raise self.folder.damaged(f"{self.name} has {size} bytes, and was saved with {self.size}")

    def read(self) -> np.ndarray:
        self.check_size()
        data = self.folder.read(self.name)
        if self.checksum is not None and sha256(data) != self.checksum:
            raise self.folder.damaged(f"{self.name} does not match its checksum")
        return data


File = MemoryFile | StoredFile
