"""The fast way to decode an 8-bit grey or colour JPEG, by simplejpeg."""

from contextlib import suppress

import numpy as np
import simplejpeg
from PIL import Image

from ray_torchsource._datasets.images.resizing import Size

# JFIF, a colour profile, Adobe's and Photoshop's notes, a comment, the tables, and 8-bit frames.
_BARE_SEGMENTS = {
    bytes([0xFF, kind]) for kind in (0xE0, 0xE2, 0xED, 0xEE, 0xFE, 0xDB, 0xC4, 0xDD, 0xC0, 0xC2)
}
START = b"\xff\xd8"
SCAN = b"\xff\xda"


def size_if_bare(content: bytes) -> Size | None:
    """The size of a grey or colour JPEG without EXIF and XMP. Pillow takes ten times as long to find it."""
    if not content.startswith(START):
        return None
    at = 2
    while content[at : at + 2] in _BARE_SEGMENTS:
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    if content[at : at + 2] == SCAN:
        with suppress(ValueError):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            return (height, width) if colours in ("YCbCr", "Gray") else None
    return None


def is_grey_or_rgb(image: Image.Image) -> bool:
    """Whether this is a JPEG that `fast_pixels` takes. Of an MPO file it decodes the main photo."""
    return image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")


def fast_pixels(content: bytes, stored: Size, least: Size) -> np.ndarray | None:
    """Rows of RGB pixels with a fourth byte, or None for a file with a fault. They may shrink to `least`."""
    # Only by these factors is it faster than without.
    factor = next((n for n in (8, 4, 2) if stored[0] >= n * least[0] and stored[1] >= n * least[1]), 1)
    try:
        return simplejpeg.decode_jpeg(
            content, "RGBX", min_height=stored[0] // factor, min_width=stored[1] // factor
        )
    except ValueError:
        return None
