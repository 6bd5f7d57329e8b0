"""Splitting a stream in the middle: several readers run its first steps, and each keeps every n-th item."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ray_torchsource._core.permutation import mix, permute
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._loader.agreement import Proof
from ray_torchsource._loader.streams.base import Task, even_groups
from ray_torchsource._reading.sameness.sample_digests import digest

T = TypeVar("T")

# A reader shows one proof for about this many items of its own.
_KEPT_IN_A_BLOCK = 64
_END = object()


class Share(NamedTuple):
    """The sources form `groups`. This reader is number `copy` of the `copies` that read group `group`."""

    group: int
    groups: int
    copy: int
    copies: int


def share_of(task: Task, sources: int, *, workers_may_copy: bool) -> Share | None:
    """None for a reader that gets nothing.

    Readers that copy each other must be refused if they differ, as when one skips a sample. A plain
    DataLoader never refuses, so a rank's workers copy each other only where no user's code has run yet.
    """
    if sources >= task.readers:
        return Share(task.reader, task.readers, 0, 1)
    if sources >= task.sharers and not workers_may_copy:
        return Share(task.reader, sources, 0, 1) if task.reader < sources else None
    readers = task.readers if workers_may_copy else task.sharers
    if task.reader >= readers:
        return None
    groups = even_groups(readers, sources)
    copy, group = divmod(task.reader, groups)
    return Share(group, groups, copy, readers // groups)


def own_sources(names: Sequence[Any], share: Share, task: Task, *, shuffled: bool) -> list[int]:
    """The places in `names` that this share reads. Other ranks may list the same names in another order."""
    places = list(range(len(names)))
    if task.sharers > 1:
        places.sort(key=names.__getitem__)
    if shuffled and places:
        places = [places[at] for at in permute(np.arange(len(places)), len(places), task.epoch_seed)]
    return sorted(places[share.group :: share.groups])


class Prover:
    """Folds the digests of a sequence's items into one proof for each block."""

    def __init__(self, name: str, readers: int, proofs: list[Proof]) -> None:
        self._name = name
        self._readers = readers
        self._proofs = proofs
        self._size = _KEPT_IN_A_BLOCK * readers
        self._rounds = 0

    def begin(self, position: int = 0) -> None:
        """A step may go through its input several times. A resumed one begins in mid-block."""
        self._rounds += 1
        self._block, missed = divmod(position, self._size)
        self._is_whole = not missed
        self._digests = [0] * missed

    def add(self, item: int) -> None:
        self._digests.append(item)
        if len(self._digests) == self._size:
            self.end()
            self._block += 1
            self._is_whole = True
            self._digests = []

    def end(self) -> None:
        if self._is_whole:
            name = f"{self._name}.{self._rounds}"
            self._proofs.append(Proof(name, self._block, digest(self._digests), self._readers))


class Dealer:
    """Keeps this copy's items, in runs of `run`. `prover` gets the digest of every item.

    With a `seed`, the items are made under generators of their own. The later steps draw too, and
    differently in each copy, which must not change what the earlier steps draw.
    """

    def __init__(self, copy: int, copies: int, prover: Any, *, run: int = 1, seed: int | None = None) -> None:
        self.copy = copy
        self.copies = copies
        self.run = run
        self.prover = prover
        self._thread = threading.get_ident()
        self._generators = None if seed is None else RandomStream(mix(seed, 1))

    def keeps(self, position: Any) -> Any:
        """For one position, or an array of them."""
        return position // self.run % self.copies == self.copy

    def position_of(self, kept: int) -> int:
        """Where this copy's item number `kept` stood among all."""
        runs, within = divmod(kept, self.run)
        return (runs * self.copies + self.copy) * self.run + within

    def __call__(self, items: Iterable[T]) -> Iterator[T]:
        """This copy's items."""
        return self.apart(item for position, item in enumerate(self.proven(items)) if self.keeps(position))

    def proven(self, items: Iterable[T], start: int = 0, of: Callable[[T], int] = digest) -> Iterator[T]:
        """All the items, as the prover sees them. Take them through `apart`."""
        self.prover.begin(start)
        add = self.prover.add
        for item in items:
            add(of(item))
            yield item
        self.prover.end()

    def apart(self, kept: Iterator[T]) -> Iterator[T]:
        """Takes each item under the dealer's own generators. That takes time, so drop the others' first."""
        if self._generators is None:
            yield from kept
            return
        while True:
            # A step that reads ahead in a thread shares the generators with the training loop.
            with self._generators if threading.get_ident() == self._thread else nullcontext():
                item: Any = next(kept, _END)
            if item is _END:
                return
            yield item
