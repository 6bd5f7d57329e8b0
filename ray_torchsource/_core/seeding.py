"""The global generators of `random`, NumPy and torch: seeding them, watching them and setting them aside.

Saved loader states replay what was drawn under these seeds, so a seed's numbers never change.
"""

import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.random import get_bit_generator, set_bit_generator  # type: ignore[attr-defined]


class GlobalGenerator(NamedTuple):
    seed: Callable[[int], object]
    mark: Callable[[], object]  # Gives an equal value until something draws.


def _numpy_key(seed: int) -> tuple[int, int, int]:
    # Without the third word, NumPy would draw the very numbers that `random` draws.
    return seed & 0xFFFFFFFF, seed >> 32, 1


def _numpy_mark() -> object:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:]


GENERATORS = {
    "random": GlobalGenerator(random.seed, random.getstate),
    "numpy": GlobalGenerator(lambda seed: np.random.seed(_numpy_key(seed)), _numpy_mark),
    "torch": GlobalGenerator(
        torch.default_generator.manual_seed, lambda: torch.get_rng_state().numpy().tobytes()
    ),
}


def seed_all(seed: int) -> None:
    """Seeds the three CPU generators from a 64-bit number."""
    for generator in GENERATORS.values():
        generator.seed(seed)


class DrawWatch:
    """Tells which of the named generators were drawn from since it was made."""

    def __init__(self, names: Iterable[str] = GENERATORS) -> None:
        self._marks = {name: GENERATORS[name].mark() for name in names}

    def drawn(self) -> frozenset[str]:
        return frozenset(name for name, mark in self._marks.items() if GENERATORS[name].mark() != mark)


class RandomStream:
    """Inside `with`, the global generators follow `seed`, going on from where the last `with` left them.

    Outside, they are as if the block had never run. Two options save time where it is entered for every
    batch: `per_batch` drops NumPy's spare normal draw at each swap, and `share_python` leaves Python's
    generator in place once the first `with` has drawn nothing from it.
    """

    def __init__(self, seed: int, *, per_batch: bool = False, share_python: bool = False) -> None:
        self._numpy: Any = np.random.MT19937(seed)
        if not per_batch:
            np.random.RandomState(self._numpy).seed(_numpy_key(seed))
        self._per_batch = per_batch
        self._with_spare_normal: Any = None
        self._torch = torch.Generator().manual_seed(seed).get_state()
        self._python: Any = random.Random(seed).getstate()
        self._untouched = self._python if share_python else None

    def __enter__(self) -> Self:
        if self._per_batch:
            outside, inside = None, None
        else:
            state: Any = np.random.get_state(legacy=False)
            outside, inside = state if state["has_gauss"] else None, self._with_spare_normal
        # By reference, since setting NumPy's state takes many times as long as all the rest.
        numpy, tensor = get_bit_generator(), torch.default_generator.get_state()
        set_bit_generator(self._numpy)
        if inside is not None:
            np.random.set_state(inside)
        torch.default_generator.set_state(self._torch)
        self._numpy, self._with_spare_normal, self._torch = numpy, outside, tensor
        if self._python is not None:
            python = random.getstate()
            random.setstate(self._python)
            self._python = python
        return self

    def __exit__(self, *_: object) -> None:
        self.__enter__()
        if self._untouched is not None:
            if self._python == self._untouched:
                self._python = None
            self._untouched = None
