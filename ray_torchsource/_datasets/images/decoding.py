"""An image file's bytes as an upright RGB tensor, resized and cropped. It does not import torchvision."""

import io
from contextlib import suppress

import numpy as np
import simplejpeg
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch.nn import functional

MOST_PIXELS = 150_000_000
Size = tuple[int, int]  # Height and width.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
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
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        raise OSError(f"its {len(content):,} bytes are no image in any of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"it is past the limit of {MOST_PIXELS:,} pixels. {error}") from None
    _check_pixels(image.height, image.width)
    if image.format == "TIFF":  # Its decoder turns the pixels itself, and then drops the tag.
        image.load()
    swaps, down, across = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1), (False, 1, 1))
    size = _resized(*((image.width, image.height) if swaps else (image.height, image.width)), resize)
    _check_pixels(*size)
    pixels = _pixels(image, content, (size[::-1] if swaps else size) if draft else (0, 0))
    pixels = (pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across]
    top, left = (_margin(length, wanted) for length, wanted in zip(size, crop or size, strict=True))
    height, width = crop or size
    # Across first, as torch itself goes, so that only the columns of the crop have to be resized downwards.
    pixels = _interpolated(pixels, (len(pixels), size[1]))[:, max(left, 0) : left + width]
    pixels = _interpolated(pixels, (size[0], pixels.shape[1]))[max(top, 0) : top + height, :, :3]
    cropped = np.zeros((3, height, width), np.uint8)
    rows, columns = (
        slice(max(-at, 0), max(-at, 0) + n) for at, n in zip((top, left), pixels.shape, strict=False)
    )
    cropped[:, rows, columns] = pixels.transpose(2, 0, 1)
    return torch.from_numpy(cropped)


def _check_pixels(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise ValueError(f"{width:,} x {height:,} pixels are past the limit of {MOST_PIXELS:,}")


def _resized(height: int, width: int, resize: int | Size | None) -> Size:
    if not isinstance(resize, int):
        return resize or (height, width)
    longer = int(resize * max(height, width) / min(height, width))
    return (longer, resize) if width <= height else (resize, longer)


def _margin(length: int, wanted: int) -> int:
    """Where CenterCrop begins. It pads an image that is too small, and then this is negative."""
    return round((length - wanted) / 2) if wanted <= length else -((wanted - length) // 2)


def _pixels(image: Image.Image, content: bytes, least: Size) -> np.ndarray:
    """Rows of RGB pixels, perhaps with a fourth byte. The decoder may shrink a JPEG as far as `least`."""
    if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
        with suppress(
            ValueError
        ):  # Pillow forgives the small faults that this refuses, and names the others.
            # Only by these factors is it faster than without.
            fitting = (
                n
                for n in (8, 4, 2)
                if all(least) and image.height >= n * least[0] and image.width >= n * least[1]
            )
            factor = next(fitting, 1)
            return simplejpeg.decode_jpeg(
                content, "RGBX", min_height=image.height // factor, min_width=image.width // factor
            )
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
        return np.repeat((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)[..., None], 3, axis=2)
    return np.asarray(image.convert("RGBA" if "transparency" in image.info else "RGB"))


def _interpolated(pixels: np.ndarray, size: Size) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    batch = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return functional.interpolate(batch, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()
