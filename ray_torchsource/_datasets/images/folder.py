"""The dataset: which files it has, in which order, with which labels."""

import copy
import io
import logging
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
from ray_torchsource._core.listing import list_infos
from ray_torchsource._core.storage import StrPath, locate
from ray_torchsource._datasets.images.decoding import decode_image
from ray_torchsource._datasets.images.resizing import Size

logger = logging.getLogger(__name__)

ENDINGS = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
_UNREAD_ENDINGS = (".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw")
_HIDDEN = (".", "__MACOSX")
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
        self.root, found = list_infos(self._filesystem, path, "a folder of images or a glob pattern")
        if [info.path for info in found] == [self.root]:
            self.root = self.root.rpartition("/")[0]
        files = _images(path, {info.path[len(self.root) + 1 :]: info for info in found})
        # In Arrow and NumPy, which forked workers share without copying.
        self._names = pa.array(list(files), pa.large_string())
        self._states = np.array([(info.size or 0, info.mtime_ns or 0) for info in files.values()], np.int64)
        self.classes = self._classes(list(files))
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}

    def _classes(self, names: list[str]) -> list[str]:
        if (loose := sum("/" not in name for name in names)) == 0:
            # Empty ones too, so that a class without images shifts no other's label.
            infos = self._filesystem.get_file_info(fs.FileSelector(self.root))
            return sorted(i.base_name for i in infos if not (i.is_file or i.base_name.startswith(_HIDDEN)))
        if loose < len(names):
            logger.warning("%s holds images both in folders and beside them, so none has a label.", self.root)
        return []

    def __repr__(self) -> str:
        return f"ImageFolder({self.root!r}, {len(self):,} images, {len(self.classes):,} classes)"

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._sample(name := self._file_of(index), self._read(name))

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        # A subclass's own `__getitem__` must run, though DataLoader prefers this method.
        if (
            isinstance(self._filesystem, fs.LocalFileSystem)
            or type(self).__getitem__ is not ImageFolder.__getitem__
        ):
            return [self[index] for index in indices]
        names = [self._file_of(index) for index in indices]
        self._own_filesystem()
        with ThreadPoolExecutor(_FETCHED_AT_ONCE, thread_name_prefix="rts-images") as threads:
            return list(map(self._sample, names, threads.map(self._read, names)))

    def _file_of(self, index: int) -> str:
        return self._names[int(index)].as_py()

    def _label(self, name: str) -> int | None:
        return self.class_to_idx[name.partition("/")[0]] if self.classes else None

    def _listed(self, indices: NDArray[np.int64]) -> list[Any]:
        """Each file's size, time and label, as it was when the folder was listed."""
        names = self._names.take(indices).to_pylist()
        return [
            (*state, self._label(name))
            for state, name in zip(self._states[indices].tolist(), names, strict=True)
        ]

    def _own_filesystem(self) -> fs.FileSystem:
        if self._process != os.getpid():  # A forked worker must not talk over its parent's connections.
            self._inherited = self._filesystem  # Nor close them.
            self._filesystem, self._process = copy.deepcopy(self._filesystem), os.getpid()
        return self._filesystem

    def _read(self, name: str) -> bytes:
        path, is_local = f"{self.root}/{name}", isinstance(self._filesystem, fs.LocalFileSystem)
        with io.FileIO(path) if is_local else self._own_filesystem().open_input_file(path) as file:
            return file.read()

    def _sample(self, name: str, content: bytes) -> dict[str, Any]:
        try:
            image = self._decode(content)
        except (OSError, ValueError, SyntaxError) as error:  # Pillow raises the last for a damaged PNG.
            kind = ValueError if isinstance(error, ValueError) else OSError
            raise kind(f"{self.root}/{name} could not be decoded: {error}") from error
        label = {} if (number := self._label(name)) is None else {"label": number}
        return {"image": image if self.transform is None else self.transform(image), **label, "path": name}


def _size(name: str, size: Any) -> int | Size | None:
    if size is None:
        return None
    sides = [whole_number(name, side) for side in (size if isinstance(size, list | tuple) else [size])]
    if len(sides) not in (1, 2):
        raise ValueError(f"{name} must be a number of pixels, or (height, width), but got {size!r}.")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def _images(path: str, files: dict[str, fs.FileInfo]) -> dict[str, fs.FileInfo]:
    """In torchvision's order: by class, then by folder, then by name."""
    shown = [name for name in files if not any(part.startswith(_HIDDEN) for part in name.split("/"))]
    if unread := [name for name in shown if name.lower().endswith(_UNREAD_ENDINGS)]:
        logger.warning(
            "%d images such as %s are left out, since their format is not read.", len(unread), unread[0]
        )
    if not (names := [name for name in shown if name.lower().endswith(ENDINGS)]):
        raise FileNotFoundError(f"{path} holds no image. The endings that are read: {', '.join(ENDINGS)}.")
    return {
        n: files[n] for n in sorted(names, key=lambda name: (name.partition("/")[0], *name.rpartition("/")))
    }
