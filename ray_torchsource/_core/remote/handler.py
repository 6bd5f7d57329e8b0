"""A remote store as an Arrow file system that can be forked and pickled, and that waits out an outage."""

import contextlib
import io
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from ray_torchsource._core.ranges import RangeReader
from ray_torchsource._core.remote.clients import Client
from ray_torchsource._core.retries import MayPass, Patience
from ray_torchsource._core.uris import redact

T = TypeVar("T")

# By the ids of the process and the handler. A forked worker never frees its parent's, which would close the
# parent's connections. They are no attributes, so that no look at a dataset walks into a client.
_clients: dict[tuple[int, int], Client] = {}


class Remote(fs.FileSystemHandler):
    """What stands behind the `PyFileSystem` of a remote store. All requests go through `call`.

    Args:
        name: The store's scheme and host without credentials, such as `s3://bucket`.
        connect: Builds a client. Each process calls it.
        has_answered: Whether the store is known to exist.
    """

    def __init__(self, name: str, connect: Callable[[], Client], has_answered: bool = False) -> None:
        self.name = name
        self._connect = connect
        self._has_answered = has_answered
        self._patience = Patience(name)
        weakref.finalize(self, _forget_client, id(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self.name, self._connect, self._has_answered)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self.client.filesystem.equals(other.client.filesystem)

    @property
    def client(self) -> Client:
        key = (os.getpid(), id(self))
        return _clients.get(key) or _clients.setdefault(key, self._connect())

    def call(self, request: Callable[[Client], T]) -> T:
        """Runs a request, which must do no harm if it is repeated."""
        return self._patience.call(lambda: self._try(request))

    def _try(self, request: Callable[[Client], T]) -> T:
        client = self.client
        try:
            result = request(client)
        except MayPass:
            self._has_answered = True
            raise
        except Exception as error:
            # A store that has never answered is more likely misspelt than away.
            if client.is_busy(error) or (self._has_answered and client.is_out_of_reach(error)):
                self._has_answered = True
                raise MayPass(redact(str(error))) from None
            if isinstance(error, OSError) and redact(str(error)) != str(error):  # Azure quotes its token.
                error.args = tuple(redact(part) if isinstance(part, str) else part for part in error.args)
            raise
        self._has_answered = True
        return result

    def open(self, path: str) -> RangeReader:
        """An object for reading and seeking, in this process only. Each read is a request."""
        file = self.call(lambda client: client.filesystem.open_input_file(path))
        opened_with = self.client.filesystem

        def read_range(client: Client, start: int, length: int) -> bytes:
            nonlocal file, opened_with
            if (current := client.filesystem) is not opened_with:  # The keys have been renewed.
                file = current.open_input_file(path)
                opened_with = current
            return file.read_at(length, start)

        return RangeReader(
            lambda start, length: self.call(lambda client: read_range(client, start, length)), file.size()
        )

    def upload(self, path: str, content: pa.Buffer) -> None:
        self.call(lambda client: client.upload(path, content))

    # What Arrow asks of a file system:

    def get_type_name(self) -> str:
        return self.name.partition("://")[0]

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return self.call(lambda client: client.filesystem.get_file_info(paths))

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        return self.call(lambda client: client.list(selector))

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(self.open(path), mode="r")

    def open_input_stream(self, path: str) -> pa.NativeFile:
        return self.open_input_file(path)

    def open_output_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        return pa.PythonFile(_Upload(lambda content: self.upload(path, content)), mode="w")

    def open_append_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        raise NotImplementedError(f"Nothing can be appended to {path}, since it lies in {self.name}.")

    def copy_file(self, src: str, dest: str) -> None:
        self.call(lambda client: client.filesystem.copy_file(src, dest))

    def move(self, src: str, dest: str) -> None:
        if self.client.renames:
            self.call(lambda client: client.filesystem.move(src, dest))
        else:
            self.copy_file(src, dest)
            self.delete_file(src)

    def delete_file(self, path: str) -> None:
        """A missing file is no error, since an earlier try may have deleted it."""
        with contextlib.suppress(FileNotFoundError):
            self.call(lambda client: client.filesystem.delete_file(path))

    def create_dir(self, path: str, recursive: bool) -> None:
        self.call(lambda client: client.filesystem.create_dir(path, recursive=recursive))

    def delete_dir(self, path: str) -> None:
        self.call(lambda client: client.filesystem.delete_dir(path))

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        self.call(lambda client: client.filesystem.delete_dir_contents(path, missing_dir_ok=missing_dir_ok))

    def delete_root_dir_contents(self) -> None:
        raise NotImplementedError(f"All of {self.name} cannot be deleted at once.")


class _Upload(io.BytesIO):
    """Holds what is written until it is closed, since a stream cannot be sent again."""

    def __init__(self, upload: Callable[[pa.Buffer], None]) -> None:
        super().__init__()
        self._upload = upload

    def close(self) -> None:
        if not self.closed:
            content = pa.py_buffer(self.getvalue())
            super().close()
            self._upload(content)


def _forget_client(handler: int) -> None:
    _clients.pop((os.getpid(), handler), None)
