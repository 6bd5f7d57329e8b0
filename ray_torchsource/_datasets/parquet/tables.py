"""Folders whose files are not the table, since a log of changes says which of them count."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from posixpath import basename, dirname
from typing import Any
from urllib.parse import unquote

from pyarrow import fs

from ray_torchsource._datasets.parquet.files import partition_values, reading
from ray_torchsource._datasets.parquet.footer import open_parquet

_LOGS = _DELTA, _SPARK, _HUDI = "_delta_log", "_spark_metadata", ".hoodie"
_ICEBERG = re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
# Delta's features that leave a file's rows as they are, or whose use is checked below.
_HARMLESS = {"columnMapping", "deletionVectors", "timestampNtz", "vacuumProtocolCheck", "variantType"}


def current_files(
    filesystem: fs.FileSystem, root: str, found: Sequence[str], paths: list[str], *, whole: bool
) -> list[str]:
    """Those of `paths` that belong to their table now. With `whole`, `found` is every file under `root`."""
    for table, kind in sorted(_tables(filesystem, root, found, whole)):
        if not any(path.startswith(f"{table}/") for path in paths):
            continue
        if kind not in _READERS:
            raise _refusal(
                table, "an Apache Hudi" if kind == _HUDI else "an Apache Iceberg", "old and deleted rows"
            )
        live = _READERS[kind](filesystem, table)
        paths = [path for path in paths if path in live or not path.startswith(f"{table}/")]
    return paths


def _tables(filesystem: fs.FileSystem, root: str, found: Sequence[str], whole: bool) -> set[tuple[str, str]]:
    """The tables under, at and above `root`. A pattern may have matched their files and not their logs."""
    tables = {(path.partition(f"/{log}/")[0], log) for path in found for log in _LOGS if f"/{log}/" in path}
    tables |= {(path[: at.start()], "iceberg") for path in found if (at := _ICEBERG.search(path))}
    folders = {root} if whole else {root, *map(dirname, found)}
    for folder in list(folders):
        while (folder := dirname(folder)) not in folders:
            folders.add(folder)
    # No table starts in a partition, and there can be thousands of those.
    for folder in sorted(name for name in folders if name.strip("/") and "=" not in basename(name)):
        with suppress(OSError):  # The user need not have the right to look above the data.
            logs = filesystem.get_file_info([f"{folder}/{log}" for log in _LOGS])
            tables |= {(folder, log.base_name) for log in logs if log.type == fs.FileType.Directory}
            beside = _listing(filesystem, f"{dirname(folder)}/metadata") if basename(folder) == "data" else []
            tables |= {(dirname(folder), "iceberg") for path in beside if _ICEBERG.search(path)}
    return tables


def _refusal(table: str, kind: str, cause: str) -> ValueError:
    return ValueError(
        f"{table} is {kind} table with {cause}, so its Parquet files are not its rows. "
        "Read it with that format's own library, and write the rows to a new folder."
    )


def _listing(filesystem: fs.FileSystem, folder: str, *, recursive: bool = False) -> list[str]:
    selector = fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
    return sorted(info.path for info in filesystem.get_file_info(selector) if info.is_file)


def _records(filesystem: fs.FileSystem, path: str) -> list[dict[str, Any]]:
    with reading(path), filesystem.open_input_file(path) as file:
        if path.endswith(".parquet"):
            return open_parquet(file).read(["add", "metaData", "protocol"]).to_pylist()
        return [json.loads(line) for line in file.read().splitlines() if line.startswith(b"{")]


def _spark_files(filesystem: fs.FileSystem, table: str) -> set[str]:
    """A streaming job lists the files of each batch that it commits. Their names are unique."""
    logs = [path for path in _listing(filesystem, f"{table}/{_SPARK}") if basename(path)[0].isdigit()]
    names = {basename(unquote(record["path"])) for log in logs for record in _records(filesystem, log)}
    return {path for path in _listing(filesystem, table, recursive=True) if basename(path) in names}


def _delta_files(filesystem: fs.FileSystem, table: str) -> set[str]:
    added: dict[str, dict[str, Any]] = {}
    latest: dict[str, Any] = {"protocol": {}, "metaData": {}}
    for records in _delta_commits(filesystem, table):
        for removed in filter(None, (record.get("remove") for record in records)):
            added.pop(f"{table}/{unquote(removed['path'])}", None)
        added |= {f"{table}/{unquote(r['add']['path'])}": r["add"] for r in records if r.get("add")}
        latest |= {key: record[key] for record in records for key in latest if record.get(key)}
    settings = dict(latest["metaData"].get("configuration") or {})
    keys = set(latest["metaData"].get("partitionColumns") or ())
    faults = {
        **dict.fromkeys(set(latest["protocol"].get("readerFeatures") or ()) - _HARMLESS, True),
        "column mapping": settings.get("delta.columnMapping.mode", "none") != "none",
        "deletion vectors": any(file.get("deletionVector") for file in added.values()),
        "partitions that only its log names": any(keys - partition_values(table, p).keys() for p in added),
        "files that are missing or elsewhere": added.keys()
        - set(_listing(filesystem, table, recursive=True)),
    }
    if causes := [cause for cause, holds in faults.items() if holds]:
        raise _refusal(table, "a Delta", " and ".join(sorted(causes)))
    return set(added)


def _delta_commits(filesystem: fs.FileSystem, table: str) -> Iterator[list[dict[str, Any]]]:
    """The last whole checkpoint, and then each later commit."""
    commits: dict[int, str] = {}
    checkpoints: dict[tuple[int, int], list[str]] = {}
    for path in _listing(filesystem, f"{table}/{_DELTA}"):
        if name := _COMMIT.fullmatch(basename(path)):
            commits[int(name[1])] = path
        elif name := _CHECKPOINT.fullmatch(basename(path)):
            checkpoints.setdefault((int(name[1]), int(name[2] or 1)), []).append(path)
    last = max((key for key, parts in checkpoints.items() if len(parts) == key[1]), default=(-1, 0))
    later = [version for version in commits if version > last[0]]
    if later != list(range(last[0] + 1, last[0] + 1 + len(later))) or not (later or last in checkpoints):
        raise _refusal(table, "a Delta", "a log that lacks commits")
    for path in *checkpoints.get(last, ()), *map(commits.__getitem__, later):
        yield _records(filesystem, path)


_READERS: dict[str, Callable[[fs.FileSystem, str], set[str]]] = {_DELTA: _delta_files, _SPARK: _spark_files}
