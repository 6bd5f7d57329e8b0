"""Which convolutions gain from Winograd's algorithm, their filters, and the three steps of a call."""

import math

import numpy as np
import torch
from torch import Tensor, fx

from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._core.torch_compat.onednn import Activation, Geometry
from ray_torchsource._scoring.backend.convolutions import InputChecks
from ray_torchsource._scoring.backend.fusing import Convolution
from ray_torchsource._scoring.backend.winograd import FAR, NEAR, POINTS, TILE

_USUAL = Geometry(stride=[1, 1], padding=[1, 1], dilation=[1, 1], groups=1)
# The products at all points are one convolution of 1 x 1, with a group for each point.
_AT_EACH_POINT = Geometry(stride=[1, 1], padding=[0, 0], dilation=[1, 1], groups=POINTS**2)
_LEAST_CHANNELS = 64  # With fewer, the transforms take all that the products save.
_LEAST_TILES = 16  # In a batch. With fewer, reading the larger filters does.
_MOST_TILES = 128  # In one step, so that its points stay in the CPU's cache.
_LEAST_FILLED = 0.7  # The share of the tiles' pixels that lie inside the image.
_LEAST_VALUES = {Activation(): -math.inf, Activation("relu"): 0.0}  # The activations that the loops do.


def _tiles_of(shape: torch.Size) -> int:
    images, _, height, width = shape
    return images * math.ceil(height / TILE) * math.ceil(width / TILE)


def saved_flops(convolution: Convolution) -> int:
    """In one call. It is 0 for a convolution that the algorithm does not suit."""
    outputs, inputs, *window = convolution.weight.shape
    if window != [3, 3] or convolution.geometry != _USUAL or min(inputs, outputs) < _LEAST_CHANNELS:
        return 0
    shape = convolution.source.meta["shape"]
    tiles = _tiles_of(shape)
    pixels = shape.numel() // inputs
    if tiles < _LEAST_TILES or pixels < _LEAST_FILLED * tiles * TILE**2:
        return 0
    return 2 * inputs * outputs * (9 * pixels - POINTS**2 * tiles)


def filter_bytes(convolution: Convolution) -> int:
    """What its filters take at all the points."""
    return convolution.weight.nbytes // 9 * POINTS**2


def _filters_at_the_points(weight: Tensor) -> Tensor:
    """For each point and output channel, a filter of 1 x 1. They take over the interpolation's divisions."""
    finite = [0.0, NEAR, -NEAR, FAR, -FAR]
    along_an_axis = []
    for point in finite:
        divisor = math.prod(point - other for other in finite if other != point)
        along_an_axis.append([point**power / divisor for power in range(3)])
    along_an_axis.append([0.0, 0.0, 1.0])  # At infinity.
    matrix = torch.from_numpy(np.kron(along_an_axis, along_an_axis).astype(np.float32))
    return (matrix @ weight.reshape(-1, 9).T).view(-1, weight.shape[1], 1, 1)


class WinogradKernel:
    """As `FloatKernel`, but only for inputs of the shape that the graph was recorded with."""

    def __init__(self, convolution: Convolution, finite: set[fx.Node]) -> None:
        from ray_torchsource._scoring.backend.winograd import transforms  # It compiles for a second or two.

        self._transforms = transforms
        self._checks = InputChecks(convolution, finite)
        self._activation = convolution.activation
        shape = convolution.source.meta["shape"]
        self._tiles = _tiles_of(shape)
        # All steps are of one length, since oneDNN would lay the filters out anew for another.
        self._step = math.ceil(self._tiles / math.ceil(self._tiles / _MOST_TILES))
        weight, bias = convolution.folded()
        self._bias = bias.detach().numpy()
        step_shape = torch.Size([1, POINTS**2 * shape[1], self._step, 1])
        self._filters = onednn.packed_filters(_filters_at_the_points(weight), _AT_EACH_POINT, step_shape)

    def __call__(self, source: Tensor, residual: Tensor | None = None) -> Tensor:
        source, residual = self._checks(source, residual)
        images, inputs, height, width = source.shape
        outputs = len(self._bias)
        result = source.new_empty(images, height, width, outputs)
        added = np.empty((0, 0, 0, 0), np.float32) if residual is None else _pixels_of(residual)
        zeros = np.zeros(max(inputs, outputs), np.float32)
        least = _LEAST_VALUES.get(self._activation, -math.inf)

        pixels = _pixels_of(source)
        points = source.new_empty(self._step, POINTS, POINTS, inputs)
        half_evaluated = np.empty((POINTS, POINTS, inputs), np.float32)
        half_interpolated = np.empty((POINTS + 1, TILE, outputs), np.float32)
        for first in range(0, self._tiles, self._step):
            count = min(self._step, self._tiles - first)
            self._transforms.evaluate(pixels, first, points.numpy()[:count], half_evaluated, zeros)
            products = self._multiplied(points)[:count]
            self._transforms.interpolate(
                products, first, result.numpy(), added, self._bias, zeros, least, half_interpolated
            )

        if self._activation not in _LEAST_VALUES:
            self._activation.apply_in_place(result)
        return result.permute(0, 3, 1, 2)

    def _multiplied(self, points: Tensor) -> np.ndarray:
        """From the tiles' points in each input channel, to those in each output channel."""
        as_an_image = points.view(1, self._step, 1, -1).permute(0, 3, 1, 2)
        products = onednn.convolution(as_an_image, self._filters, None, _AT_EACH_POINT, None, Activation())
        return _pixels_of(products).reshape(self._step, POINTS, POINTS, -1)


def _pixels_of(maps: Tensor) -> np.ndarray:
    """The memory of a channels-last tensor."""
    return maps.detach().permute(0, 2, 3, 1).numpy()
