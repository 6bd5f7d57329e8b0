"""The files under an `--output-prefix`, on a disk or in a store. Each appears whole or not at all."""

import mmap
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa

from ray_torchsource._core.storage import Store, locate
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.remote.folders import Folders
from ray_torchsource._jobs.tokenize.inputs import shown
from ray_torchsource._store.lock import EVERY_ROLE, JOB, leased
from ray_torchsource._store.place import Place


class Destination:
    """Its methods name a file by what follows the prefix, such as "_00000.ds".

    Attributes:
        name: The prefix, as messages name it.
    """

    def __init__(self, prefix: str) -> None:
        self.name = os.path.expanduser(shown(prefix))
        is_bucket = "://" in self.name and "/" not in self.name.partition("://")[2]
        if is_bucket or os.path.basename(self.name) in ("", ".", ".."):
            raise ValueError(
                "--output-prefix must be a path or a URI that ends in a name, such as data/wiki or "
                f"s3://bucket/wiki, but is {self.name!r}."
            )
        filesystem, self._path = locate(prefix)
        self._store = Store(filesystem)
        self._folders = Folders()
        self._check_lock: Callable[[], None] = lambda: None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other commands from writing to this prefix. Other prefixes in its folder stay free."""
        claims = _hidden(self._path, ".writers.lock")
        if self._store.is_local:
            os.makedirs(claims, exist_ok=True)
        with leased(Place(self._store.filesystem, claims)) as lease:
            lease.beat()
            if lease.claim(JOB, rivals=EVERY_ROLE) is not None:
                raise ValueError(
                    f"Another tokenize is writing {self.name}. Wait for it, or use another prefix."
                )
            self._check_lock = lease.check
            yield

    def earlier(self, ending: str) -> File | None:
        """The file that an earlier run has left, if there is one."""
        return self._folders.file(self._store, self._path + ending)

    def write(self, ending: str, content: bytes) -> None:
        with self.writing(ending) as file:
            file.write(content)

    @contextmanager
    def writing(self, ending: str) -> Iterator[IO[bytes]]:
        """The file appears when the block ends without an error."""
        path = self._path + ending
        if not self._store.is_local:
            with tempfile.TemporaryFile(prefix="rts-tokens-") as file:
                yield file
                file.flush()
                self._check_lock()
                self._store.write(path, pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
            return
        partial_path = _hidden(path, ".partial")  # The next run overwrites what a killed one leaves.
        try:
            with open(partial_path, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            self._check_lock()
            self._store.move(partial_path, path)
        finally:
            self._store.delete(partial_path)


def _hidden(path: str, ending: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name}{ending}")
