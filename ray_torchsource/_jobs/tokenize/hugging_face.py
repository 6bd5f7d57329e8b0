"""A split of a Hugging Face dataset. The library finds its files, and we read those that it would mishandle.

It opens Parquet and Arrow with every registered extension type, some of which unpickle, and in a CSV it takes
the text `NA` for a null.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray_torchsource._core.checks import require
from ray_torchsource._core.listing import list_folder
from ray_torchsource._core.storage import Store
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.remote.folders import Folders
from ray_torchsource._datasets.tables.formats import format_of
from ray_torchsource._jobs.tokenize.columns import Values, need_column
from ray_torchsource._jobs.tokenize.formats import Reading, Watch, read_file
from ray_torchsource._jobs.tokenize.opening import with_openers

_ONE, _SEVERAL = "state.json", "dataset_dict.json"


def is_saved(folders: Folders, store: Store, folder: str) -> bool:
    return any(folders.file(store, f"{folder}/{name}") for name in (_ONE, _SEVERAL))


def read_dataset(name: str, subset: str | None, split: str | None, how: Reading, watch: Watch) -> Values:
    """`name` is a folder's path or URI, or a dataset on the Hub."""
    folders = Folders()
    store, folder = folders.locate(name)
    if is_saved(folders, store, folder):
        files = _saved_files(folders, store, folder, split)
        yield from _read_files(files, ["arrow"] * len(files), how, watch)
    elif store.is_local:
        yield from _read_with_the_library(name, subset, split, how, watch)
    else:  # The library finds a split's files only on a disk.
        with tempfile.TemporaryDirectory(prefix="rts-dataset-") as copy:
            _download(store, folder, copy)
            yield from _read_with_the_library(copy, subset, split, how, watch)


def _download(store: Store, folder: str, target: str) -> None:
    entries = [
        entry for entry in list_folder(store.filesystem, folder, recursive=True) if not entry.is_folder
    ]
    # An object's name may hold `..`, which would lead out of the target.
    entries = [entry for entry in entries if ".." not in entry.path.split("/")]
    files = [
        File(entry.path[len(folder) + 1 :], store, entry.path, entry.size, entry.mtime_ns)
        for entry in entries
    ]
    for file, opened in with_openers(files):
        path = Path(f"{target}/{file.key}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with opened() as source, path.open("wb") as copy:
            shutil.copyfileobj(source, copy)


def _read_with_the_library(
    name: str, subset: str | None, split: str | None, how: Reading, watch: Watch
) -> Values:
    datasets = require("datasets", extra="tokenize")
    # The library takes a folder called `text` or `json` for its loader, and reads the working directory.
    name = os.path.abspath(name) if os.path.isdir(name) else name
    with _loading():
        builder = datasets.load_dataset_builder(name, subset)
    config, kind = builder.config, builder.name
    splits = {str(key): files for key, files in (config.data_files or {}).items()}
    is_plain_csv = kind == "csv" and not (config.names or config.column_names)
    if kind in ("parquet", "arrow") or (
        is_plain_csv and all(format_of(Path(f)) for v in splits.values() for f in v)
    ):
        if getattr(config, "filters", None):
            raise ValueError(
                "its configuration filters the rows. Save the split with save_to_disk, and name that."
            )
        files = list(splits[_choose(splits, split or "train")])
        with _loading():
            paths = datasets.DownloadManager().download(files)
        kinds = [format_of(Path(file)) if is_plain_csv else kind for file in files]
        folders = Folders()
        return _read_files([_existing(folders, *folders.locate(path)) for path in paths], kinds, how, watch)
    with _loading():
        options = {"encoding": how.encoding} if how.encoding else {}
        dataset = datasets.load_dataset(name, subset, split=split or "train", **options)
    return _read_loaded(dataset, how.column, watch)


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library raises many kinds, and wraps the one that tells the cause.
        cause = " ".join(str(error.__cause__ or error).split())
        raise ValueError(f"it is no file, and did not load as a Hugging Face dataset: {cause}") from error


def _choose(splits: Collection[str], split: str | None) -> str:
    if split is None and len(splits) == 1:
        return next(iter(splits))
    if (split := split or "train") not in splits:
        raise ValueError(f"it has no split {split!r}, only {', '.join(splits)}. Name one with --split.")
    return split


def _saved_files(folders: Folders, store: Store, folder: str, split: str | None) -> list[File]:
    if several := folders.file(store, f"{folder}/{_SEVERAL}"):
        with _loading():
            splits = json.loads(several.read())["splits"]
        folder += f"/{_choose(splits, split)}"
    with _loading():
        state = json.loads(store.read(f"{folder}/{_ONE}"))
        paths = [f"{folder}/{file['filename']}" for file in state["_data_files"]]
    if not several:
        _choose([state.get("_split") or "train"], split)
    return [_existing(folders, store, path) for path in paths]


def _existing(folders: Folders, store: Store, path: str) -> File:
    file = folders.file(store, path)
    if file is None:
        raise ValueError(f"its file {path} is missing. Copy it again.")
    return file


def _read_files(files: list[File], kinds: list[str | None], how: Reading, watch: Watch) -> Values:
    done = 0
    watch(lambda: done / max(1, len(files)))
    for (file, opened), kind in zip(with_openers(files), kinds, strict=True):
        try:
            yield from read_file(file, opened, kind, how, lambda fraction: None)
        except ValueError as error:
            raise ValueError(f"{error} The file is {file}.") from error
        done += 1


def _read_loaded(dataset: Any, column: str, watch: Watch) -> Values:
    column, done = need_column(dataset.column_names, column), 0
    watch(lambda: done / max(1, len(dataset)))
    for batch in dataset.select_columns(column).with_format("arrow").iter(1024):
        yield from enumerate(batch[column].to_pylist(), done + 1)
        done += len(batch)
