"""A decoded image's channels as RGB: grey, a palette, CMYK, Lab and alpha."""

import numpy as np
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from ray_torchsource._datasets.images import tiff
from ray_torchsource._datasets.images.deep import deep_values
from ray_torchsource._datasets.images.scaling import from_usual_range, to_8_bits

# By how many levels lossy compression may leave one flat colour uneven.
_NOISE_BY_FORMAT = {"WEBP": 4, "AVIF": 4}


def rgb_pixels(image: ImageFile.ImageFile, content: bytes) -> np.ndarray:
    """Rows of 8-bit RGB pixels, perhaps with a fourth byte, from the image that was loaded from `content`."""
    values = deep_values(image, content)
    narrow = image if values is None else _narrowed(image, values)
    if narrow.mode == "La":  # Pillow converts premultiplied grey to nothing else.
        narrow = narrow.convert("LA")
    if not narrow.has_transparency_data:
        return np.asarray(narrow.convert("RGB"))
    pixels = np.asarray(narrow.convert("RGBA"))
    ink = _only_colour(pixels, noise=_NOISE_BY_FORMAT.get(image.format or "", 0))
    if ink is None:
        return pixels
    return _drawn(ink, alpha=pixels[..., 3:])


def _narrowed(image: Image.Image, values: np.ndarray) -> Image.Image:
    """A deep image's values as an 8-bit image."""
    if values.shape[2] == 1:
        grey = to_8_bits(values[..., 0])
        if isinstance(image, TiffImageFile) and tiff.is_white_at_zero(image):
            grey = 255 - grey
        return Image.fromarray(grey)
    if image.mode == "RGBA":  # An opaque alpha of 65,535 must not set the scale of dim colours.
        pixels = np.dstack([to_8_bits(values[..., :3]), from_usual_range(values[..., 3])])
    else:
        pixels = to_8_bits(values)
    return Image.frombytes(image.mode, image.size, pixels.tobytes())


def _only_colour(pixels: np.ndarray, noise: int) -> np.ndarray | None:
    """The one colour of an RGBA image whose picture lies in its alpha channel alone, or else None."""
    # Two visible colours among a few pixels settle it for nearly every image, at little cost.
    few = pixels[::16, ::16]
    few = few[few[..., 3] > 0]
    if len(few) and not _is_flat(few, noise):
        return None
    colours = pixels[..., :3]
    alpha = pixels[..., 3]
    if alpha.min() == alpha.max():
        return None
    if _is_flat(colours, noise):
        return colours[0, 0]
    # Optimisers blacken invisible pixels. That outlines a solid shape, but not a translucent picture.
    is_visible = alpha > 0
    is_translucent = 2 * np.count_nonzero(alpha == 255) < np.count_nonzero(is_visible)
    if is_translucent and _is_flat(colours[is_visible], noise):
        return colours[is_visible][0]
    return None


def _is_flat(colours: np.ndarray, noise: int) -> bool:
    return all(np.ptp(colours[..., channel]) <= noise for channel in range(3))


def _drawn(ink: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """The alpha channel's picture in its colour: on white if that is dark, and else on black."""
    paper = 255 if ink.mean() < 128 else 0
    cover = alpha / np.float32(255)
    return np.rint(ink * cover + paper * (1 - cover)).astype(np.uint8)
