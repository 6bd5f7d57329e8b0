"""Refusing ranks that would share out one map-style dataset, and yet hold different ones."""

from collections.abc import Callable
from typing import NamedTuple

from ray_torchsource._reading.sameness.contents import Contents, differing
from ray_torchsource._reading.sameness.entries import differing_entries

_UNCHECKED = 'To divide it unchecked, pass sharding="none" and give the DataLoader a DistributedSampler.'


class Held(NamedTuple):
    """What one rank holds."""

    length: int
    contents: Contents  # From a look at a few samples.
    entries: dict[str, int]  # Of all its keys, or of its lists with an entry for each sample.
    attributes: int  # Only where the samples show nothing.
    first: int  # Of the first indices that its sampler gives.


def compare_datasets(dataset: str, sampler: str, held: list[Held]) -> None:
    for rank, theirs in enumerate(held):
        if how := _difference(held[0], theirs, rank, sampler):
            raise ValueError(
                f"The ranks cannot share out one {dataset}: {how}. If each rank has its own share already, "
                'pass sharding="none". Otherwise build it alike on all ranks, with one seed for any '
                f"random_split or shuffle, and with sorted file lists. {_UNCHECKED}"
            )


def orders_differ(sampler: str) -> Callable[[], Exception]:
    return lambda: ValueError(
        f"The {sampler} gives other indices on one rank than on another, so samples would be lost or "
        "repeated. Build it alike on all ranks, and give it the same weights or losses on each. If it "
        'takes its own share by rank, pass sharding="none".'
    )


def _difference(ours: Held, theirs: Held, rank: int, sampler: str) -> str | None:
    if theirs.length != ours.length:
        return f"it has {ours.length} samples on rank 0 and {theirs.length} on rank {rank}"
    if field := differing(ours.contents.digests, theirs.contents.digests):
        return f"its {field} differs between ranks 0 and {rank}"
    if name := differing_entries(ours.entries, theirs.entries):
        return f"the list {name} differs between ranks 0 and {rank}"
    if ours.contents.blind and theirs.contents.blind and ours.attributes != theirs.attributes:
        return f"its samples cannot be compared, and its attributes differ between ranks 0 and {rank}"
    if ours.contents.blind and ours.contents.opaque and not ours.entries:
        return "its samples show no value that could be compared"
    if theirs.first != ours.first:
        return f"its {sampler} begins with other indices on rank {rank}"
    return None
