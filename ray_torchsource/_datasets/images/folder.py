"""The dataset: it fetches each listed image, and gives it with its label and path."""

import copy
import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pyarrow import fs
from torch.utils.data import Dataset

from ray_torchsource._core.checks import whole_number
from ray_torchsource._core.listing import path_bytes
from ray_torchsource._core.storage import StrPath, locate
from ray_torchsource._datasets.images.decoding import decode_image
from ray_torchsource._datasets.images.keys import key_of, name_of, printable
from ray_torchsource._datasets.images.layout import find_classes, find_images
from ray_torchsource._datasets.images.resizing import Size
from ray_torchsource._datasets.keyed import Hashes, Indices, file_hashes

_FETCHED_AT_ONCE = 32


class ImageFolder(Dataset[dict[str, Any]]):
    """The images in a folder, as dicts of `image` (RGB, uint8, channels first), `label` and `path`.

    Args:
        root: A folder or a glob pattern: a local path, or a URI such as s3://bucket/photos.
        resize: As for torchvision's `Resize`: the shorter side, or (height, width).
        crop: As for `CenterCrop`, after the resize.
        draft: Let the JPEG decoder shrink towards `resize`, which is faster and less exact.
        transform: A function of the image's tensor, applied last.
    """

    def __init__(
        self,
        root: StrPath,
        *,
        resize: int | Sequence[int] | None = None,
        crop: int | Sequence[int] | None = None,
        draft: bool = False,
        transform: Callable[[torch.Tensor], Any] | None = None,
    ) -> None:
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of an image's tensor, but got {transform!r}.")
        side = _size("crop", crop)
        cropped = (side, side) if isinstance(side, int) else side
        self._decode = partial(decode_image, resize=_size("resize", resize), crop=cropped, draft=draft)
        self.transform = transform
        self._filesystem, path = locate(root)
        self._process = os.getpid()
        self.root, files = find_images(self._filesystem, path)
        # In Arrow and NumPy, which forked workers share without copying.
        self._names = pa.array([key_of(name) for name in files], pa.large_string())
        self._states = np.array([(file.size, file.mtime_ns) for file in files.values()], np.int64)
        self.classes = [key_of(name) for name in find_classes(self._filesystem, self.root, list(files))]
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}

    def __repr__(self) -> str:
        return f"ImageFolder({self.root!r}, {len(self):,} images, {len(self.classes):,} classes)"

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        key = self._file_of(index)
        return self._sample(key, self._read(key))

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        # A subclass's own `__getitem__` must run, though DataLoader prefers this method.
        if (
            isinstance(self._filesystem, fs.LocalFileSystem)
            or type(self).__getitem__ is not ImageFolder.__getitem__
        ):
            return [self[index] for index in indices]
        keys = [self._file_of(index) for index in indices]
        self._own_filesystem()
        with ThreadPoolExecutor(_FETCHED_AT_ONCE, thread_name_prefix="rts-images") as threads:
            return list(map(self._sample, keys, threads.map(self._read, keys)))

    def _file_of(self, index: int) -> str:
        return self._names[int(index)].as_py()

    def _label(self, key: str) -> int | None:
        if not self.classes:
            return None
        folder = name_of(key).partition("/")[0]
        return self.class_to_idx[key_of(folder)]

    def _listed(self, indices: NDArray[np.int64]) -> list[Any]:
        """Each file's size, time and label, as it was when the folder was listed."""
        keys = self._names.take(indices).to_pylist()
        states = self._states[indices].tolist()
        return [(*state, self._label(key)) for state, key in zip(states, keys, strict=True)]

    def _keyed(self) -> "_ListedImages":
        return _ListedImages(self)

    def _own_filesystem(self) -> fs.FileSystem:
        if self._process != os.getpid():  # A forked worker must not talk over its parent's connections.
            self._inherited = self._filesystem  # Nor close them.
            self._filesystem = copy.deepcopy(self._filesystem)
            self._process = os.getpid()
        return self._filesystem

    def _path(self, key: str) -> str:
        return f"{self.root}/{name_of(key)}"

    def _read(self, key: str) -> bytes:
        path = self._path(key)
        if isinstance(self._filesystem, fs.LocalFileSystem):
            with io.FileIO(path if path.isascii() else path_bytes(path)) as file:
                return file.read()
        with self._own_filesystem().open_input_file(path_bytes(path)) as file:
            return file.read()

    def _sample(self, key: str, content: bytes) -> dict[str, Any]:
        try:
            image = self._decode(content)
        except (OSError, ValueError) as error:
            kind = ValueError if isinstance(error, ValueError) else OSError
            raise kind(f"{printable(self._path(key))} could not be decoded: {error}") from error
        if self.transform is not None:
            image = self.transform(image)
        label = self._label(key)
        if label is None:
            return {"image": image, "path": key}
        return {"image": image, "label": label, "path": key}


class _ListedImages:
    """An `ImageFolder`'s keys and stamps."""

    kind = "the path"
    field = "path"

    def __init__(self, folder: ImageFolder) -> None:
        self._folder = folder

    def __len__(self) -> int:
        return len(self._folder._names)

    def keys(self, indices: Indices) -> pa.Array:
        return self._folder._names.take(indices)

    def stamps(self, indices: Indices) -> Hashes:
        return file_hashes(self._folder._listed(indices))


def _size(name: str, size: Any) -> int | Size | None:
    if size is None:
        return None
    sides = [whole_number(name, side) for side in (size if isinstance(size, list | tuple) else [size])]
    if len(sides) not in (1, 2):
        raise ValueError(f"{name} must be a number of pixels, or (height, width), but got {size!r}.")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])
