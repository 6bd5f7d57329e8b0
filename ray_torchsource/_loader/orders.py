"""One rank's share of an epoch's indices. Position p belongs to rank p mod W."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch

from ray_torchsource._core.permutation import permute
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.source import evened, report_uneven

# Indices are made in runs, since a call to `permute` or a swap of the generators costs as much as hundreds.
_RUN = 8192


def computed_share(length: int, key: int | None, start: int, ranks: Ranks, uneven: str) -> Iterator[int]:
    """The share from position `start` on, of range(length) as `key` shuffles it."""
    left = max(length - start, 0)
    taken = evened(left, ranks, uneven)
    _report(taken - left, ranks, uneven, "sample")
    share = range(start + (ranks.index - start) % ranks.count, start + taken, ranks.count)

    def indices(offset: int) -> list[int]:
        run = share[offset : offset + _RUN]
        positions = np.arange(run.start, run.stop, run.step, dtype=np.int64) % length
        return (positions if key is None else permute(positions, length, key)).tolist()

    return chain.from_iterable(map(indices, range(0, len(share), _RUN)))


def dealt_share(items: Iterator[Any], start: int, ranks: Ranks, uneven: str, unit: str) -> Iterator[Any]:
    """The same share of any sequence, whose length need not be known."""
    spare = list(islice(items, ranks.count))
    rest = islice(chain(spare, items), start, None)
    if ranks.count == 1:
        yield from rest
        return
    offset = (ranks.index - start) % ranks.count
    while len(group := list(islice(rest, ranks.count))) == ranks.count:
        yield group[offset]
    taken = evened(len(group), ranks, uneven)
    _report(taken - len(group), ranks, uneven, unit)
    if offset < taken:
        yield group[offset] if offset < len(group) else spare[(offset - len(group)) % len(spare)]


def run_sampler(sampler: Iterable[Any], seed: int, epoch: int) -> Iterator[Any]:
    """Iterates over a user's sampler so that it depends on `seed` and `epoch` alone."""
    for depth, layer in enumerate(layers(sampler)):
        if callable(getattr(layer, "set_epoch", None)):
            layer.set_epoch(epoch)
        if isinstance(generator := getattr(layer, "generator", None), torch.Generator):
            generator.manual_seed((seed >> 1) + depth)
    randomness = RandomStream(seed)
    with randomness:
        items = iter(sampler)
    for number in count():
        # Runs grow, so that a slow sampler gives its first batch soon.
        with randomness:
            run = [item[:] if type(item) is list else item for item in islice(items, 32 << min(number, 7))]
        if not run:
            return
        yield from run


def layers(sampler: Any) -> list[Any]:
    """The sampler and those that it wraps, under the names that torch gives them."""
    found = [sampler]
    for layer in found:
        for name in ("sampler", "batch_sampler"):
            inner = getattr(layer, name, None)
            if inner is not None and all(inner is not known for known in found):
                found.append(inner)
    return found


def _report(change: int, ranks: Ranks, uneven: str, unit: str) -> None:
    if change and ranks.index == 0:
        report_uneven(uneven, f"{abs(change)} {unit}{'(es)' if unit == 'batch' else '(s)'}")
