"""`Files`, and the base that it shares with the datasets of images, audio and video."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, ClassVar

import pyarrow as pa
from torch.utils.data import Dataset

from ray_torchsource._datasets.ahead import Guesser, ReadsAhead
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.files.keys import key_of, name_of
from ray_torchsource._datasets.files.layout import FileKind, find_classes
from ray_torchsource._datasets.files.listing import Source, list_files
from ray_torchsource._datasets.files.metadata import find_metadata
from ray_torchsource._datasets.files.upcoming import Started, upcoming_of
from ray_torchsource._datasets.keyed import Hashes, Indices, file_hashes

Sample = dict[str, Any]


class FileDataset(ReadsAhead, Dataset[Sample]):
    """A sample for each listed file: the fields that a subclass makes of it, `label`, `path` and metadata."""

    _kind: ClassVar[FileKind]
    _has_labels: ClassVar[bool] = True
    _later_fields: ClassVar[tuple[str, ...]] = ()  # Those that a sample's rows get when it is expanded.
    _fetches_early: ClassVar[bool] = True  # Whether files are fetched before their batch is asked for.

    def __init__(self, source: Source) -> None:
        self._files = list_files(source, self._kind)
        self.root = self._files.root
        self._metadata = find_metadata(self._files)
        self.classes = self._find_classes()
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        if self._fetches_early and not self._files.is_local:
            self._guesser = Guesser()

    def __repr__(self) -> str:
        facts = [f"{len(self._files):,} {self._kind.noun}s"]
        if self.root is not None:
            facts.insert(0, repr(self.root))
        if self._has_labels:
            facts.append(f"{len(self.classes):,} classes")
        return f"{type(self).__name__}({', '.join(facts)})"

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Sample:
        file = self._files[index]
        if file.is_local:
            return self._sample(index, file, self._fetch(file))
        self._guess_after([index])
        return self._sample(index, file, self._fetched(int(index), file, {}))

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        if self._files.is_local:
            return [self[index] for index in indices]
        # A subclass's own `__getitem__` must run, though DataLoader prefers this method.
        if type(self).__getitem__ is not FileDataset.__getitem__:
            return self._announced_samples(indices)
        self._announce(indices)
        self._guess_after(indices)
        taken: dict[int, Started] = {}
        samples = []
        try:
            for index in map(int, indices):
                file = self._files[index]
                samples.append(self._sample(index, file, self._fetched(index, file, taken)))
        except Exception:
            upcoming_of(self._files).put_back(taken)
            raise
        return samples

    def _announce(self, indices: Sequence[int]) -> None:
        if len(self) == len(self._files):  # A subclass with a length of its own has other indices.
            upcoming_of(self._files).announce(self._files, map(int, indices), self._fetch)

    def _fetched(self, index: int, file: File, taken: dict[int, Started]) -> Any:
        """What `_fetch` gives, from the file's request if it was announced. That is noted in `taken`."""
        upcoming = upcoming_of(self._files)
        started = taken.get(index) or upcoming.take(index, self._fetch)
        if started is None:
            return upcoming.fetch_now(file, self._fetch)
        taken[index] = started
        return started.outcome.result()

    def _fetch(self, file: File) -> Any:
        """The part of making a sample that waits for a server. Many run at a time, in threads.

        What it gives may go to `_fields` twice.
        """
        return file.read()

    def _fields(self, file: File, content: Any) -> Sample:
        """The sample's first fields, from what `_fetch` gave."""
        raise NotImplementedError

    def _sample(self, index: int, file: File, content: Any) -> Sample:
        sample = self._fields(file, content)
        if self.classes:
            sample["label"] = self._label(file.key)
        sample["path"] = file.key
        if self._metadata is not None:
            for name, value in self._metadata.row(index).items():
                while name in sample or name in self._later_fields:
                    name = f"metadata_{name}"
                sample[name] = value
        return sample

    def _find_classes(self) -> list[str]:
        store = self._files.stores[0]
        if not self._has_labels or self.root is None or store is None:
            return []
        if self._metadata is not None and "label" in self._metadata.names:
            return []
        names = [name_of(key) for key in self._files.keys.to_pylist()]
        return [key_of(name) for name in find_classes(store.filesystem, self.root, names, self._kind)]

    def _label(self, key: str) -> int | None:
        if not self.classes:
            return None
        folder = name_of(key).partition("/")[0]
        return self.class_to_idx[key_of(folder)]

    def _keyed(self) -> "_KeyedFiles":
        return _KeyedFiles(self)


class Files(FileDataset):
    """Any files, as dicts of `data` (the bytes) and `path`.

    Args:
        source: A folder, a glob pattern or a URI, or a list of paths, URIs or http(s) URLs.
        load: A function of an open binary file. The fields of the dict that it returns take the place of
            `data`, and any other value becomes `data`.
    """

    _kind = FileKind("file")
    _has_labels = False

    def __init__(self, source: Source, load: Callable[[IO[bytes]], Any] | None = None) -> None:
        if not (load is None or callable(load)):
            raise TypeError(f"load must be a function of an open binary file, but got {load!r}.")
        self.load = load
        super().__init__(source)

    def _fetch(self, file: File) -> bytes | None:
        if self.load is not None and file.is_local:  # `load` may want only the header of a huge file.
            return None
        return file.read()

    def _fields(self, file: File, content: bytes | None) -> Sample:
        if self.load is None:
            return {"data": content}
        if content is None:
            loaded = self.load(_LentFile(file.open().detach()))  # type: ignore[attr-defined]
        else:
            copy = io.BytesIO(content)
            copy.name = file.key  # Some readers go by the ending.
            loaded = self.load(copy)
        if not isinstance(loaded, Mapping):
            return {"data": loaded}
        if "path" in loaded:
            raise ValueError(
                f"load gave a field called 'path' for {file}, which is the file's key. Rename it."
            )
        return dict(loaded)

    def _settings(self) -> dict[str, Any]:
        return {"load": self.load}


class _LentFile(io.BufferedReader):
    """Stays open while anything holds it, since a reader such as Pillow's goes on after it has returned."""

    def __del__(self) -> None:
        self.close()


class _KeyedFiles:
    """The keys and stamps of a `FileDataset`, from what was listed."""

    kind = "the path"
    field = "path"

    def __init__(self, dataset: FileDataset) -> None:
        self._dataset = dataset
        self._files = dataset._files

    def __len__(self) -> int:
        return len(self._files)

    def keys(self, indices: Indices) -> pa.Array:
        return self._files.keys.take(indices)

    def stamps(self, indices: Indices) -> Hashes | None:
        if not self._files.has_times:
            return None
        sizes = self._files.sizes[indices].tolist()
        times = self._files.times[indices].tolist()
        labels: list[Any] = list(map(self._dataset._label, self.keys(indices).to_pylist()))
        if (metadata := self._dataset._metadata) is not None:
            labels = [f"{label} {row}" for label, row in zip(labels, metadata.texts(indices), strict=True)]
        return file_hashes(zip(sizes, times, labels, strict=True))
