"""From the command's inputs to one stream of documents."""

import logging
import os
import reprlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ray_torchsource._core.uris import is_uri
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.remote.folders import Folders
from ray_torchsource._datasets.tables import text
from ray_torchsource._datasets.tables.formats import format_of
from ray_torchsource._jobs.tokenize import formats, hugging_face
from ray_torchsource._jobs.tokenize.columns import Values
from ray_torchsource._jobs.tokenize.inputs import KINDS, find_files, shown
from ray_torchsource._jobs.tokenize.opening import StoreError, with_openers

logger = logging.getLogger(__name__)


class Corpus:
    """The inputs' documents in order, as UTF-8. `empty` and `bad` count those that are left out."""

    def __init__(
        self,
        inputs: Sequence[str],
        *,
        split: str | None = None,
        subset: str | None = None,
        max_errors: int = 0,
        **reading: Any,
    ) -> None:
        self.inputs = list(map(shown, inputs))
        self.empty = 0
        self._documents_read = 0
        self._folders = Folders()
        self._split, self._subset, self._how = (
            split,
            subset,
            formats.Reading(**reading, skip=self._skip, skips_undecodable=max_errors > 0),
        )
        self._max_errors, self.bad, self._part = max_errors, 0, ""
        # A str is a Hugging Face dataset.
        self._parts = [part for name in inputs for part in self._resolve(name)]
        self._sizes = [max(1, p.size) if isinstance(p, File) else 1 for p in self._parts]
        self._total, self._before, self._size = sum(self._sizes), 0, 0
        self._within: Callable[[], float] = float

    @property
    def fraction_read(self) -> float:
        return (self._before + self._size * self._within()) / self._total

    def __iter__(self) -> Iterator[bytes]:
        files = with_openers([part for part in self._parts if isinstance(part, File)])
        for part, size in zip(self._parts, self._sizes, strict=True):
            self._before, self._size = self._before + self._size, size
            before = self._documents_read
            self._within = float
            self._part = part.key if isinstance(part, File) else shown(part)
            try:
                if isinstance(part, File):
                    kind = format_of(Path(part.path))
                    values = formats.read_file(*next(files), kind, self._how, self._watch)
                    yield from self._documents(values, "row" if kind == "parquet" else "line")
                else:
                    values = hugging_face.read_dataset(
                        part, self._subset, self._split, self._how, self._watch
                    )
                    yield from self._documents(values, "row")
            except StoreError as error:
                raise OSError(str(error)) from error
            except ValueError as error:
                raise ValueError(f"{self._part}: {error}") from error
            if self._documents_read == before and len(self._parts) > 1:
                logger.warning("%s holds no text.", self._part)

    def _skip(self, cause: str) -> None:
        if self.bad == self._max_errors:
            fix = (
                f"--max-errors {self.bad} is used up."
                if self.bad
                else "--max-errors N leaves out N such lines."
            )
            raise ValueError(f"{cause} {fix}")
        self.bad += 1
        logger.warning(
            "Left out (%d of --max-errors %d): %s: %s", self.bad, self._max_errors, self._part, cause
        )

    def _watch(self, fraction: Callable[[], float]) -> None:
        self._within = fraction

    def _documents(self, values: Values, unit: str) -> Iterator[bytes]:
        for place, value in values:
            if value is not None and not isinstance(value, str):
                self._skip(
                    f"{unit} {place} holds {reprlib.repr(value)} in {self._how.column!r}, which is not text. "
                    "Name a column of strings with --column."
                )
                continue
            if not value or value.isspace():
                self.empty += 1
                continue
            if len(value) > text.MAX_CHARACTERS:
                self._skip(
                    f"the document at {unit} {place} is over the limit of {text.MAX_CHARACTERS:,} "
                    "characters. Split it."
                )
                continue
            if self._max_errors and formats.UNDECODABLE in value:
                self._skip(
                    f"{unit} {place} is not {self._how.encoding or 'UTF-8'} text. If others fail too, "
                    "pass --encoding."
                )
                continue
            self._documents_read += 1
            try:
                encoded = value.encode()
            except UnicodeEncodeError:  # Half of a surrogate pair, as in text that was cut inside an emoji.
                encoded = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
            yield encoded

    def _resolve(self, name: str) -> Sequence[File | str]:
        folders = self._folders
        store, path = folders.locate(name)
        if folders.is_folder(store, path) and (
            self._split or self._subset or hugging_face.is_saved(folders, store, path)
        ):
            return [name if is_uri(name) else os.path.expanduser(name)]
        if not (files := find_files(name, store, path)):
            if _could_be_on_hub(name):
                return [name]
            raise FileNotFoundError(f"--input {shown(name)} does not exist, or holds no {KINDS}.")
        if self._subset or self._split not in (None, "train"):
            raise ValueError(
                f"{shown(name)} is read whole: --split and --subset are for Hugging Face datasets."
            )
        return files


def _could_be_on_hub(name: str) -> bool:
    """A mistyped path should fail here, and not be sent to the Hub."""
    parts = name.split("/")
    looks_local = os.path.exists(parts[0]) or format_of(Path(name)) or set(name) & set("*?[~\\")
    return len(parts) <= 2 and all(parts) and not looks_local
