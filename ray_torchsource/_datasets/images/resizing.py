"""`Resize` and then `CenterCrop`, without resizing most of what the crop drops."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from ray_torchsource._core.checks import whole_number
from ray_torchsource._core.torch_compat.images import resized_start

Size = tuple[int, int]  # Height and width.
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")


def checked_size(name: str, size: Any) -> int | Size | None:
    """A user's size, as one side or as both."""
    if size is None:
        return None
    sides = [whole_number(name, side) for side in (size if isinstance(size, list | tuple) else [size])]
    if len(sides) not in (1, 2):
        raise ValueError(f"{name} must be a number of pixels, or (height, width), but got {size!r}.")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def checked_crop(crop: Any) -> Size | None:
    side = checked_size("crop", crop)
    return (side, side) if isinstance(side, int) else side


def resized_size(height: int, width: int, resize: int | Size | None) -> Size:
    """The size that torchvision's `Resize` gives."""
    if not isinstance(resize, int):
        return resize or (height, width)
    longer = int(resize * max(height, width) / min(height, width))
    return (longer, resize) if width <= height else (resize, longer)


def resized_crop(pixels: np.ndarray, size: Size, crop: Size, interpolation: str = "bilinear") -> torch.Tensor:
    """From rows of pixels of three or four bytes, to RGB with the channels first."""
    if interpolation != "bilinear" and pixels.shape[:2] != size:
        # These overshoot or pick, so only Pillow's own order and rounding give a model the pixels it knows.
        image = Image.fromarray(pixels[..., :3])
        pixels = np.asarray(image.resize(size[::-1], Image.Resampling[interpolation.upper()]))
    top, left = margins = _margin(size[0], crop[0]), _margin(size[1], crop[1])
    # Down first, unless that adds rows: a pixel costs a third as much that way as across.
    for axis in (0, 1) if size[0] <= len(pixels) else (1, 0):
        pixels = _resized_part(pixels, axis, size[axis], max(margins[axis], 0), margins[axis] + crop[axis])
    cropped = (np.empty if pixels.shape[:2] == crop else np.zeros)((3, *crop), np.uint8)
    inside = cropped[:, max(-top, 0) :, max(-left, 0) :][:, : pixels.shape[0], : pixels.shape[1]]
    if pixels.strides[1:] == (4, 1):  # NumPy narrows words faster than it picks bytes.
        words = pixels.view("<u4")[..., 0].copy()
        for channel in inside[:2]:
            channel[:] = words
            words >>= 8
        inside[2] = words
    else:
        inside[:] = pixels[..., :3].transpose(2, 0, 1)
    return torch.from_numpy(cropped)


def _margin(length: int, wanted: int) -> int:
    """Where CenterCrop begins. It pads an image that is too small, and then this is negative."""
    return round((length - wanted) / 2) if wanted <= length else -((wanted - length) // 2)


def _resized_part(pixels: np.ndarray, axis: int, length: int, start: int, stop: int) -> np.ndarray:
    """`[start:stop]` of one axis, as if all of it were resized to `length`."""
    if pixels.shape[axis] != length:
        pixels = pixels if pixels.flags.c_contiguous and pixels.flags.writeable else pixels.copy()
        # Unlike `[None]`, this gives the batch the stride by which torch knows channels_last.
        batch = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
        pixels = resized_start(batch, axis, length, stop).numpy()[0].transpose(1, 2, 0)
    return pixels[:, start:stop] if axis else pixels[start:stop]
