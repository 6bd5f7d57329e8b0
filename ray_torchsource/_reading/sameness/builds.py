"""Describing one build of a map-style dataset, so that another process can compare its own with it."""

from dataclasses import dataclass, field

from ray_torchsource._core.fingerprint import Fingerprint, differences
from ray_torchsource._reading.sameness.entries import differing_entries


@dataclass
class Description:
    """A dataset's length, its lists and a few of its samples. A read's workers and the ranks compare these.

    Only what both sides know is compared, so a sample that failed on one side is left to the read.

    Args:
        length: The number of samples.
        lists: Its `entry_digests`.
        samples: What the first fetch of each index gave.
        noisy: The fields that changed between two fetches of one index. They are never a difference, and
            neither are the fields inside them.
    """

    length: int | None = None
    lists: dict[str, int] = field(default_factory=dict)
    samples: dict[int, Fingerprint] = field(default_factory=dict)
    noisy: set[str] = field(default_factory=set)

    def add(self, index: int, sample: Fingerprint | None) -> None:
        """Notes one fetch, or None if it failed. Fetch an index more than once to find its noise."""
        if sample is not None:
            self.noisy |= _unequal_fields(self.samples.setdefault(index, sample), sample)

    def difference(self, other: "Description") -> str | None:
        """Says how the two differ, as a clause for an error's message. None if they do not."""
        if self.length != other.length:
            return f"one has {self.length} samples and another {other.length}"
        for index in self.samples:
            if fields := self.differing_fields(other, index):
                return f"they differ at index {index}, in {min(fields)}"
        if name := differing_entries(self.lists, other.lists):
            return f"they differ in the list {name}"
        return None

    def differing_fields(self, other: "Description", index: int) -> list[str]:
        if index not in other.samples:
            return []
        noisy = self.noisy | other.noisy
        unequal = _unequal_fields(self.samples[index], other.samples[index]) - noisy
        return [path for path in unequal if not path.startswith(tuple(noisy))]


def _unequal_fields(one: Fingerprint, other: Fingerprint) -> set[str]:
    return differences(one, other) | differences(other, one)
