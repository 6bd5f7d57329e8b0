"""The loops from pixels to points and back. Importing this compiles them, or loads them from numba's cache.

Each transform goes down the columns of a tile, and then along its rows. All arrays have their channels last,
so the innermost loops run over those, as vector instructions. The tiles of a batch are numbered image by
image and row by row.
"""

from typing import Any

import numpy as np

from ray_torchsource._core.jit import compiled
from ray_torchsource._scoring.backend.winograd import FAR, NEAR, POINTS, TILE

_NEAR, _NEAR_2, _NEAR_3 = np.array([NEAR, NEAR**2, NEAR**3], np.float32)
_FAR, _FAR_2, _FAR_3 = np.array([FAR, FAR**2, FAR**3], np.float32)
_SUM = _NEAR_2 + _FAR_2
_PRODUCT = _NEAR_2 * _FAR_2

# Without its runtime, numba counts no references to the views of arrays, which would take most of the time.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "fastmath": {"contract"}}
# Only other loops call these.
_INNER: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_MAPS = "float32[:, :, :, ::1]"
_SPARE = "float32[:, :, ::1]"
_PIXEL = "float32[::1]"


@compiled(**_INNER)
def _to_points(line: Any, points: Any) -> None:
    """From the six pixels in `line`."""
    for channel in range(points.shape[1]):
        x0, x1, x2 = line[0][channel], line[1][channel], line[2][channel]
        x3, x4, x5 = line[3][channel], line[4][channel], line[5][channel]
        near_even = x4 - _FAR_2 * x2
        near_odd = _NEAR * (x3 - _FAR_2 * x1)
        far_even = x4 - _NEAR_2 * x2
        far_odd = _FAR * (x3 - _NEAR_2 * x1)
        points[0, channel] = _PRODUCT * x0 - _SUM * x2 + x4
        points[1, channel] = near_even + near_odd
        points[2, channel] = near_even - near_odd
        points[3, channel] = far_even + far_odd
        points[4, channel] = far_even - far_odd
        points[5, channel] = _PRODUCT * x1 - _SUM * x3 + x5


@compiled(**_INNER)
def _to_pixels(points: Any, column: int, pixels: Any) -> None:
    """From the six points in one column."""
    for channel in range(pixels.shape[1]):
        near_even = points[1, column, channel] + points[2, column, channel]
        near_odd = points[1, column, channel] - points[2, column, channel]
        far_even = points[3, column, channel] + points[4, column, channel]
        far_odd = points[3, column, channel] - points[4, column, channel]
        pixels[0, channel] = points[0, column, channel] + near_even + far_even
        pixels[1, channel] = _NEAR * near_odd + _FAR * far_odd
        pixels[2, channel] = _NEAR_2 * near_even + _FAR_2 * far_even
        pixels[3, channel] = _NEAR_3 * near_odd + _FAR_3 * far_odd + points[5, column, channel]


@compiled(**_INNER)
def _corner(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """A tile's image, and its first row and column."""
    down = (height + TILE - 1) // TILE
    across = (width + TILE - 1) // TILE
    return tile // (down * across), TILE * (tile // across % down), TILE * (tile % across)


@compiled(inline="always")
def _pixel(images: Any, image: int, row: int, column: int, padding: Any) -> Any:
    if 0 <= row < images.shape[1] and 0 <= column < images.shape[2]:
        return images[image, row, column]
    return padding


@compiled(f"void({_MAPS}, int64, {_MAPS}, {_SPARE}, {_PIXEL})", **_OPTIONS)
def evaluate(images: Any, first: int, tiles: Any, half: Any, zeros: Any) -> None:
    """Fills `tiles` with the points of those from the number `first` on. `half` is room for one more."""
    for number in range(len(tiles)):
        image, top, left = _corner(first + number, images.shape[1], images.shape[2])
        for across in range(POINTS):
            column = left + across - 1
            line = (
                _pixel(images, image, top - 1, column, zeros),
                _pixel(images, image, top, column, zeros),
                _pixel(images, image, top + 1, column, zeros),
                _pixel(images, image, top + 2, column, zeros),
                _pixel(images, image, top + 3, column, zeros),
                _pixel(images, image, top + 4, column, zeros),
            )
            _to_points(line, half[across])
        for row in range(POINTS):
            line = (half[0, row], half[1, row], half[2, row], half[3, row], half[4, row], half[5, row])
            _to_points(line, tiles[number, row])


@compiled(f"void({_MAPS}, int64, {_MAPS}, {_MAPS}, {_PIXEL}, {_PIXEL}, float32, {_SPARE})", **_OPTIONS)
def interpolate(
    tiles: Any, first: int, images: Any, residual: Any, bias: Any, zeros: Any, least: Any, half: Any
) -> None:
    """Writes `max(least, pixel + bias + residual)` to `images`. The residual may have no pixels.

    `half` is room for seven columns of four pixels.
    """
    line = half[POINTS]
    for number in range(len(tiles)):
        image, top, left = _corner(first + number, images.shape[1], images.shape[2])
        for across in range(POINTS):
            _to_pixels(tiles[number], across, half[across])
        for down in range(min(TILE, images.shape[1] - top)):
            _to_pixels(half, down, line)
            for across in range(min(TILE, images.shape[2] - left)):
                added = _pixel(residual, image, top + down, left + across, zeros)
                pixel = images[image, top + down, left + across]
                for channel in range(len(pixel)):
                    value = line[across, channel] + bias[channel] + added[channel]
                    pixel[channel] = least if value < least else value
