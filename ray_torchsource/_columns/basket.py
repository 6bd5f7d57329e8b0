"""Samples that stay as they are, for a step in the same process that has no use for columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ray_torchsource._columns.tensors import is_image_class
from ray_torchsource._core.errors import SampleError
from ray_torchsource._core.reuse import ReuseWatch
from ray_torchsource._core.tree import children, leaves


@dataclass
class Samples:
    indices: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    nbytes: int = 0

    @property
    def num_rows(self) -> int:
        return len(self.values)


class Basket:
    """Stands in for a `BlockBuilder`. It holds up to `rows` samples, and copies those that `watch` doubts."""

    def __init__(self, rows: int, watch: ReuseWatch) -> None:
        self._held, self._most_rows, self._watch = Samples(), rows, watch

    @property
    def rows(self) -> int:
        return self._held.num_rows

    @property
    def nbytes(self) -> int:
        return self._held.nbytes

    def add(self, samples: Sequence[Any], indices: Sequence[int]) -> None:
        """Decodes lazy images, which would else keep their files open. A call that raises adds nothing."""
        for sample, index in zip(samples, indices, strict=True) if _images(samples[0]) else ():
            try:
                for image in _images(sample):
                    image.load()
            except OSError as error:
                raise SampleError(f"sample {index} holds a damaged image ({error})", index) from error
        self._held.indices += indices
        self._held.values += [self._watch.kept(sample, self._most_rows) for sample in samples]
        self._held.nbytes += sum(map(sample_bytes, samples))

    def finish(self) -> Samples:
        held, self._held = self._held, Samples()
        return held


def _images(sample: Any) -> list[Any]:
    return [leaf for leaf in leaves(sample) if is_image_class(type(leaf))]


def sample_bytes(sample: Any, depth: int = 4) -> int:
    """Roughly. A token counts one in a list and about four in a text, so lengths compare within a kind."""
    if isinstance(sample, str | bytes):
        return len(sample)
    if isinstance(sample, torch.Tensor | np.ndarray):
        return sample.nbytes if getattr(sample, "layout", torch.strided) == torch.strided else 1
    if is_image_class(type(sample)):
        return 3 * sample.width * sample.height
    if isinstance(sample, list) and sample and isinstance(sample[0], int | float):
        return len(sample)
    return sum(sample_bytes(child, depth - 1) for _, child in (depth and children(sample)) or ()) or 1
