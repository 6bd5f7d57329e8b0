"""The stored values of a deep image: one with more than 8 bits a channel, or with signed or float values.

Pillow has no mode for 16-bit colour, and keeps only the high byte of each value. So such a file is decoded
twice, once in each byte order, which gives the high bytes and the low ones.
"""

import sys
from collections.abc import Callable

import numpy as np
from PIL import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from ray_torchsource._datasets.images import tiff
from ray_torchsource._datasets.images.opening import load, open_image
from ray_torchsource._datasets.images.scaling import LEAST_LEVELS, count_levels

_NATIVE_ORDER = "L" if sys.byteorder == "little" else "B"
_GREY_PPM = {b"P3": b"P2", b"P6": b"P5"}
_PNG_DEPTH_AT = 24


def deep_values(image: ImageFile.ImageFile, content: bytes) -> np.ndarray | None:
    """Rows of pixels with one value for each of the loaded image's bands, or None for an 8-bit image."""
    if isinstance(image, TiffImageFile):
        return _tiff_values(image, content)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    if image.format == "PNG" and content[_PNG_DEPTH_AT] == 16:
        return _png_colours(image, content)
    if image.format == "PPM" and content[:2] in _GREY_PPM:
        return _ppm_colours(content)
    return None


def _tiff_values(image: TiffImageFile, content: bytes) -> np.ndarray | None:
    if image.mode == "L" and tiff.is_signed(image):
        return np.asarray(image).view(np.int8)[..., None]
    if image.mode == "I" and not tiff.is_signed(image):
        return np.asarray(image).view(np.uint32)[..., None]
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    if tiff.bits(image) != 16:
        return None
    is_compressed = image.info["compression"] != "raw"
    if is_compressed and tiff.has_separate_planes(image):
        return _high_bytes_alone(image)

    order = "L" if content.startswith(b"II") else "B"
    if is_compressed:  # libtiff decodes it, and returns this machine's order.
        order = _NATIVE_ORDER
    other_order = "B" if order == "L" else "L"
    high = _decoded_as(content, lambda mode: _in_order(mode, order))
    low = _decoded_as(content, lambda mode: _in_order(mode, other_order))
    return _joined(high, low)


def _in_order(raw_mode: str, order: str) -> str:
    """A 16-bit raw mode in a byte order. Premultiplied colours stay so, as no byte can be divided alone."""
    bands = raw_mode.partition(";")[0].replace("a", "A")
    return f"{bands};16{order}"


def _high_bytes_alone(image: TiffImageFile) -> np.ndarray:
    """For compressed planes, where Pillow ignores the raw mode, so that the low bytes are out of reach."""
    high = np.asarray(image)
    if count_levels(high[..., :3]) < LEAST_LEVELS:
        raise ValueError(
            "it is a compressed 16-bit TIFF with a plane for each colour, of which Pillow reads only the "
            "high bytes, and those show next to nothing. Save it uncompressed, or with interleaved colours."
        )
    return _joined(high, high)


def _png_colours(image: ImageFile.ImageFile, content: bytes) -> np.ndarray:
    if tiff.raw_mode(open_image(content).tile[0]) == "LA;16B":
        # Grey and alpha have no raw mode in the other order, but their four bytes pass for RGBA.
        stored = _decoded_as(content, lambda _: "RGBA")
        return _joined(stored[..., [0, 0, 0, 2]], stored[..., [1, 1, 1, 3]])
    low = _decoded_as(content, lambda mode: _in_order(mode, "L"))
    return _joined(np.asarray(image), low)


def _ppm_colours(content: bytes) -> np.ndarray | None:
    """Reads a deep colour PPM as a grey one of three times the width, of which Pillow keeps 16 bits."""
    image = open_image(content)
    tile = image.tile[0]
    highest = int(tile.args[-1] or 0) if isinstance(tile.args, tuple) else 255
    if highest <= 255:
        return None
    header = b"%b %d %d %d\n" % (_GREY_PPM[content[:2]], 3 * image.width, image.height, highest)
    grey = header + content[tile.offset :]
    return np.asarray(load(open_image(grey), grey)).reshape(image.height, image.width, 3)


def _decoded_as(content: bytes, new_raw_mode: Callable[[str], str]) -> np.ndarray:
    image = open_image(content)
    image.tile = [tiff.with_raw_mode(tile, new_raw_mode(tiff.raw_mode(tile))) for tile in image.tile]
    return np.asarray(load(image, content))


def _joined(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return (high.astype(np.uint16) << 8) | low
