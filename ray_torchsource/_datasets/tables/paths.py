"""From the path or pattern of a table's files to a dataset of its rows."""

import os
from pathlib import PurePath, PurePosixPath

from pyarrow import fs

from ray_torchsource._core.listing import list_infos
from ray_torchsource._core.storage import StrPath, locate, redact
from ray_torchsource._datasets.parquet.dataset import ParquetDataset
from ray_torchsource._datasets.parquet.files import is_data, is_hidden
from ray_torchsource._datasets.parquet.unfinished import check_finished
from ray_torchsource._datasets.splits import check_one_split
from ray_torchsource._datasets.tables.dataset import Table
from ray_torchsource._datasets.tables.file_blocks import FileBlocks
from ray_torchsource._datasets.tables.formats import ending_of, format_of
from ray_torchsource._datasets.tables.frames import HeldBlocks
from ray_torchsource._datasets.tables.scanning import Scan

# Text up to this size is parsed once, and goes to the workers as Arrow.
HELD_BYTES = 32 * 2**20
_FAMILIES = {"csv": "CSV", "tsv": "CSV", "json": "JSON", "parquet": "Parquet"}
_TABLES = "files that end in .csv, .tsv, .jsonl, .json or .parquet"
_NOTES = ("README", "LICENSE", "Thumbs.db", "desktop.ini")


def open_table(location: StrPath, *, max_errors: int = 0, shuffle: bool = False) -> Table | ParquetDataset:
    """The rows of a file, a folder or a pattern, on disk or on a store.

    Args:
        location: A path or a URI.
        max_errors: How many lines may be malformed. Each becomes a row that fails when it is fetched.
        shuffle: Whether the rows will be fetched in a random order.
    """
    given = os.fspath(location)
    if not given.strip():
        raise ValueError(f"The data's path is empty. Pass a dataset, or the path of {_TABLES}.")
    if given.lower().startswith(("http://", "https://")):
        raise ValueError(f"{redact(given)} is a URL, and a table is read more than once. Download it first.")
    filesystem, path = locate(location)
    root, entries = list_infos(filesystem, path, f"a dataset, or the path or pattern of {_TABLES}")
    found = [entry.path for entry in entries]
    paths = found if found == [root] else _data_files(root, found)
    if _family(path, paths) == "Parquet":
        return ParquetDataset(location)
    if root == path and found != [root]:  # A pattern says which files are meant.
        check_finished(filesystem, root, found, paths, ending_of(PurePath(paths[0])))
        check_one_split(paths)
    return _from_text(filesystem, paths, max_errors=max_errors, shuffle=shuffle)


def _from_text(filesystem: fs.FileSystem, paths: list[str], *, max_errors: int, shuffle: bool) -> Table:
    scan = Scan(filesystem, paths, held_bytes=HELD_BYTES, max_errors=max_errors)
    if (table := scan.table()) is not None:
        return Table(HeldBlocks(table), scan.bad)
    if shuffle:
        raise ValueError(
            f"The table of {paths[0]} has over {HELD_BYTES // 2**20} MiB of text, which is read in order. "
            "Leave out shuffle=True, or pass the table as a frame."
        )
    return Table(FileBlocks(filesystem, scan), scan.bad)


def _family_of(path: str) -> str | None:
    return _FAMILIES.get(format_of(PurePath(path)) or "")


def _data_files(root: str, found: list[str]) -> list[str]:
    """Without hidden files and notes. A `.json` file is a note unless it lies among JSON files alone."""
    paths = [path for path in found if is_data(root, path) and PurePosixPath(path).name not in _NOTES]
    if all(_family_of(path) == "JSON" for path in paths):
        return [path for path in found if _family_of(path) == "JSON" and not is_hidden(root, path)]
    return paths


def _family(name: str, paths: list[str]) -> str:
    """The one format of all files. CSV and TSV count as one."""
    if not paths:
        raise FileNotFoundError(
            f"{name} holds no table. Pass a dataset, or the path or pattern of {_TABLES}."
        )
    examples = {_family_of(path): path for path in reversed(paths)}
    if None in examples:
        raise ValueError(
            f"{examples[None]} is no table. A path or pattern as the data names only {_TABLES}. For other "
            "files pass a dataset: ImageFolder(path), AudioFolder, VideoFolder, TarDataset or Files."
        )
    if len(examples) > 1:
        one, other = sorted(examples.values())[:2]
        raise ValueError(f"{one} and {other} differ in their format. Name one table's files with a pattern.")
    return str(next(iter(examples)))
