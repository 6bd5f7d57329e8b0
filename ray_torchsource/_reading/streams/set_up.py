"""A stream's set-up: all that it runs up to its first sample.

Shards that each shuffle a list of files and take their share must shuffle alike, so the set-up draws the
same numbers in every shard. Noise and augmentation must differ, so each shard gets its own numbers after it.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ray_torchsource._core.seeding import GENERATORS, DrawWatch, Generators, seed_all

_TWISTER_WORDS = 624
# A generator is replayed for this many rounds of this many states, which is 8 million numbers.
_ROUNDS = 210
_STATES_PER_ROUND = 64


class SetUp:
    """Seeds the generators around a set-up. Make it before the stream opens, and `end` it after one sample.

    Args:
        seed: For the global generators, and the same in all shards. None leaves them as they are.
        generators: Those that `end` seeds. Any that the stream holds enter the set-up as they were built.
    """

    def __init__(self, seed: int | None, generators: Generators = GENERATORS) -> None:
        if seed is not None:
            seed_all(seed)
        self._seed = seed
        self._generators = generators
        self._first_words = {name: words() for name, words in _WORDS.items()}
        self._watch = DrawWatch(generators)

    def drawn(self) -> frozenset[str]:
        """The names of the generators that the set-up has moved."""
        return self._watch.drawn()

    def end(self, sample_seed: Callable[[str], int], stream: object = None) -> None:
        """Gives each generator its `sample_seed`, unless the stream has seeded it.

        Such a stream may count on all its later draws, as a filter that holds out rows does.
        """
        drawn = self.drawn()
        for name, generator in self._generators.items():
            if name not in drawn or not self._is_seeded_by(stream, name):
                generator.seed(sample_seed(name))

    def _is_seeded_by(self, stream: object, name: str) -> bool:
        if name == "torch":
            return torch.initial_seed() != self._seed
        if name in _WORDS:
            return not _leads_to(self._first_words[name], _WORDS[name]())
        # A held generator's state cannot tell, since it is often given the seed that it was built with.
        code = getattr(getattr(stream, "__iter__", None), "__code__", None)
        return code is not None and not {"seed", "manual_seed"}.isdisjoint(code.co_names)


# The state of the two global generators that do not remember their seed. Both are Mersenne Twisters.
_WORDS: dict[str, Callable[[], Any]] = {
    "random": lambda: random.getstate()[1][:_TWISTER_WORDS],
    "numpy": lambda: np.random.get_state()[1],  # type: ignore[index]
}


def _leads_to(earlier: Any, later: Any) -> bool:
    """Whether drawing alone takes a Mersenne Twister from one state to the other."""
    replay = _twister(earlier)
    wanted = _twister(later).random_raw(_TWISTER_WORDS)
    for _ in range(_ROUNDS):
        states = replay.random_raw((_STATES_PER_ROUND, _TWISTER_WORDS))
        if (states == wanted).all(axis=1).any():
            return True
    return False


def _twister(words: Any) -> np.random.MT19937:
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": _TWISTER_WORDS}}
    return twister
