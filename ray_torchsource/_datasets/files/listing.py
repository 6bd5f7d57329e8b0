"""The files that a source names: a folder, a pattern, a URI, or a list of paths, URIs and http(s) URLs."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import fs

from ray_torchsource._core.listing import Entry, has_wildcard, path_bytes, path_text
from ray_torchsource._core.storage import Store, StrPath, as_stored, locate, open_uri
from ray_torchsource._core.uris import is_uri, split_uri
from ray_torchsource._datasets.files.file import File, fetch_many
from ray_torchsource._datasets.files.keys import is_url, key_of, name_of, without_credentials
from ray_torchsource._datasets.files.layout import FileKind, find_files

Source: TypeAlias = StrPath | Iterable[StrPath]
_LOOKED_UP_AT_ONCE = 4096


class FileList:
    """Listed files, by index. They are held in Arrow and NumPy, which forked workers share without copying.

    Attributes:
        root: The folder that the keys are relative to, as a path in `stores[0]`. None for a user's list.
        stores: Where the files lie. None stands for the web.
        keys: Each file's key.
        sizes, times: Each file's bytes, and when it was changed in nanoseconds, or `UNKNOWN`.
        tables: The tables of metadata that were found with the files.
    """

    def __init__(self, files: Sequence[File], tables: Sequence[File], root: str | None = None) -> None:
        self.tables = list(dict.fromkeys(tables))
        self.root = root
        self.stores = list(dict.fromkeys(file.store for file in files))
        self.keys = pa.array([file.key for file in files], pa.large_string())
        self.sizes = np.array([file.size for file in files], np.int64)
        self.times = np.array([file.mtime_ns for file in files], np.int64)
        self._has_any_time = bool(self.times.any())
        if root is None:
            numbers = {store: number for number, store in enumerate(self.stores)}
            self._store_numbers = np.array([numbers[file.store] for file in files], np.int32)
            self._paths = pa.array([path_bytes(file.path) for file in files], pa.large_binary())

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> File:
        index = int(index)
        key = self.keys[index].as_py()
        if self.root is None:
            store = self.stores[self._store_numbers[index]]
            path = path_text(self._paths[index].as_py())
        else:
            store = self.stores[0]
            path = f"{self.root}/{name_of(key)}"
        return File(key, store, path, self.sizes.item(index), self.times.item(index))

    def __iter__(self) -> Iterator[File]:
        return map(self.__getitem__, range(len(self)))

    @property
    def has_times(self) -> bool:
        """False for URLs, and for a store that gives none. Then only a file's content shows a change."""
        return None not in self.stores and (self.is_local or self._has_any_time)

    @property
    def is_local(self) -> bool:
        return all(store is not None and store.is_local for store in self.stores)


def list_files(source: Source, kind: FileKind) -> FileList:
    """The files of a kind in a folder or pattern, or those of a list in the list's order.

    The key of a file in a folder is its path under that. In a list it is the path as it is written there.
    A list may hold folders and patterns too. A file that it names is taken whatever its ending, and one
    that is missing fails only when it is read.
    """
    if not isinstance(source, str | os.PathLike):
        return _files_of_list(locations_of(source), kind)
    if is_url(os.fspath(source)):
        return _files_of_list([os.fspath(source)], kind)
    filesystem, path = locate(source)
    store = Store(filesystem)
    found = find_files(filesystem, path, kind)
    return FileList(_as_files(found.files, store), _as_files(found.tables, store), found.root)


def _as_files(entries: dict[str, Entry], store: Store, prefix: str = "") -> list[File]:
    return [
        File(key_of(prefix + name), store, entry.path, entry.size, entry.mtime_ns)
        for name, entry in entries.items()
    ]


def locations_of(source: Any) -> list[str]:
    wanted = "a folder, a pattern, a URI, or a list of paths, URIs or URLs"
    if isinstance(source, pa.Array | pa.ChunkedArray):
        source = source.to_pylist()
    if not isinstance(source, Iterable) or isinstance(source, bytes | Mapping) or hasattr(source, "columns"):
        raise TypeError(f"The source must be {wanted}, but got a {type(source).__name__}.")
    locations = []
    for position, item in enumerate(source):
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"Item {position} of the list is a {type(item).__name__}. Pass {wanted}.")
        location = os.fspath(item)
        if is_url(location.strip()):  # The lines of a file end in a newline, and no URL does.
            location = location.strip()
        if not location.strip():
            raise ValueError(f"Item {position} of the list is empty. Remove it.")
        locations.append(location)
    if not locations:
        raise ValueError(f"The list is empty. Pass {wanted}.")
    if isinstance(source, set | frozenset):  # Its order differs from process to process.
        locations.sort()
    return locations


def _files_of_list(locations: list[str], kind: FileKind) -> FileList:
    stores = Stores()
    files: list[File] = []
    tables: list[File] = []
    for start in range(0, len(locations), _LOOKED_UP_AT_ONCE):
        named = [stores.file_at(location) for location in locations[start : start + _LOOKED_UP_AT_ONCE]]
        is_remote = any(not file.is_url and not file.is_local for file in named)
        mapping: Any = fetch_many if is_remote else map
        for found in mapping(lambda file: _look_up(file, kind), named):
            if isinstance(found, Exception):
                raise found
            files += found[0]
            tables += found[1]
    return FileList(_with_distinct_urls(files), tables)


class Stores:
    """Opens each store of a list once, since that may take a request."""

    def __init__(self) -> None:
        self._local = Store(fs.LocalFileSystem())
        self._remote: dict[tuple[str, str], tuple[Store, str]] = {}

    def file_at(self, location: str) -> File:
        """The file, folder or pattern at a location, which is not yet looked up."""
        if is_url(location):
            return File(key_of(without_credentials(location)), None, location)
        if not is_uri(location):
            _, path = locate(location, self._local.filesystem)
            return File(key_of(os.path.normpath(location)), self._local, path)
        host, path, options = split_uri(location)
        path = path.rstrip("/")
        if (host, options) not in self._remote:
            filesystem, full_path = open_uri(location)
            self._remote[host, options] = Store(filesystem), f"/{full_path}".rstrip("/").removesuffix(path)
        store, prefix = self._remote[host, options]
        return File(key_of(without_credentials(location).rstrip("/")), store, (prefix + path)[1:])


def _look_up(named: File, kind: FileKind) -> tuple[list[File], list[File]]:
    """A named file with its size and time, or the files and the tables of a named folder or pattern."""
    store = named.store
    if store is None:
        return [named], []
    if is_uri(named.key):
        named = replace(named, path=as_stored(store.filesystem, named.path, named.key))
    info = store.filesystem.get_file_info(path_bytes(named.path))
    if info.type == fs.FileType.File:
        return [File(named.key, store, named.path, info.size or 0, info.mtime_ns or 0)], []
    written = name_of(named.key)
    if info.type != fs.FileType.Directory and not has_wildcard(written):
        return [named], []
    found = find_files(store.filesystem, named.path, kind)
    names = written.split("/")
    in_pattern = named.path[len(found.root) :].count("/")
    prefix = "".join(f"{name}/" for name in names[: len(names) - in_pattern] if name != ".")
    return _as_files(found.files, store, prefix), _as_files(found.tables, store, prefix)


def _with_distinct_urls(files: list[File]) -> list[File]:
    """Where URLs differ only in what looks like a credential, such as `?key=7`, a digest tells them apart."""
    queries: dict[str, str] = {}
    shared = set()
    for file in files:
        if file.is_url and queries.setdefault(file.key, _query(file)) != _query(file):
            shared.add(file.key)
    for index, file in enumerate(files):
        if file.key in shared:
            digest = hashlib.sha256(path_bytes(_query(file))).hexdigest()[:16]
            files[index] = replace(file, key=f"{file.key}#{digest}")
    return files


def _query(file: File) -> str:
    return file.path.partition("?")[2]
