"""The global generators of `random`, NumPy and torch, as one stream that can be set aside."""

import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch


class GlobalGenerator(NamedTuple):
    seed: Callable[[int], object]
    mark: Callable[[], object]  # Gives an equal value until something draws.


def _numpy_mark() -> object:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:]


GENERATORS = {
    "random": GlobalGenerator(random.seed, random.getstate),
    # Without the third word, NumPy would draw the very numbers that `random` draws.
    "numpy": GlobalGenerator(lambda seed: np.random.seed((seed & 0xFFFFFFFF, seed >> 32, 1)), _numpy_mark),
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
