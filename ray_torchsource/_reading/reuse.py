"""The guard against datasets that refill their buffers, so that a later sample overwrites an earlier one."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ray_torchsource._core.fingerprint import Fingerprint, differences, fingerprint
from ray_torchsource._core.tree import copied, is_dense, leaves, map_leaves
from ray_torchsource._reading.samples import is_good

_NEIGHBOURS = 8  # Equal samples show nothing, so each of the first few is looked at.
_MOST_BUFFERS = 1024


class ReuseGuard:
    """Copies samples until it is known that the dataset leaves them alone, and for good if it does not.

    It holds on to early samples, and looks at them again each time that twice as many have been made.
    A caller either has it `keep` each sample, or shows it chunks by `look` and holds no more than `steady`.

    Args:
        steady: How many samples were made in a row with the first unchanged. So many can be held at once.
        reuses: Whether a sample is known to have been overwritten.
        copies_objects: Whether objects other than arrays and containers are watched and copied too.
            A training loop may count on getting those very objects, as it does from a `DataLoader`.
    """

    def __init__(self, steady: int = 1, *, reuses: bool = False, copies_objects: bool = True) -> None:
        self.steady = steady
        self.reuses = reuses
        self.is_idle = False  # Whether `keep` has nothing to do.
        self._copies_objects = copies_objects
        self._rows = 1
        self._seen = 0
        self._has_arrays = False
        self._held: list[tuple[Any, Fingerprint]] = []

    def __getstate__(self) -> dict[str, Any]:
        """Samples may not be picklable, so a copy of the guard begins anew."""
        return vars(ReuseGuard(reuses=self.reuses, copies_objects=self._copies_objects))

    @property
    def is_starting(self) -> bool:
        return self._seen <= _NEIGHBOURS

    def expect(self, rows: int) -> None:
        """The caller is about to hold so many samples at once."""
        self._rows = rows
        # Only arrays are taken to come from many buffers in turn.
        is_shown = self.steady >= rows or self.steady > _MOST_BUFFERS or not self._has_arrays
        self.is_idle = is_shown and not (self.is_starting or self.reuses)

    def keep(self, sample: Any) -> Any:
        """A sample that has just been fetched, in a form that the next fetches cannot change."""
        if self.is_idle or not is_good(sample):
            return sample
        self.look([sample])
        with suppress(Exception):  # It holds something like a lock or an open file, which has no copy.
            sample = self._copy(sample)
        self.expect(self._rows)
        return sample

    def look(self, samples: Sequence[Any]) -> None:
        """Learns from the good samples of the latest chunk."""
        is_starting = self.is_starting
        if self.reuses or not samples or (self.steady > _MOST_BUFFERS and not is_starting):
            return
        self._seen += len(samples) if self._held else 1
        if is_starting or self._seen >= 2 * self.steady:
            self.reuses = any(differences(before, self._values_of(sample)) for sample, before in self._held)
            self.steady = 1 if self.reuses else max(self.steady, self._seen)
        if is_starting:  # The first sample stays, beside the latest.
            self._held[1:] = [(samples[-1], self._values_of(samples[-1]))]

    def _values_of(self, sample: Any) -> Fingerprint:
        with suppress(Exception):  # A sample whose values cannot be seen is taken to stay as it is.
            return fingerprint(sample if self._copies_objects else map_leaves(_without_objects, sample))
        return {}

    def _copy(self, sample: Any) -> Any:
        if self._copies_objects and self.reuses:
            return copied(sample)
        # What `deepcopy` is to put in each leaf's place. It would give a row of a table the whole table.
        stand_ins = {}
        for leaf in leaves(sample):
            if _can_be_refilled(leaf):
                self._has_arrays = True
                stand_ins[id(leaf)] = copied(leaf)
            elif _is_array(leaf) or not (self._copies_objects and self.is_starting):
                stand_ins[id(leaf)] = leaf
        return copy.deepcopy(sample, stand_ins)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or is_dense(leaf)


def _can_be_refilled(leaf: Any) -> bool:
    """A mapped file may be larger than memory, and a copy of a tensor would lose its gradient."""
    if isinstance(leaf, np.ndarray):
        return not (isinstance(leaf, np.memmap) and leaf.mode == "r")
    return is_dense(leaf) and not leaf.requires_grad


def _without_objects(leaf: Any) -> Any:
    return leaf if _can_be_refilled(leaf) or isinstance(leaf, str | bytes | int | float) else None
