"""The rule for animations: the first frame stands for the file, unless it is blank."""

import logging
from functools import cache

import numpy as np
from PIL import Image

logger = logging.getLogger(__name__)

# Not MPO: a phone's further frames are previews, depth maps or gain maps of the one photo.
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")


def check_animation(image: Image.Image, first_frame: np.ndarray) -> None:
    """Refuses an animation whose first frame is blank, and warns that others lose their later frames."""
    if not _is_animated(image):
        return
    colours = first_frame[..., :3]
    if (colours == colours[0, 0]).all():
        raise ValueError(
            f"it is an animated {image.format} whose first frame is one flat colour, and no other is read. "
            "Save the frame that you want as a file of its own."
        )
    _warn_once(image.format)


def _is_animated(image: Image.Image) -> bool:
    try:
        return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)
    except Exception:  # Pillow looks for a GIF's second frame, and may meet junk after a sound first one.
        return False


@cache
def _warn_once(format_name: str) -> None:
    logger.warning(
        "Some %s files are animated, and ImageFolder reads only the first frame of each. "
        "To use the other frames, save them as files of their own.",
        format_name,
    )
