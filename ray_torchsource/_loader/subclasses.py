"""Subclasses of `DataLoader` that have an `__iter__` of their own.

| its `__iter__` | as in | we |
|---|---|---|
| goes on with one endless iterator | timm's `MultiEpochsDataLoader` | read the DataLoader inside it |
| wraps `super().__iter__()` | a prefetcher | run it, and give it our batches there |
| makes batches in its own way | a loader of slices of a tensor | read it as a stream of batches |
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader

from ray_torchsource._core.code import reached_methods
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._loader.passes import Step
from ray_torchsource._loader.source import Piece

_CALLS_TORCHS = frozenset({"super", "__iter__", "_get_iterator"})
# A wrapper that has taken so many more batches than it has given leaves some out, and does not read ahead.
_MOST_AHEAD = 32


def wraps_batches(loader: Any) -> bool:
    return _has_own_iter(loader) and _calls_torchs(type(loader))


def makes_own_batches(loader: Any) -> bool:
    return _has_own_iter(loader) and not _calls_torchs(type(loader))


def for_one_epoch(loader: DataLoader) -> DataLoader:
    """A copy without the sampler that repeats for ever, if `loader` has one."""
    if (name := _repeating(loader)) is None:
        return loader
    loader = copy.copy(loader)
    vars(loader)[name] = getattr(loader, name).sampler
    return loader


def through(loader: DataLoader, steps_of: Callable[[int], Iterator[Step]], skipped: int) -> Iterator[Step]:
    """What the subclass makes of our batches, but for the first `skipped`. `steps_of(n)` is its n-th pass.

    It may read ahead, and split, join or leave out batches. So only a batch that it hands on as it is tells
    where the epoch stands. Those after that one are counted, and made again by a resumed run.
    """
    taken: deque[Step] = deque(maxlen=_MOST_AHEAD)
    numbers = count()
    origins: list[Step] = []
    twin = copy.copy(loader)
    vars(twin).update(
        persistent_workers=False, _get_iterator=lambda: _Feed(steps_of(next(numbers)), taken, origins)
    )
    batches = iter(twin)
    with RandomStream(0):  # What it draws for these, the training loop has drawn already.
        outputs = sum(1 for _ in islice(batches, skipped))
    for _ in range(min(outputs, len(taken))):
        taken.popleft()
    known = step = None
    for batch in batches:
        if not origins:
            raise TypeError(
                f"{type(loader).__name__}.__iter__ gave a batch that did not come from super().__iter__(), "
                "so its batches cannot be shared out. Pass a plain DataLoader, and wrap the result instead."
            )
        # Each of its batches stands for the oldest of ours that it has taken.
        while any(later.piece.batch is batch for later in taken) and taken[0].piece.batch is not batch:
            taken.popleft()
        step = taken.popleft() if taken else step or origins[0]
        if step.piece.batch is batch and (known is None or known.piece is not step.piece):
            known, outputs = step, 0
        else:
            outputs += 1
        where = known or origins[0]
        position, extra = where.piece.position, where.piece.extra
        yield where._replace(
            piece=step.piece._replace(batch=batch, position=position, extra=extra, outputs=outputs)
        )


class _Feed(Iterator[Any]):
    """Stands in for torch's iterator."""

    def __init__(self, steps: Iterator[Step], taken: deque[Step], origins: list[Step]) -> None:
        self._origins = origins  # It gets a step that stands where the first pass begins.
        self._steps = steps
        self._taken = taken

    def __next__(self) -> Any:
        step = next(self._steps)
        if step.piece.error is not None:
            raise step.piece.error
        if not self._origins:
            start = step.progress.start
            self._origins.append(step._replace(piece=Piece(position=start.position, extra=start.extra)))
        self._taken.append(step)
        return step.piece.batch


def _has_own_iter(loader: Any) -> bool:
    # A StatefulDataLoader's own only keeps its state, which is our job here.
    if not isinstance(loader, DataLoader) or _repeating(loader):
        return False
    return not type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))


def _calls_torchs(cls: type) -> bool:
    """Whether its `__iter__`, or a method that this reaches, does."""
    methods = [method for _, method in reached_methods(cls, ["__iter__"])]
    own = [method for method in methods if not method.__module__.startswith("torch.")]
    return any(_CALLS_TORCHS.intersection(method.__code__.co_names) for method in own)


def _repeating(loader: DataLoader) -> str | None:
    """The attribute that holds a `_RepeatSampler`. Many projects have a copy of timm's, under its name."""
    for name in ("batch_sampler", "sampler"):
        sampler = getattr(loader, name, None)
        if type(sampler).__name__.lstrip("_") == "RepeatSampler" and hasattr(sampler, "sampler"):
            return name
    return None
