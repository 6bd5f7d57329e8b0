"""Refusing ranks that would share out one map-style dataset, and yet hold different ones."""

from collections.abc import Callable
from typing import NamedTuple

from ray_torchsource._reading.sameness.builds import Description

_UNCHECKED = 'To divide it unchecked, pass sharding="none" and give the DataLoader a DistributedSampler.'


class Held(NamedTuple):
    """What one rank holds."""

    description: Description
    attributes: int | None  # A digest of them, where no field tells the samples apart.
    shows_nothing: bool  # It has no list either, and its samples hold values that cannot be seen.
    first: int  # Of the first indices that its sampler gives.


def compare_datasets(dataset: str, sampler: str, held: list[Held]) -> None:
    for rank, theirs in enumerate(held):
        if how := _difference(held[0], theirs, rank, sampler):
            raise ValueError(
                f"The ranks cannot share out their {dataset} datasets: {how}. If each rank has its own share "
                'already, pass sharding="none". Otherwise build it alike on all ranks, with one seed for any '
                f"random_split or shuffle, and with sorted file lists. {_UNCHECKED}"
            )


def orders_differ(sampler: str) -> Callable[[], Exception]:
    return lambda: ValueError(
        f"The {sampler} gives other indices on one rank than on another, so samples would be lost or "
        "repeated. Build it alike on all ranks, and give it the same weights or losses on each. If it "
        'takes its own share by rank, pass sharding="none".'
    )


def _difference(ours: Held, theirs: Held, rank: int, sampler: str) -> str | None:
    if how := ours.description.difference(theirs.description):
        return f"{how} (ranks 0 and {rank})"
    if None not in (ours.attributes, theirs.attributes) and ours.attributes != theirs.attributes:
        return f"its samples cannot be compared, and its attributes differ between ranks 0 and {rank}"
    if ours.shows_nothing:
        return "its samples show no value that could be compared"
    if theirs.first != ours.first:
        return f"its {sampler} begins with other indices on rank {rank}"
    return None
