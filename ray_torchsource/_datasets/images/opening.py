"""Opening and loading a file with Pillow, with errors that name the real cause."""

import io
from contextlib import suppress

from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from ray_torchsource._datasets.images import tiff

MOST_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


def open_image(content: bytes) -> ImageFile.ImageFile:
    """The file's picture with its header read, and its pixels not yet decoded."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        raise _unidentified(content) from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"it is past the limit of {MOST_PIXELS:,} pixels. {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise errors of many kinds for a damaged file.
        raise _unreadable(content, error) from error
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        page = tiff.only_page(content)
        try:
            tiff.prepare(image, page)
        except Exception as error:
            raise _unreadable(content, error) from error
    check_pixels(image.height, image.width)
    return image


def load(image: ImageFile.ImageFile, content: bytes) -> ImageFile.ImageFile:
    """The image that was opened from `content`, with its pixels decoded."""
    try:
        image.load()
    except MemoryError:
        raise
    except Exception as error:
        raise _unreadable(content, error) from error
    return image


def check_pixels(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise ValueError(f"{width:,} x {height:,} pixels are past the limit of {MOST_PIXELS:,}")


def _format_of(content: bytes) -> str | None:
    """The format that the file's first bytes announce."""
    Image.init()
    for name in _FORMATS:
        if name in Image.OPEN:
            _, accepts = Image.OPEN[name]
            with suppress(IndexError):
                if accepts is not None and accepts(content[:16]):
                    return name
    return None


def _unidentified(content: bytes) -> OSError:
    """The error for a file that `Image.open` refused. It drops the reason, so the reader is asked again."""
    name = _format_of(content)
    if name is not None:
        reader, _ = Image.OPEN[name]
        try:
            reader(io.BytesIO(content), "")
        except Exception as error:
            return _unreadable(content, error)
    return OSError(f"its {len(content):,} bytes are no image in any of {', '.join(_FORMATS)}")


def _unreadable(content: bytes, cause: Exception) -> OSError:
    name = _format_of(content) or "image"
    layout = tiff.describe(content) if name == "TIFF" else ""
    return OSError(
        f"Pillow cannot read this {name} file{layout}: {str(cause).rstrip('.')}. "
        "If it is damaged, fetch it again. If it is sound, convert it to an 8-bit PNG or JPEG."
    )
