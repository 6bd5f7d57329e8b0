"""From the command's inputs to one stream of documents."""

import glob
import logging
import os
import reprlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ray_torchsource._core.checks import require
from ray_torchsource._core.storage import is_uri
from ray_torchsource._datasets.tokens import manifest
from ray_torchsource._jobs.tokenize import formats

logger = logging.getLogger(__name__)

_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")
_KINDS = "files that end in .jsonl, .json, .csv, .tsv, .txt or .parquet, plain or compressed"


class Corpus:
    """The inputs' documents in order, as UTF-8. Empty ones are left out, and counted in `empty`."""

    def __init__(
        self,
        inputs: Sequence[str],
        *,
        column: str = "text",
        split: str | None = None,
        subset: str | None = None,
        whole_text: bool = False,
    ) -> None:
        self.inputs, self.empty, self._documents_read = inputs, 0, 0
        self._column, self._split, self._subset, self._whole_text = column, split, subset, whole_text
        # A Path is a file, and a str is a Hugging Face dataset.
        self._parts = [part for name in inputs for part in self._resolve(name)]
        self._sizes = [max(1, p.stat().st_size) if isinstance(p, Path) else 1 for p in self._parts]
        self._total, self._before, self._size = sum(self._sizes), 0, 0
        self._within: Callable[[], float] = float

    @property
    def fraction_read(self) -> float:
        return (self._before + self._size * self._within()) / self._total

    def __iter__(self) -> Iterator[bytes]:
        for part, size in zip(self._parts, self._sizes, strict=True):
            self._before, self._size = self._before + self._size, size
            if isinstance(part, Path):
                values = formats.read_file(part, self._column, self._whole_text, self._watch)
                unit = "row" if formats.format_of(part) == "parquet" else "line"
            else:
                values, unit = self._read_dataset(part), "row"
            before = self._documents_read
            try:
                yield from self._documents(values, unit)
            except ValueError as error:
                raise ValueError(f"{part}: {error}") from error
            if self._documents_read == before and len(self._parts) > 1:
                logger.warning("%s holds no text.", part)

    def _watch(self, fraction: Callable[[], float]) -> None:
        self._within = fraction

    def _documents(self, values: formats.Values, unit: str) -> Iterator[bytes]:
        for place, value in values:
            if value is not None and not isinstance(value, str):
                raise ValueError(
                    f"{unit} {place} holds {reprlib.repr(value)} in {self._column!r}, which is not text. "
                    "Name a column of strings with --column."
                )
            if not value or value.isspace():
                self.empty += 1
                continue
            if len(value) > formats.MAX_CHARACTERS:
                raise ValueError(
                    f"the document at {unit} {place} is over the limit of {formats.MAX_CHARACTERS:,} "
                    "characters. Split it."
                )
            self._documents_read += 1
            try:
                yield value.encode()
            except UnicodeEncodeError as error:
                half = value[error.start]
                raise ValueError(f"{unit} {place} holds {half!r}, half of a character. Remove it.") from error

    def _resolve(self, name: str) -> Sequence[Path | str]:
        if is_uri(name):
            raise ValueError(
                f"--input {name} is a URI, but only local files are read. Copy or mount it first."
            )
        path = Path(name).expanduser()
        if path.is_dir() and (self._split or self._subset or _is_saved_dataset(path)):
            return [str(path)]
        if path.is_dir():
            files = _in_folder(path)
        elif path.exists():
            files = [path]
        else:
            files = [Path(p) for p in sorted(glob.glob(str(path), recursive=True)) if _is_input(Path(p))]
        if not files:
            if _could_be_on_hub(name):
                return [name]
            raise FileNotFoundError(f"--input {name} does not exist, or holds no {_KINDS}.")
        if not formats.format_of(files[0]):
            raise ValueError(f"{name} has an unknown ending. --input takes {_KINDS}.")
        if self._subset or self._split not in (None, "train"):
            raise ValueError(f"{name} is read whole: --split and --subset are for Hugging Face datasets.")
        return files

    def _read_dataset(self, name: str) -> formats.Values:
        dataset, done = self._load_dataset(name), 0
        column = formats.need_column(dataset.column_names, self._column)
        self._watch(lambda: done / max(1, len(dataset)))
        for batch in dataset.select_columns(column).with_format("arrow").iter(1024):
            yield from enumerate(batch[column].to_pylist(), done + 1)
            done += len(batch)

    def _load_dataset(self, name: str) -> Any:
        datasets, split = require("datasets", extra="tokenize"), self._split or "train"
        try:
            if not _is_saved_dataset(Path(name)):
                return datasets.load_dataset(name, self._subset, split=split)
            saved = datasets.load_from_disk(name)
        except Exception as error:  # The library raises many kinds, and wraps the one that tells the cause.
            cause = " ".join(str(error.__cause__ or error).split())
            raise ValueError(f"it is no file, and did not load as a Hugging Face dataset: {cause}") from error
        splits = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
        if self._split is None and len(splits) == 1:
            return next(iter(splits.values()))
        if split not in splits:
            raise ValueError(f"it has no split {split!r}, only {', '.join(splits)}. Name one with --split.")
        return splits[split]


def _is_saved_dataset(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SAVED_DATASET_FILES)


def _is_input(path: Path) -> bool:
    return bool(formats.format_of(path)) and not path.name.endswith(manifest.SUFFIX) and path.is_file()


def _in_folder(folder: Path) -> list[Path]:
    # Unlike Path.glob, this leaves out hidden files, such as editors' backups and macOS's "._" copies.
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))
    return [folder / name for name in names if _is_input(folder / name)]


def _could_be_on_hub(name: str) -> bool:
    """A mistyped path should fail here, and not be sent to the Hub."""
    parts = name.split("/")
    looks_local = os.path.exists(parts[0]) or formats.format_of(Path(name)) or set(name) & set("*?[~\\")
    return len(parts) <= 2 and all(parts) and not looks_local
