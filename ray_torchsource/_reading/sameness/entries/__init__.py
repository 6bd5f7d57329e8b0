"""Digests of the lists that say which sample lies at which index, by which processes compare a dataset.

    ours = entry_digests(dataset)    # {"dataset.files": 81723..., "dataset.labels": 55120...}
    differing_entries(ours, theirs)  # "dataset.files", or None

`walk` finds the objects inside a dataset, `fetching` tells their lists from caches, `choosing` picks those
that count, `lists` digests one, and `digests` compares two.
"""

from collections.abc import Mapping

from ray_torchsource._reading.sameness.entries.digests import differ, list_name, numbered
from ray_torchsource._reading.sameness.entries.walk import Walk

__all__ = ["differing_entries", "entry_digests"]


def entry_digests(dataset: object) -> dict[str, int]:
    """Digests of a map-style dataset's keys, or else of each list that it holds with an entry per sample.

    It fetches no sample. Each digest fits a signed 64-bit integer and is not negative. Compare two results
    with `differing_entries`, never with `==`: equal data can give other names and numbers.
    """
    return numbered({f"dataset{path}": digest for path, digest in Walk().dataset(dataset).items()})


def differing_entries(one: Mapping[str, int], other: Mapping[str, int]) -> str | None:
    """Names a list in which two results of `entry_digests` really differ, such as "dataset.files".

    A list that only one side has is no difference: the other may not have loaded it yet.
    """
    for name in sorted(one.keys() & other.keys()):
        if differ(name, one[name], other[name]):
            return list_name(name)
    return None
