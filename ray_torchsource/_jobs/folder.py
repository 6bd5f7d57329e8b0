"""A new folder of Parquet files, whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import click
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ray_torchsource._core.storage import locate

FILE_BYTES = 128 * 2**20
_WRITERS = 4
_MARKER = "_SUCCESS"


@contextlib.contextmanager
def new_folder(out: str) -> Iterator[fs.FileSystem]:
    """Yields a file system whose root becomes `out` once the block has ended without an error."""
    with contextlib.ExitStack() as stack:
        try:
            filesystem, path = locate(out)
            is_local = isinstance(filesystem, fs.LocalFileSystem)
            path = stack.enter_context(
                _renamed_at_end(path) if is_local else _deleted_on_error(filesystem, path)
            )
        except FileExistsError as error:
            problem = f"{error.filename or out} already exists, and is never overwritten. Name a new folder."
            raise click.BadParameter(problem, param_hint="OUT") from error
        except (OSError, ValueError) as error:
            raise click.BadParameter(f"{out} cannot be written: {error}", param_hint="OUT") from error
        folder = fs.SubTreeFileSystem(path, filesystem)
        yield folder
        folder.open_output_stream(_MARKER).close()


@contextlib.contextmanager
def _renamed_at_end(path: str) -> Iterator[str]:
    target = Path(path)
    if os.path.lexists(target):
        raise FileExistsError
    staging = target.with_name(f".partial-{uuid.uuid4().hex[:12]}")
    staging.mkdir(parents=True)
    try:
        yield str(staging)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    try:
        staging.rename(target)
    except OSError as error:
        raise click.ClickException(
            f"The output could not be moved to {target} ({error.strerror}). It is complete, in {staging}."
        ) from error


@contextlib.contextmanager
def _deleted_on_error(filesystem: fs.FileSystem, path: str) -> Iterator[str]:
    """An object store cannot rename a folder, so there only the marker tells that it is complete."""
    if filesystem.get_file_info(path).type != fs.FileType.NotFound:
        raise FileExistsError
    filesystem.create_dir(path)
    try:
        yield path
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.delete_dir(path)
        raise


def write_parquet(tables: Iterable[pa.Table], folder: fs.FileSystem) -> tuple[int, int]:
    """Writes the rows in order, and returns how many rows and files that made.

    Ray's own writer holds all of a task's blocks at once, which for an unsplit stream is the dataset,
    and on a cluster it would leave a local folder's files on the workers' disks.
    """
    from ray_torchsource._ray.blocks.joining import concat

    rows = files = 0
    writing: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_WRITERS) as threads:
        for group in _groups(tables):
            if len(writing) == _WRITERS:
                writing.popleft().result()
            table, name = concat(group), f"part-{files:06d}.parquet"
            writing.append(threads.submit(pq.write_table, table, name, filesystem=folder))
            rows, files = rows + table.num_rows, files + 1
        for write in writing:
            write.result()
    return rows, files


def _groups(tables: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    group, size = [], 0
    for table in tables:
        if table.num_rows:
            group.append(table)
            size += table.nbytes
        if size >= FILE_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
