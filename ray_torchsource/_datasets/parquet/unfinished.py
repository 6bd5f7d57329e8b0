"""Refusing a folder that its writer has not finished, or that holds parts of an earlier write."""

import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from posixpath import basename

from pyarrow import fs

from ray_torchsource._columns.types import LIMITED, RECORD
from ray_torchsource._datasets.parquet.files import reading
from ray_torchsource._datasets.parquet.footer import open_parquet

logger = logging.getLogger(__name__)

_STAGING = re.compile(r"/(_temporary|\.spark-staging[^/]*|\.hive-staging[^/]*)/")
_PARTIAL = re.compile(r"[^._].*\.(tmp|part|partial|inprogress|crdownload)")
_EXPORTED = re.compile(r"part-\d{6}\.parquet")


def check_finished(
    filesystem: fs.FileSystem, root: str, found: Sequence[str], paths: Sequence[str], ending: str = ".parquet"
) -> None:
    """`found` is every file under `root`, and `paths` are those that would be read."""
    if cause := next(_faults(filesystem, root, dict.fromkeys(found), set(paths)), None):
        raise ValueError(
            f"{root} is unfinished, or mixes two writes: {cause}. Let its writer finish, or write it again. "
            f"To read what is there, pass '{root}/**/*{ending}'."
        )


def _faults(filesystem: fs.FileSystem, root: str, found: Collection[str], paths: set[str]) -> Iterator[str]:
    is_staging = filesystem.get_file_info(f"{root}/_temporary").type == fs.FileType.Directory
    for path in *found, *[f"{root}/_temporary/"] * is_staging:
        folder, _, name = path.rpartition("/")
        if (staged := _STAGING.search(path, len(root))) and f"{path[: staged.start()]}/_SUCCESS" not in found:
            yield f"it holds {path[: staged.end()]} and no _SUCCESS"
        if path in paths and _PARTIAL.fullmatch(name):
            yield f"it holds {path}"
        # Databricks notes the start of each write, and at its end the files that it replaced.
        if name.startswith("_started_") and f"{folder}/_committed_{name[9:]}" not in found:
            yield f"{path} was never committed"
        if name.startswith("_committed_") and name[11:].isdigit():
            with reading(path), filesystem.open_input_file(path) as file:
                replaced = {f"{folder}/{old}" for old in json.loads(file.read() or b"{}").get("removed", ())}
            yield from (f"{path} says that {old} was replaced" for old in sorted(replaced & paths))
    if (summary := f"{root}/_metadata") in found:
        with reading(summary), filesystem.open_input_file(summary) as file:
            groups = open_parquet(file).metadata
        names = {groups.row_group(number).column(0).file_path for number in range(groups.num_row_groups)}
        if listed := {f"{root}/{name}" for name in names if name}:
            yield from (f"{summary} lists {path}, which is missing" for path in sorted(listed - paths))
            yield from (f"{summary} lacks {p}" for p in sorted(paths - listed) if _has_rows(filesystem, p))
    # An unfinished job can hold a changed file's row twice.
    for folder in (path.removesuffix(RECORD) for path in found if basename(path) == RECORD):
        if f"{folder}_SUCCESS" in found:
            continue
        if f"{folder}{LIMITED}" in found:
            logger.warning("%s holds only a part of its job's data, since the job had a limit.", folder)
        else:
            yield f"the job that writes {folder} has left no _SUCCESS"
    # On an object store, only the marker shows that an export without a record has ended.
    is_export = paths and all(_EXPORTED.fullmatch(basename(path)) for path in paths)
    if (
        is_export
        and not isinstance(filesystem, fs.LocalFileSystem)
        and "_SUCCESS" not in map(basename, found)
    ):
        yield "it has no _SUCCESS"


def _has_rows(filesystem: fs.FileSystem, path: str) -> bool:
    with reading(path), filesystem.open_input_file(path) as file:
        return open_parquet(file).metadata.num_rows > 0
