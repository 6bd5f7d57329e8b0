"""The dataset of video files, and the `Video` that each of its samples holds."""

import hashlib
import io
import math
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import IO, Any

import numpy as np
import torch
from xxhash import xxh3_128

from ray_torchsource._columns.pickling import NeverStored
from ray_torchsource._core.checks import require
from ray_torchsource._core.ranges import RangeReader
from ray_torchsource._core.system import refuse_windows
from ray_torchsource._datasets.files.dataset import FileDataset, Sample
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.files.layout import FileKind
from ray_torchsource._datasets.files.listing import Source
from ray_torchsource._datasets.images.opening import check_pixels
from ray_torchsource._datasets.images.resizing import (
    Size,
    checked_crop,
    checked_size,
    resized_crop,
    resized_size,
)
from ray_torchsource._datasets.media.sampling import sampled_frames

MOST_DOWNLOADED_BYTES = 2**34
VIDEOS = FileKind(
    "video",
    endings=(
        ".mp4",
        ".m4v",
        ".mov",
        ".3gp",
        ".mkv",
        ".webm",
        ".avi",
        ".ts",
        ".mts",
        ".m2ts",
        ".flv",
        ".wmv",
        ".ogv",
    ),
    unread_endings=(".mpg", ".mpeg", ".vob", ".mxf", ".rm", ".rmvb"),
)


class VideoFolder(FileDataset):
    """The videos in a folder, as dicts of `video`, `label` and `path`. A job stores a row for each frame.

    A loop over a sample's `video` decodes its frames, as dicts of `image` (RGB, uint8, channels first) and
    `seconds`.

    Args:
        root: A folder, a glob pattern or a URI, or a list of paths, URIs or http(s) URLs.
        fps: The first frame in each 1 / fps seconds is taken. With None, every frame is.
        resize: As for torchvision's `Resize`: the shorter side, or (height, width).
        crop: As for `CenterCrop`, after the resize.
    """

    _kind = VIDEOS
    _later_fields = ("image", "seconds")
    _fetches_early = False  # A video may be gigabytes.

    def __init__(
        self,
        root: Source,
        *,
        fps: float | None = 1,
        resize: int | Sequence[int] | None = None,
        crop: int | Sequence[int] | None = None,
    ) -> None:
        refuse_windows("VideoFolder")
        require("av", extra="video")
        self._fps = _checked_fps(fps)
        self._resize = checked_size("resize", resize)
        self._crop = checked_crop(crop)
        super().__init__(root)

    def _fetch(self, file: File) -> "Video":
        return Video(file, self._fps, self._resize, self._crop)

    def _fields(self, file: File, content: "Video") -> Sample:
        return {"video": content}

    @staticmethod
    def _expand(sample: Any) -> Iterator[Sample]:
        """Each frame of a sample, with the sample's other fields."""
        if not (isinstance(sample, Mapping) and isinstance(sample.get("video"), Video)):
            yield sample  # A subclass has made something else of the video.
            return
        shared = {name: value for name, value in sample.items() if name != "video"}
        for frame in sample["video"]:
            yield frame | shared

    def _settings(self) -> dict[str, Any]:
        return {"fps": self._fps, "resize": self._resize, "crop": self._crop}


def _checked_fps(fps: Any) -> float | None:
    if fps is None:
        return None
    message = f"fps must be a number above 0, or None for every frame, but got {fps!r}."
    if isinstance(fps, bool) or not isinstance(fps, Real):
        raise TypeError(message)
    if not 0 < float(fps) < math.inf:
        raise ValueError(message)
    return float(fps)


@dataclass(init=False)
class Video(NeverStored):
    """The frames of one file. Each loop over it decodes them anew, one at a time.

    Attributes:
        path: The file's key.
        version: What changes with the file: its size and time, or a digest of a URL's content.
        fps, resize, crop: The dataset's.
    """

    # A sample's digest is taken from the fields, and two machines compare their samples by `__dict__`.
    # Neither may depend on credentials, nor the second on when each machine got its copy.
    __slots__ = ("__dict__", "_download", "_file", "version")
    refusal = "a video holds its file's location and credentials, and no frames. Loop over it for those"

    path: str
    version: str
    fps: float | None
    resize: int | Size | None
    crop: Size | None

    def __init__(self, file: File, fps: float | None, resize: int | Size | None, crop: Size | None) -> None:
        self.path = file.key
        self.version = f"{file.size} {file.mtime_ns}"
        self.fps = fps
        self.resize = resize
        self.crop = crop
        self._file = file
        self._download = None
        if file.is_url:  # Only its content shows whether it has changed.
            self._download = _Download(file)
            self.version = self._download.digest

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return vars(self), {"_file": self._file, "_download": None, "version": self.version}

    def __deepcopy__(self, copies: dict[int, Any]) -> "Video":
        """Nothing in it changes, and a copy would be downloaded again."""
        return self

    def __iter__(self) -> Iterator[dict[str, Any]]:
        from av.video.reformatter import VideoReformatter

        converter = VideoReformatter()
        turn = None
        with self._opened() as file, self._file.decoding():
            for frame, seconds in sampled_frames(file, self.fps):
                check_pixels(frame.height, frame.width)
                turn = turn or _turn_of(frame)
                pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                yield {"image": self._image(pixels, *turn), "seconds": float(seconds)}

    def _image(self, pixels: np.ndarray, swaps: bool, down: int, across: int) -> torch.Tensor:
        if swaps:
            pixels = pixels.swapaxes(0, 1)
        size = resized_size(pixels.shape[0], pixels.shape[1], self.resize)
        check_pixels(*size)
        return resized_crop(pixels[::down, ::across], size, self.crop or size)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        """The file on a disk, where its headers can be checked without a request for each."""
        if self._file.is_url:
            download = self._download or _Download(self._file)
            if download.digest != self.version:
                raise OSError(f"{self._file} has changed since its sample was fetched. Fetch it again.")
            yield download.open()
        elif self._file.is_local:
            with self._file.open() as file:
                yield file
        else:
            with self._file.open() as remote, tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(remote, copy, 2**24)
                yield copy


class _Download:
    """A URL's content in a temporary file, which has no name and so goes even if the process is killed."""

    def __init__(self, file: File) -> None:
        with tempfile.TemporaryFile() as copy:
            file.download(copy, MOST_DOWNLOADED_BYTES)
            self._size = copy.tell()
            copy.seek(0)
            self.digest = hashlib.file_digest(copy, xxh3_128).hexdigest()  # type: ignore[arg-type]
            self._descriptor = os.dup(copy.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def open(self) -> IO[bytes]:
        """With a position of its own, since two loops or two forks may read at once."""
        return io.BufferedReader(RangeReader(self._read_range, self._size))

    def _read_range(self, start: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, start)


def _turn_of(frame: Any) -> tuple[bool, int, int]:
    """What makes a frame upright: whether rows and columns swap, and then the steps down and across."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    x_to_x, x_to_y, _, y_to_x, y_to_y = struct.unpack_from("=5i", bytes(matrix))
    if abs(x_to_y) > abs(x_to_x):
        return True, _sign(x_to_y), _sign(y_to_x)
    return False, _sign(y_to_y), _sign(x_to_x)


def _sign(number: int) -> int:
    return -1 if number < 0 else 1
