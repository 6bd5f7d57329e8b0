"""An epoch's order: the index that stands at each position. A position past the end wraps around."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from torch.utils.data import DistributedSampler

from ray_torchsource._core.permutation import permute

# Indices are made in runs, since a call to `permute` costs as much as hundreds.
_RUN = 8192


class Order(Protocol):
    def reach(self, start: int, stop: int) -> int:
        """`stop`, or the order's length if that is less. Positions before `start` are no longer needed."""

    def at(self, positions: range) -> list[Any]:
        """The indices at positions that have been reached."""


class Computed:
    """range(length), as `key` shuffles it."""

    def __init__(self, length: int, key: int | None) -> None:
        self._length, self._key = length, key
        self._run = range(0)
        self._indices: list[int] = []

    def reach(self, start: int, stop: int) -> int:
        return min(stop, self._length)

    def at(self, positions: range) -> list[Any]:
        start, step = positions.start, positions.step
        if step != self._run.step or start not in self._run or positions[-1] not in self._run:
            stop = max(positions.stop, min(start + _RUN * step, self._length))
            self._run, run = range(start, stop, step), np.arange(start, stop, step) % self._length
            self._indices = (run if self._key is None else permute(run, self._length, self._key)).tolist()
        offset = (start - self._run.start) // step
        return self._indices[offset : offset + len(positions)]


class Sampled:
    """What a sampler gives, read as far as needed. `head` holds its first `spare` items."""

    def __init__(self, take: Callable[[int], list[Any]], spare: int) -> None:
        """`take(n)` gives the next n items or more, and fewer only at the end."""
        self._take = take
        self._kept = take(spare)
        self.head = self._kept[:spare]
        self._start = 0
        self._has_ended = len(self._kept) < spare

    def reach(self, start: int, stop: int) -> int:
        while True:
            passed = min(start - self._start, len(self._kept))
            del self._kept[:passed]
            self._start += passed
            reached = self._start + len(self._kept)
            if reached >= stop or self._has_ended:
                return min(stop, reached)
            wanted = min(stop - reached, _RUN)
            self._kept += (more := self._take(wanted))
            self._has_ended = len(more) < wanted

    def at(self, positions: range) -> list[Any]:
        found = self._kept[positions.start - self._start : positions.stop - self._start : positions.step]
        length = self._start + len(self._kept)
        return found + [self.head[position % length] for position in positions[len(found) :]]


def layers(sampler: Any) -> list[Any]:
    """The sampler and those that it wraps, under the names that torch gives them."""
    found = [sampler]
    for layer in found:
        for name in ("sampler", "batch_sampler"):
            inner = getattr(layer, name, None)
            if inner is not None and all(inner is not known for known in found):
                found.append(inner)
    return found


def is_distributed(sampler: Any) -> bool:
    # Other libraries' distributed samplers copy these two attributes more often than they subclass.
    return hasattr(sampler, "num_replicas") and hasattr(sampler, "rank")


def is_torchs_distributed(sampler: Any) -> bool:
    return getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__


def undivided(sampler: Any) -> Any:
    """A copy of a `DistributedSampler` that gives all ranks' indices, without its padding."""
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    length = sampler.total_size if sampler.drop_last else min(sampler.total_size, len(sampler.dataset))
    whole.num_samples = whole.total_size = length
    whole.drop_last = True
    return whole
