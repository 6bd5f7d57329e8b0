"""An image file's bytes as an upright RGB tensor, resized and cropped. It does not import torchvision."""

import torch
from PIL import ExifTags, Image

from ray_torchsource._datasets.images import jpeg
from ray_torchsource._datasets.images.channels import rgb_pixels
from ray_torchsource._datasets.images.frames import check_animation
from ray_torchsource._datasets.images.metadata import with_less_metadata
from ray_torchsource._datasets.images.opening import check_pixels, load, open_image
from ray_torchsource._datasets.images.resizing import Size, resized_crop, resized_size

# By EXIF orientation: whether rows and columns swap, and then the steps down and across.
_UPRIGHT = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def decode_image(
    content: bytes,
    resize: int | Size | None,
    crop: Size | None,
    *,
    draft: bool,
    interpolation: str = "bilinear",
) -> torch.Tensor:
    """The picture in a file, as uint8 RGB with the channels first.

    Raises:
        OSError: The file is damaged, or of a kind that is not read.
        ValueError: The picture is too large, or one 8-bit RGB image cannot hold it.
    """
    try:
        return _decode(content, resize, crop, draft, interpolation)
    except OSError as error:
        failure = error
    # Pillow refuses a whole file over metadata that is damaged or large, though the pixels may be sound.
    for plainer in with_less_metadata(content):
        try:
            return _decode(plainer, resize, crop, draft, interpolation)
        except OSError as error:
            failure = error
    raise failure


def _decode(
    content: bytes, resize: int | Size | None, crop: Size | None, draft: bool, interpolation: str
) -> torch.Tensor:
    pixels = None
    orientation = 1
    stored = jpeg.size_if_bare(content)
    if stored is None:
        image = open_image(content)
        stored = image.height, image.width
        if not jpeg.is_grey_or_rgb(image):
            pixels = rgb_pixels(load(image, content), content)
        orientation = _orientation(image)
        if pixels is not None:
            check_animation(image, pixels)
    check_pixels(*stored)

    swaps, down, across = _UPRIGHT[orientation]
    size = resized_size(*_turned(stored, swaps), resize)
    check_pixels(*size)
    if pixels is None:
        least = _turned(size, swaps) if draft else stored
        pixels = jpeg.fast_pixels(content, stored, least)
    if (
        pixels is None
    ):  # Pillow forgives the small faults that the fast decoder refuses, and names the others.
        pixels = rgb_pixels(load(open_image(content), content), content)
    if swaps:
        pixels = pixels.swapaxes(0, 1)
    return resized_crop(pixels[::down, ::across], size, crop or size, interpolation)


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation, or 1 if none can be read. A loaded TIFF has none, since its decoder turns it."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return orientation if orientation in _UPRIGHT else 1
    except Exception:  # Pillow's EXIF parser raises errors of many kinds for junk.
        return 1


def _turned(size: Size, swaps: bool) -> Size:
    return size[::-1] if swaps else size
