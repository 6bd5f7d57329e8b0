"""The rule by which values of any depth become 8 bits."""

import numpy as np

# With fewer of the 256 levels than this, a picture that had more is as good as gone.
LEAST_LEVELS = 32


def to_8_bits(values: np.ndarray) -> np.ndarray:
    """An image's values as uint8, with one scale for all its channels.

    The values are scaled from their usual range. If some are negative, or too few levels would be left,
    they are stretched from the lowest to the highest instead. If that leaves too few as well, it is an error.
    """
    if values.dtype.kind == "f":
        _check_finite(values)
    lowest = values.min().item()
    highest = values.max().item()
    if lowest >= 0:
        scaled = from_usual_range(values)
        if _keeps_the_picture(values, scaled):
            return scaled
    if lowest == highest:
        return np.zeros(values.shape, np.uint8)
    shares = (values.astype(np.float64) - lowest) / (highest - lowest)
    stretched = np.rint(shares * 255).astype(np.uint8)
    if _keeps_the_picture(values, stretched):
        return stretched
    raise ValueError(
        f"its {len(np.unique(values)):,} different values from {lowest:g} to {highest:g} would merge into "
        f"{count_levels(stretched)} levels in 8 bits, since a few lie far from the rest. "
        "Clip those, such as hot pixels or a no-data value, and save the image again."
    )


def from_usual_range(values: np.ndarray) -> np.ndarray:
    """Values of 0 or more as uint8. The range is 0 to 1 for floats, or the least of 8, 10, 12... bits."""
    highest = values.max().item()
    if values.dtype.kind == "f" and highest <= 1:
        return np.rint(values * 255).astype(np.uint8)
    bits = max(int(highest).bit_length(), 8)
    bits += bits % 2
    if values.dtype.kind == "f":
        return (values / 2.0 ** (bits - 8)).astype(np.uint8)
    return (values >> (bits - 8)).astype(np.uint8)


def count_levels(pixels: np.ndarray) -> int:
    """How many of the 256 levels occur."""
    occurs = np.zeros(256, bool)
    occurs[pixels] = True
    return int(occurs.sum())


def _keeps_the_picture(values: np.ndarray, pixels: np.ndarray) -> bool:
    levels = count_levels(pixels)
    return levels >= LEAST_LEVELS or levels == len(np.unique(values))


def _check_finite(values: np.ndarray) -> None:
    missing = np.count_nonzero(~np.isfinite(values))
    if missing:
        raise ValueError(
            f"{missing:,} of its {values.size:,} values are NaN or infinite, which no colour stands for. "
            "Replace them, as with numpy.nan_to_num, and save the image again."
        )
