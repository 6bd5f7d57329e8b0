"""A split of a Hugging Face dataset. The library finds its files, and we read those that it would mishandle.

It opens Parquet and Arrow with every registered extension type, some of which unpickle, and in a CSV it takes
the text `NA` for a null.
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray_torchsource._core.checks import require
from ray_torchsource._datasets.tables.formats import format_of
from ray_torchsource._jobs.tokenize.columns import Values, need_column
from ray_torchsource._jobs.tokenize.formats import Reading, Watch, read_file

_ONE, _SEVERAL = "state.json", "dataset_dict.json"


def is_saved(folder: Path) -> bool:
    return (folder / _ONE).is_file() or (folder / _SEVERAL).is_file()


def read_dataset(name: str, subset: str | None, split: str | None, how: Reading, watch: Watch) -> Values:
    if is_saved(Path(name)):
        return _read_files([(path, "arrow") for path in _saved_files(Path(name), split)], how, watch)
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
            paths = map(Path, datasets.DownloadManager().download(files))
        kinds = [format_of(Path(file)) if is_plain_csv else kind for file in files]
        return _read_files(list(zip(paths, kinds, strict=True)), how, watch)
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


def _saved_files(folder: Path, split: str | None) -> list[Path]:
    if several := (folder / _SEVERAL).is_file():
        with _loading():
            splits = json.loads((folder / _SEVERAL).read_bytes())["splits"]
        folder /= _choose(splits, split)
    with _loading():
        state = json.loads((folder / _ONE).read_bytes())
        files = [folder / file["filename"] for file in state["_data_files"]]
    if not several:
        _choose([state.get("_split") or "train"], split)
    return files


def _read_files(files: list[tuple[Path, str | None]], how: Reading, watch: Watch) -> Values:
    done = 0
    watch(lambda: done / max(1, len(files)))
    for path, kind in files:
        try:
            yield from read_file(path, kind, how, lambda fraction: None)
        except ValueError as error:
            raise ValueError(f"{error} The file is {path}.") from error
        done += 1


def _read_loaded(dataset: Any, column: str, watch: Watch) -> Values:
    column, done = need_column(dataset.column_names, column), 0
    watch(lambda: done / max(1, len(dataset)))
    for batch in dataset.select_columns(column).with_format("arrow").iter(1024):
        yield from enumerate(batch[column].to_pylist(), done + 1)
        done += len(batch)
