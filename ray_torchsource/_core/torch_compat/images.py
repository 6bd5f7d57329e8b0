"""The kernel behind `interpolate`, which unlike it takes an output's size and the scale apart."""

import torch


def resized_start(batch: torch.Tensor, axis: int, length: int, needed: int) -> torch.Tensor:
    """Resizes the height (axis 0) or the width to `length`, but may stop after `needed` pixels."""
    size, scales = list(batch.shape[2:]), [1.0, 1.0]
    scales[axis] = length / size[axis]
    # The kernel skips an axis whose length stays.
    size[axis] = length if needed == size[axis] else min(needed, length)
    return torch._C._nn._upsample_bilinear2d_aa(batch, size, False, *scales)  # type: ignore[arg-type]
