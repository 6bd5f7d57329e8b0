"""Looking up many files by name, with one listing for each folder of a store."""

import posixpath
import threading
from collections import defaultdict

from pyarrow import fs

from ray_torchsource._core.listing import Entry, list_folder, path_bytes
from ray_torchsource._core.storage import Store, as_stored
from ray_torchsource._core.uris import is_uri
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.files.listing import Stores


class Folders:
    """What folders held when each was first asked about. Threads may share it."""

    def __init__(self) -> None:
        self._stores = Stores()
        self._listings: dict[tuple[Store, str], dict[tuple[str, bool], Entry]] = {}
        self._locks: dict[object, threading.Lock] = defaultdict(threading.Lock)

    def locate(self, location: str) -> tuple[Store, str]:
        """The store of a path or a URI, and the full path in it."""
        with self._locks[None]:
            named = self._stores.file_at(location)
        if named.store is None:
            raise ValueError(
                f"{named} is on the web, where files cannot be listed. Copy it to a disk or to a store."
            )
        if is_uri(location):
            return named.store, as_stored(named.store.filesystem, named.path, location)
        return named.store, named.path

    def file(self, store: Store, path: str) -> File | None:
        """The file at this path, if there is one."""
        folder, name = posixpath.split(path)
        if self._is_asked_singly(store, folder):
            info = store.filesystem.get_file_info(path_bytes(path))
            return (
                File(name, store, path, info.size, info.mtime_ns) if info.type == fs.FileType.File else None
            )
        entry = self._listing(store, folder).get((name, False)) if folder else None
        return entry and File(name, store, path, entry.size, entry.mtime_ns)

    def is_folder(self, store: Store, path: str) -> bool:
        folder, name = posixpath.split(path)
        if self._is_asked_singly(store, folder):
            return store.filesystem.get_file_info(path_bytes(path)).type == fs.FileType.Directory
        return not folder or (name, True) in self._listing(store, folder)

    def entries(self, store: Store, folder: str) -> list[Entry]:
        """The files and folders in a folder, in no particular order. Any other path has none."""
        return list(self._listing(store, folder).values())

    def _is_asked_singly(self, store: Store, folder: str) -> bool:
        """A disk answers at once. On GCS, a listing of a folder goes through all that lies below it."""
        is_gcs = store.filesystem.type_name in ("gs", "gcs")
        return store.is_local or (is_gcs and (store, folder) not in self._listings)

    def _listing(self, store: Store, folder: str) -> dict[tuple[str, bool], Entry]:
        with self._locks[store, folder]:
            if (store, folder) not in self._listings:
                try:
                    entries = list_folder(store.filesystem, folder)
                except (FileNotFoundError, NotADirectoryError):
                    entries = []
                self._listings[store, folder] = {(entry.name, entry.is_folder): entry for entry in entries}
        return self._listings[store, folder]
