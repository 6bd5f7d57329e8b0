"""A source as users name it: from its path or URI to its token files, and their side files."""

import os
import posixpath
from fnmatch import fnmatchcase

from ray_torchsource._core.listing import has_wildcard
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.remote.folders import Folders
from ray_torchsource._datasets.splits import check_one_split
from ray_torchsource._datasets.tokens import manifest
from ray_torchsource._datasets.tokens.files import Listed, Recorded

_NANOTRON_SUFFIX = "_input_ids.npy"
_SIDE_FILES = (".idx", ".index", ".metadata", ".loss", manifest.SUFFIX)


class Source:
    """A file, a folder, a prefix or a glob pattern, on a disk or in a store.

    Args:
        location: As the user wrote it.
        folders: Shared by a dataset's sources, so that each folder is listed once.

    Attributes:
        files: Its token files, in order.
    """

    def __init__(self, location: str, folders: Folders) -> None:
        self._folders = folders
        self._store, self._path = folders.locate(location)
        self._recorded: dict[str, Recorded] = {}  # By a shard's path.
        self.files = [self._with_side_files(file) for file in self._find()]

    def __str__(self) -> str:
        return self._path

    @property
    def is_datatrove_folder(self) -> bool:
        first = self.files[0].file.path
        return first.endswith(".ds") and posixpath.dirname(first) == self._path

    @property
    def real_paths(self) -> tuple[str, ...]:
        """The same for each way of naming these files."""
        paths = [listed.file.path for listed in self.files]
        return tuple(map(os.path.realpath, paths) if self._store.is_local else paths)

    def _file(self, path: str) -> File | None:
        return self._folders.file(self._store, path)

    def _find(self) -> list[File]:
        path = self._path
        if not path.endswith(_SIDE_FILES) and (file := self._file(path)):
            return [file]
        prefix = path.removesuffix(_NANOTRON_SUFFIX).removesuffix(manifest.SUFFIX)
        # A prefix wins over a folder of the same name, which often holds the text that it was made from.
        if record := self._file(prefix + manifest.SUFFIX):
            return self._finished_shards(record)
        if self._folders.is_folder(self._store, path):
            return self._in_folder()
        if file := self._file(f"{path.removesuffix('.idx')}.bin") or self._file(path + _NANOTRON_SUFFIX):
            return [file]
        matches = map(self._file, sorted(self._matches(path)))
        files = [file for file in matches if file and not file.path.endswith(_SIDE_FILES)]
        if not files:
            raise FileNotFoundError(
                f"{path} is no token file, folder, pattern that matches any, or prefix that tokenize wrote."
            )
        return files

    def _matches(self, pattern: str) -> list[str]:
        """As in a shell, a wildcard stands for a part of one name, and not for a leading dot."""
        if not has_wildcard(pattern) or self._folders.is_folder(self._store, pattern):
            return [pattern]
        above, wanted = posixpath.split(pattern)
        return [
            entry.path
            for folder in self._matches(above)
            for entry in self._folders.entries(self._store, folder)
            if fnmatchcase(entry.name, wanted) and (wanted.startswith(".") or not entry.name.startswith("."))
        ]

    def _finished_shards(self, record_file: File) -> list[File]:
        prefix = record_file.path.removesuffix(manifest.SUFFIX)
        record = manifest.Manifest.load(record_file)
        if not record.complete:
            raise ValueError(
                f"{prefix} is unfinished: tokenize is still running, or was stopped. "
                "Run the same command again to finish it."
            )
        if not self._store.is_local:  # So that no shard is looked up alone.
            self._folders.entries(self._store, posixpath.dirname(prefix))
        files = []
        for number, shard in enumerate(record.shards):
            path = manifest.shard_path(prefix, number)
            file = self._file(path)
            if file is None:
                raise FileNotFoundError(
                    f"{path} is missing. Run the same tokenize command again to restore it."
                )
            files.append(file)
            self._recorded[path] = Recorded(shard.tokens, record.token_bytes, record.tokenizer)
        return files

    def _in_folder(self) -> list[File]:
        entries = self._folders.entries(self._store, self._path)
        entries = sorted(entry for entry in entries if not (entry.is_folder or entry.name.startswith(".")))
        files = [File(entry.name, self._store, entry.path, entry.size, entry.mtime_ns) for entry in entries]
        for file in files:
            if file.path.endswith(manifest.SUFFIX):
                self._finished_shards(file)
        chosen = [file for file in files if file.path.endswith(".ds")]
        chosen = chosen or [file for file in files if file.path.endswith((".bin", ".npy"))]
        if not chosen:
            raise FileNotFoundError(
                f"{self._path} holds no .ds, .bin or .npy file. Name the folder that holds them, "
                "or make them with `ray-torchsource tokenize`."
            )
        check_one_split([file.path for file in chosen])
        return chosen

    def _with_side_files(self, file: File) -> Listed:
        if file.path.endswith(".ds"):
            index = self._file(f"{file.path}.index")
            metadata = self._file(f"{file.path}.metadata")
            return Listed(file, index, metadata, self._recorded.get(file.path))
        if file.path.endswith(".bin"):
            return Listed(file, self._file(f"{file.path.removesuffix('.bin')}.idx"))
        return Listed(file)
