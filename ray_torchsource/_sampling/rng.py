"""The global generators of `random`, NumPy and torch, as one stream that can be set aside."""

import random
from typing import Any

import numpy as np
import torch


def seed_all(seed: int) -> None:
    """Seeds the three CPU generators from a 64-bit number."""
    random.seed(seed)
    np.random.seed((seed & 0xFFFFFFFF, seed >> 32))
    torch.default_generator.manual_seed(seed)


class RandomStream:
    """Inside `with`, the global generators follow `seed`, going on from where the last `with` left them.

    Outside, they are as if the block had never run.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._aside: tuple[Any, Any, torch.Tensor] | None = None

    def __enter__(self) -> "RandomStream":
        self._swap()
        return self

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        current = random.getstate(), np.random.get_state(), torch.get_rng_state()
        if self._aside is None:
            seed_all(self._seed)
        else:
            random.setstate(self._aside[0])
            np.random.set_state(self._aside[1])
            torch.set_rng_state(self._aside[2])
        self._aside = current
