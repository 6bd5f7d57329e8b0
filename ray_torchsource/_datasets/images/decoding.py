"""An image file's bytes as an upright RGB tensor, resized and cropped. It does not import torchvision."""

import io
from contextlib import suppress

import numpy as np
import simplejpeg
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from ray_torchsource._datasets.images.resizing import Size, resized_crop

MOST_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# JFIF, a colour profile, Adobe's and Photoshop's notes, a comment, the tables, and 8-bit frames.
_BARE_SEGMENTS = {
    bytes([0xFF, kind]) for kind in (0xE0, 0xE2, 0xED, 0xEE, 0xFE, 0xDB, 0xC4, 0xDD, 0xC0, 0xC2)
}
_SCAN = b"\xff\xda"
# By EXIF orientation: whether rows and columns swap, and then the steps down and across.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def decode_image(
    content: bytes, resize: int | Size | None, crop: Size | None, *, draft: bool
) -> torch.Tensor:
    """uint8, channels first."""
    image, stored = None, _size_of_bare_jpeg(content)
    if stored is None:
        image = _opened(content)
        stored = image.height, image.width
    _check_pixels(*stored)
    swaps, down, across = _UPRIGHT.get(_orientation(image) if image else 1, (False, 1, 1))
    size = _resized(*(stored[::-1] if swaps else stored), resize)
    _check_pixels(*size)
    pixels = None
    if image is None or (image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")):
        pixels = _jpeg_pixels(content, stored, (size[::-1] if swaps else size) if draft else stored)
    if pixels is None:
        pixels = _pixels(image or _opened(content))
    pixels = (pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across]
    return resized_crop(pixels, size, crop or size)


def _size_of_bare_jpeg(content: bytes) -> Size | None:
    """For a grey or colour JPEG without EXIF and XMP, whose header Pillow would take ten times as long on."""
    if not content.startswith(b"\xff\xd8"):
        return None
    at = 2
    while content[at : at + 2] in _BARE_SEGMENTS:
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    if content[at : at + 2] == _SCAN:
        with suppress(ValueError):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            return (height, width) if colours in ("YCbCr", "Gray") else None
    return None


def _opened(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        raise OSError(f"its {len(content):,} bytes are no image in any of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"it is past the limit of {MOST_PIXELS:,} pixels. {error}") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Its decoder turns the pixels itself, and then drops the tag.
        image.load()
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _check_pixels(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise ValueError(f"{width:,} x {height:,} pixels are past the limit of {MOST_PIXELS:,}")


def _resized(height: int, width: int, resize: int | Size | None) -> Size:
    if not isinstance(resize, int):
        return resize or (height, width)
    longer = int(resize * max(height, width) / min(height, width))
    return (longer, resize) if width <= height else (resize, longer)


def _jpeg_pixels(content: bytes, stored: Size, least: Size) -> np.ndarray | None:
    """Rows of RGB pixels with a fourth byte. The decoder may shrink them as far as `least`."""
    # Only by these factors is it faster than without.
    factor = next((n for n in (8, 4, 2) if stored[0] >= n * least[0] and stored[1] >= n * least[1]), 1)
    try:
        return simplejpeg.decode_jpeg(
            content, "RGBX", min_height=stored[0] // factor, min_width=stored[1] // factor
        )
    except ValueError:  # Pillow forgives the small faults that this refuses, and names the others.
        return None


def _pixels(image: Image.Image) -> np.ndarray:
    """Rows of RGB pixels, perhaps with a fourth byte."""
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
        return np.repeat((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)[..., None], 3, axis=2)
    return np.asarray(image.convert("RGBA" if "transparency" in image.info else "RGB"))
