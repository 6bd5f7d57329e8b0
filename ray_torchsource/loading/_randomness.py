"""Global random generators for a stream, apart from the training loop's."""

import random
from typing import Any

import numpy as np
import torch
from numpy.random import get_bit_generator, set_bit_generator  # type: ignore[attr-defined]


class StreamRandomness:
    """Inside `with`, the global generators follow `seed`.

    It is entered for every batch, which `RandomStream` is too slow for. NumPy's generator is exchanged by
    reference. Python's can only be copied, so unless `strict`, it is left in place once the first
    `with` has drawn nothing from it.
    """

    def __init__(self, seed: int, *, strict: bool) -> None:
        self._numpy: Any = np.random.MT19937(seed)
        self._torch = torch.Generator().manual_seed(seed).get_state()
        self._python: Any = random.Random(seed).getstate()
        self._untouched = None if strict else self._python

    def __enter__(self) -> None:
        numpy, state = get_bit_generator(), torch.default_generator.get_state()
        set_bit_generator(self._numpy)
        torch.default_generator.set_state(self._torch)
        self._numpy, self._torch = numpy, state
        if self._python is not None:
            python = random.getstate()
            random.setstate(self._python)
            self._python = python

    def __exit__(self, *_: object) -> None:
        self.__enter__()
        if self._untouched is not None:
            if self._python == self._untouched:
                self._python = None
            self._untouched = None
