"""Noticing that code seeds a random generator, with no change to the numbers that it draws.

A generator's state does not show that: it may be given the very seed that it was built with. So each kind
is made to report the call itself.
"""

import _random
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from ray_torchsource._core.consuming import restore_hook

_SEEDING_METHODS = ("seed", "manual_seed", "setstate", "set_state")


class Seeding:
    """Whether a generator's state comes from a seed that the watched code has chosen.

    Code that saves the state, seeds the generator for a moment and puts the state back has not seeded it.
    """

    def __init__(self) -> None:
        self.is_seeded = False
        self._was_seeded: dict[int, bool] = {}  # By the hash of each state that has been saved.

    def note_saved(self, state: object) -> None:
        self._was_seeded[hash(state)] = self.is_seeded

    def note_restored(self, state: object) -> None:
        self.is_seeded = self._was_seeded.get(hash(state), True)


def seeding_noted(generator: Any) -> AbstractContextManager[Seeding]:
    """Watches a generator of Python, NumPy or torch inside `with`. Its answer holds from the end on."""
    if type(generator) in (random.Random, _NotingRandom):
        return _python_noted(generator)
    if isinstance(generator, np.random.RandomState):
        return _numpy_noted(generator)
    if generator is torch.default_generator:
        return _new_seed_noted(generator)
    if isinstance(generator, np.random.Generator):  # It has no method that seeds it.
        return nullcontext(Seeding())
    return _calls_noted(generator)


class _NotingTwister(_random.Random):
    """Lies below `random.Random`, since the module's functions are bound to that class's own methods."""

    seeding: Seeding

    def seed(self, number: Any = None, /) -> None:
        super().seed(number)
        self.seeding.is_seeded = True

    def getstate(self) -> Any:
        state = super().getstate()
        self.seeding.note_saved(state)
        return state

    def setstate(self, state: Any, /) -> None:
        super().setstate(state)
        self.seeding.note_restored(state)


class _NotingRandom(random.Random, _NotingTwister):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is an ordinary generator."""
        return random.Random, (), self.getstate()


@contextmanager
def _python_noted(generator: Any) -> Iterator[Seeding]:
    kind = type(generator)
    with patch.object(generator, "seeding", Seeding(), create=True) as seeding:
        generator.__class__ = _NotingRandom
        try:
            yield seeding
        finally:
            generator.__class__ = kind


class MT19937(np.random.MT19937):
    """The bit generator of a `RandomState` that is watched. NumPy puts the class's name into each state."""

    seeding = Seeding()  # For a copy, which nobody watches.

    def _legacy_seeding(self, seed: Any) -> None:
        super()._legacy_seeding(seed)
        self.seeding.is_seeded = True

    @property
    def state(self) -> Any:
        state = super().state
        self.seeding.note_saved(state["state"]["key"].tobytes())
        return state

    @state.setter
    def state(self, state: Any) -> None:
        np.random.MT19937.state.__set__(self, state)  # type: ignore[attr-defined]
        self.seeding.note_restored(super().state["state"]["key"].tobytes())


@contextmanager
def _numpy_noted(generator: Any) -> Iterator[Seeding]:
    own = generator._bit_generator
    noting = MT19937(0)
    noting.seeding = Seeding()
    _move_state(generator, noting)
    noting.seeding.is_seeded = False
    try:
        yield noting.seeding
    finally:
        if generator._bit_generator is noting:
            _move_state(generator, own)
        else:  # The code has called `set_bit_generator`.
            noting.seeding.is_seeded = True


def _move_state(generator: Any, bit_generator: Any) -> None:
    state = generator.get_state(legacy=False)
    generator.__init__(bit_generator)
    generator.set_state(state)


@contextmanager
def _new_seed_noted(generator: torch.Generator) -> Iterator[Seeding]:
    """For a generator that we have just seeded. torch keeps the seed in the state."""
    seeding = Seeding()
    ours = generator.initial_seed()
    yield seeding
    seeding.is_seeded = generator.initial_seed() != ours


@contextmanager
def _calls_noted(generator: Any) -> Iterator[Seeding]:
    """Sees each call of a compiled method, as a profiler does. That slows Python down, so it comes last."""
    seeding = Seeding()
    outer = sys.getprofile()

    def on_call(frame: FrameType, event: Any, function: Any) -> None:
        if event == "c_call" and function.__self__ is generator and function.__name__ in _SEEDING_METHODS:
            seeding.is_seeded = True
        if callable(outer):
            outer(frame, event, function)

    sys.setprofile(on_call)
    try:
        yield seeding
    finally:
        restore_hook(sys.setprofile, outer)
