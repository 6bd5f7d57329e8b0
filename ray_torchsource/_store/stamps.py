"""Stamps: for each row, a number that changes whenever the sample that it was made from does.

The lowest two bits say what kind of stamp it is, since only stamps of one kind can be compared. So one
folder can hold rows of several kinds, as it does while a job changes over to `stamp=`.
"""

import enum

import numpy as np
from numpy.typing import ArrayLike, NDArray

Stamps = NDArray[np.uint64]
_KIND_BITS = np.uint64(2)
_KIND_MASK = np.uint64(3)


class StampKind(enum.IntEnum):
    NONE = 0  # Nothing vouches for the row.
    FILE = 1  # From a listed file's size, time and label.
    DIGEST = 2  # From the sample's whole content.
    GIVEN = 3  # From the value of `stamp=`.


class Verdict(enum.IntEnum):
    """What a stored stamp says about today's sample."""

    NEW = 0  # The folder has no row for it.
    SAME = 1
    CHANGED = 2
    UNKNOWN = 3  # The two stamps cannot be compared.


Verdicts = NDArray[np.int8]


def as_stamps(hashes: ArrayLike, kind: StampKind) -> Stamps:
    return (np.asarray(hashes, np.uint64) << _KIND_BITS) | np.uint64(kind)


def no_stamps(count: int) -> Stamps:
    return np.zeros(count, np.uint64)


def kinds_of(stamps: Stamps) -> NDArray[np.uint8]:
    return (stamps & _KIND_MASK).astype(np.uint8)


def judge(stored: Stamps, stamps: Stamps, digests: Stamps | None, *, verify: bool) -> Verdicts:
    """Compares the stamps of stored rows with those of today's samples.

    Args:
        stored: The rows' stamps.
        stamps: The samples' stamps, of the kind that the job uses now.
        digests: The samples' digests, for rows that were stored before the job had `stamp=`.
        verify: Without it, no digest is compared, and a row that nothing vouches for counts as the same.
    """
    stored_kinds = kinds_of(stored)
    has_digest = stored_kinds == StampKind.DIGEST
    if digests is not None:
        stamps = np.where(has_digest, digests, stamps)
    is_comparable = (stored_kinds == kinds_of(stamps)) & (stored_kinds != StampKind.NONE)

    verdicts = np.full(len(stored), Verdict.UNKNOWN, np.int8)
    verdicts[is_comparable] = Verdict.CHANGED
    verdicts[is_comparable & (stored == stamps)] = Verdict.SAME
    if not verify:
        verdicts[has_digest | ~is_comparable] = Verdict.SAME
    return verdicts
