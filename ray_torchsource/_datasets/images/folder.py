"""The dataset: it decodes each listed image."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ray_torchsource._core.checks import one_of
from ray_torchsource._datasets.files.dataset import FileDataset, Sample
from ray_torchsource._datasets.files.file import File
from ray_torchsource._datasets.files.layout import FileKind
from ray_torchsource._datasets.files.listing import Source
from ray_torchsource._datasets.images.decoding import decode_image
from ray_torchsource._datasets.images.resizing import INTERPOLATIONS, checked_crop, checked_size

IMAGES = FileKind(
    "image",
    endings=(
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif"),
        *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    ),
    unread_endings=(".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw"),
)


class ImageFolder(FileDataset):
    """The images in a folder, as dicts of `image` (RGB, uint8, channels first), `label` and `path`.

    Args:
        root: A folder, a glob pattern or a URI such as s3://bucket/photos, or a list of paths, URIs or
            http(s) URLs.
        resize: As for torchvision's `Resize`: the shorter side, or (height, width).
        crop: As for `CenterCrop`, after the resize.
        draft: Let the JPEG decoder shrink towards `resize`, which is faster and less exact.
        transform: A function of the image's tensor, applied last.
        interpolation: How `resize` works: "bilinear", "bicubic", "lanczos" or "nearest".
    """

    _kind = IMAGES

    def __init__(
        self,
        root: Source,
        *,
        resize: int | Sequence[int] | None = None,
        crop: int | Sequence[int] | None = None,
        draft: bool = False,
        transform: Callable[[torch.Tensor], Any] | None = None,
        interpolation: str = "bilinear",
    ) -> None:
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of an image's tensor, but got {transform!r}.")
        self._resize = checked_size("resize", resize)
        self._crop = checked_crop(crop)
        self._draft = draft
        self._interpolation = one_of("interpolation", interpolation, INTERPOLATIONS)
        self.transform = transform
        super().__init__(root)

    def _fields(self, file: File, content: bytes) -> Sample:
        with file.decoding():
            image = decode_image(
                content, self._resize, self._crop, draft=self._draft, interpolation=self._interpolation
            )
        if self.transform is not None:
            image = self.transform(image)
        return {"image": image}

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"resize": self._resize, "crop": self._crop, "draft": self._draft}
        if self._interpolation != "bilinear":
            settings["interpolation"] = self._interpolation
        return settings
