"""Samples that stay as they are, for a step in the same process that has no use for columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ray_torchsource._columns.tensors import is_image_class
from ray_torchsource._core.tree import children


@dataclass
class Samples:
    """Consecutive samples, from the index `start` on. Tuples of tensors may come as `stacked` fields."""

    start: int = 0
    num_rows: int = 0
    nbytes: int = 0
    values: list[Any] = field(default_factory=list)
    stacked: list[Sequence[torch.Tensor]] = field(default_factory=list)


class Basket:
    """Stands in for a `BlockBuilder`, and holds the samples as they are."""

    def __init__(self) -> None:
        self._held = Samples()

    @property
    def rows(self) -> int:
        return self._held.num_rows

    @property
    def nbytes(self) -> int:
        return self._held.nbytes

    def add(self, samples: Sequence[Any], indices: Sequence[int]) -> None:
        self._held.values += samples
        self._count(indices, sum(map(sample_bytes, samples)))

    def add_stacked(self, fields: Sequence[torch.Tensor], indices: Any) -> None:
        self._held.stacked.append(fields)
        self._count(indices, sum(stacked.nbytes for stacked in fields))

    def _count(self, indices: Sequence[int], nbytes: int) -> None:
        if not self._held.num_rows:
            self._held.start = int(indices[0])
        self._held.num_rows += len(indices)
        self._held.nbytes += nbytes

    def finish(self) -> Samples:
        held = self._held
        self._held = Samples()
        return held


def sample_bytes(sample: Any, depth: int = 4) -> int:
    """Roughly, and at least 1. A number in a list counts one."""
    kind = type(sample)
    if kind is torch.Tensor:
        return (sample.numel() * sample.itemsize) or 1
    if kind in (int, float):
        return 1
    if kind in (tuple, dict) and depth:  # The usual samples, without a look at what else they may be.
        total = 0
        for part in sample.values() if kind is dict else sample:
            total += sample_bytes(part, depth - 1)
        return total or 1
    if isinstance(sample, str | bytes):
        return len(sample) or 1
    if isinstance(sample, torch.Tensor | np.ndarray):
        return (sample.nbytes if getattr(sample, "layout", torch.strided) == torch.strided else 1) or 1
    if is_image_class(kind):
        return 3 * sample.width * sample.height
    if isinstance(sample, list) and sample and isinstance(sample[0], int | float):
        return len(sample)
    return sum(sample_bytes(child, depth - 1) for _, child in (depth and children(sample)) or ()) or 1
