"""Datasets that refill their buffers, so that a later sample overwrites an earlier one."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ray_torchsource._core.fingerprint import Fingerprint, differences, fingerprint
from ray_torchsource._core.tree import is_dense, leaves

_NEIGHBOURS = 8  # Equal samples show nothing, so each of the first few is looked at.
_MOST_BUFFERS = 1024


class ReuseWatch:
    """Holds on to early samples, and looks at them again each time that twice as many have been made.

    `steady` is how many were made in a row with the first unchanged. That many can be held at once.
    """

    def __init__(self, steady: int = 1) -> None:
        self.reuses, self.steady = False, steady
        self._seen, self._has_arrays = 0, False
        self._held: list[tuple[Any, Fingerprint]] = []

    @property
    def is_starting(self) -> bool:
        return self._seen <= _NEIGHBOURS

    def look(self, samples: Sequence[Any]) -> None:
        """At the good samples of the latest chunk."""
        is_starting = self.is_starting
        if self.reuses or not samples or (self.steady > _MOST_BUFFERS and not is_starting):
            return
        self._seen += len(samples) if self._held else 1
        if is_starting or self._seen >= 2 * self.steady:
            self.reuses |= any(differences(before, fingerprint(sample)) for sample, before in self._held)
            self.steady = 1 if self.reuses else max(self.steady, self._seen)
        if is_starting:
            self._held[1:] = [(samples[-1], fingerprint(samples[-1]))]  # The first stays, beside the latest.

    def allows(self, rows: int) -> bool:
        """Whether `kept` has no more need to copy. Only arrays are taken to come from many buffers."""
        is_shown = self.steady >= rows or self.steady > _MOST_BUFFERS or not self._has_arrays
        return is_shown and not (self.is_starting or self.reuses)

    def kept(self, sample: Any, rows: int) -> Any:
        """The sample, or a copy until it is known that `rows` of them can be held."""
        if self.allows(rows):
            return sample
        self.look([sample])
        with suppress(Exception):
            copies = {}
            for leaf in leaves(sample):
                if isinstance(leaf, np.ndarray):
                    self._has_arrays = True
                elif is_dense(leaf):  # `deepcopy` would give a row of a table the whole table.
                    self._has_arrays, copies[id(leaf)] = True, leaf.detach().clone()
                elif not (self.is_starting or self.reuses):
                    copies[id(leaf)] = leaf
            return copy.deepcopy(sample, copies)
        return sample
