"""A linear layer in int8."""

import torch
from torch import Tensor

from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._core.torch_compat.onednn import Grid, Quantized
from ray_torchsource._scoring.backend.int8 import LARGEST_WEIGHT, TINY

_CACHED_VALUES = 2**19  # For each thread.
_LEAST_ROWS = 256  # Each step reads all the weights.
_CENTRED = Grid(1.0, 128)


def smoothing_for(weight: Tensor, largest_inputs: Tensor) -> Tensor:
    """What to divide each input channel by, and to multiply its weights with, as in SmoothQuant.

    A transformer has a few channels with far larger values, beside which the others would round to nothing.
    """
    largest_weights = weight.abs().amax(0)
    # A channel that was small on a few rows may be large on others, so none counts as below the mean.
    inputs = largest_inputs.clamp_min(largest_inputs.mean() + TINY)
    weights = largest_weights.clamp_min(largest_weights.mean() + TINY)
    return (inputs / weights).sqrt()


class Int8Linear:
    """It takes and gives float32. A row with NaN gives NaN."""

    def __init__(self, weight: Tensor, smoothing: Tensor) -> None:
        smoothed = weight.detach() * smoothing
        steps = smoothed.abs().amax(1).clamp_min(TINY) / LARGEST_WEIGHT
        integers = smoothed.div_(steps[:, None]).round_().to(torch.int8)
        self._weight = onednn.packed_int8_matrix(integers, steps)
        self._factors = 1 / smoothing

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        result = x.new_empty(len(x), len(self._weight.steps))
        # A few rows at a time, so that the steps between find them in the CPU's cache.
        rows = max(_LEAST_ROWS, _CACHED_VALUES * torch.get_num_threads() // max(x.shape[1], result.shape[1]))
        for some, their_result in zip(x.split(rows), result.split(rows), strict=True):
            self._fill(their_result, some, bias)
        return result

    def _fill(self, result: Tensor, x: Tensor, bias: Tensor | None) -> None:
        x = x * self._factors
        largest = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
        steps = largest.clamp_min_(TINY) / 127
        integers = x.mul_(1 / steps).round_().to(torch.int8)
        # This adds 128. Torch converts floats to `int8` several times as fast as to `uint8`.
        values = integers.view(torch.uint8).bitwise_xor_(128)
        products = onednn.int8_linear(Quantized(values, _CENTRED), self._weight)
        if bias is None:
            torch.mul(products, steps, out=result)
        else:
            torch.addcmul(bias, products, steps, out=result)
