"""A 3 x 3 convolution on a CPU by Winograd's method, which needs a quarter of the multiplications.

Each 6 x 6 tile of the input and each kernel become their values at six points per axis. There a convolution
is a product, and the products turn back into a 4 x 4 tile of the output.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import torch
from torch import nn
from torch.nn import functional

_POINTS = 0, 1, -1, 0.5, -2  # And infinity. Small numbers of both signs round the least.
_IN, _OUT = 6, 4
_LEAST_CHANNELS = 128  # With fewer, moving the tiles costs more than the products save.
_MOST_BYTES = 256 * 2**20  # For all the kernels, which take four times their weights.
_TILES_PER_THREAD, _MOST_TILES_PER_ROW = 128, 4096


def suited(layers: Iterable[nn.Conv2d]) -> Iterator[nn.Conv2d]:
    room = _MOST_BYTES
    for layer in layers:
        weight, steps = layer.weight, (*layer.stride, *layer.dilation, layer.groups)
        is_plain = set(steps) == {1} and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
        is_wide = layer.kernel_size == (3, 3) and min(weight.shape[:2]) >= _LEAST_CHANNELS
        is_float = weight.is_cpu and weight.dtype == torch.float32
        if is_plain and is_wide and is_float and "forward" not in vars(layer) and 4 * weight.nbytes <= room:
            room -= 4 * weight.nbytes
            yield layer


class Winograd:
    """Stands in for a layer's `forward`, and leaves to that whatever it cannot do as well."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self._layer, self._weight = layer, layer.weight
        kernels = _transforms()[1] @ layer.weight.permute(2, 3, 1, 0).reshape(9, -1)
        self._kernels = kernels.view(-1, layer.in_channels, layer.out_channels)

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        is_as_made = self._layer.weight is self._weight and not torch.is_autocast_enabled("cpu")
        output = self._convolved(input) if is_as_made and input.ndim == 4 and len(input) else None
        # A NaN or an infinity would spread over its whole tile.
        if output is None or not output.sum().isfinite():
            return nn.Conv2d.forward(self._layer, input)
        return output

    def _convolved(self, images: torch.Tensor) -> torch.Tensor | None:
        layer, (points, _, back) = self._layer, _transforms()
        top, left = map(int, layer.padding)
        height, width = images.shape[2] + 2 * top - 2, images.shape[3] + 2 * left - 2
        down, across = -(-height // _OUT), -(-width // _OUT)
        count = down * across
        # Never by the number of rows, or a check on a few would not hold for a batch.
        if min(height, width) < _OUT or count > _MOST_TILES_PER_ROW:
            return None
        margins = 0, 0, left, left + across * _OUT - width, top, top + down * _OUT - height
        output = images.new_empty(len(images), down, _OUT, across, _OUT, layer.out_channels)
        rows = max(1, _TILES_PER_THREAD * torch.get_num_threads() // count)
        for part, target in zip(images.split(rows), output.split(rows), strict=True):
            padded = functional.pad(part.permute(0, 2, 3, 1), margins)
            tiles = padded.unfold(1, _IN, _OUT).unfold(2, _IN, _OUT).permute(4, 5, 0, 1, 2, 3)
            values = (points @ tiles.reshape(_IN**2, -1)).view(_IN**2, -1, part.shape[1])
            sums = (back @ (values @ self._kernels).flatten(1)).view(_OUT, _OUT, len(part), down, across, -1)
            torch.add(sums.permute(2, 3, 0, 4, 1, 5), 0 if layer.bias is None else layer.bias, out=target)
        whole = output.view(len(images), down * _OUT, across * _OUT, -1)
        return whole[:, :height, :width].contiguous().permute(0, 3, 1, 2)


@cache
def _transforms() -> list[torch.Tensor]:
    """For a flat tile of the input, a flat kernel, and the products."""

    def powers(count: int) -> torch.Tensor:
        rows = [[point**n for n in range(count)] for point in _POINTS] + [[0] * (count - 1) + [1]]
        return torch.tensor(rows, dtype=torch.float64, device="cpu")

    by_axis = (matrix.contiguous() for matrix in (powers(_IN).inverse().T, powers(3), powers(_OUT).T))
    return [torch.kron(matrix, matrix).float() for matrix in by_axis]
