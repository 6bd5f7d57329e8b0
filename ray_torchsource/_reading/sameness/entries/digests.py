"""The two kinds of digest of a list, and how each is written as integers and compared."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ray_torchsource._core.permutation import scramble

# What follows this in a name tells digests of one list apart, and is not shown to the user.
DETAIL = "\t"
_FLOATS = f"{DETAIL}floats "
_HALF = 2**31
# Rounding adds up over a section and two swapped entries do not, so shorter sections see more.
_SECTIONS = 16
_MIN_SECTION = 1024


class Exact(NamedTuple):
    """A digest of entries that do not round. Two lists differ if `members` is equal and `order` is not.

    `members` is 0 where any change counts. Where only another order of the same entries does, it is a
    digest of the sorted entries.
    """

    order: int
    members: int = 0


class Rounded(NamedTuple):
    """A digest of floats: a weighted sum of each entry's values, and how far rounding may move it."""

    sums: NDArray[np.float64]
    slack: NDArray[np.float64]


Digest: TypeAlias = Exact | Rounded
Digests: TypeAlias = dict[str, Digest]  # By the path of each list, such as ".files".


def hashed(value: Any) -> int:
    """A digest of plain values: numbers, text, and lists or tuples of them."""
    return xxh3_64_intdigest(ascii(value).encode())


def weights(count: int) -> NDArray[np.float64]:
    """Fixed numbers between -1 and 1 that follow no pattern."""
    return scramble(np.arange(1, count + 1, dtype=np.uint64)) / 2**63 - 1


def under(path: str, digests: Digests) -> Digests:
    return {path + name: digest for name, digest in digests.items()}


def merged(parts: Sequence[Digests]) -> Digests:
    """One digest for each name in the parts of a dataset, so that a million parts give no more than two."""
    grouped: dict[tuple[str, type], dict[int, Any]] = {}
    for number, part in enumerate(parts):
        for name, digest in part.items():
            grouped.setdefault((name, type(digest)), {})[number] = digest
    found: Digests = {}
    for (name, kind), by_part in grouped.items():
        # A part may load its list late, so two digests are comparable only if the same parts are in them.
        full_name = f"{name}{DETAIL}{hashed(list(by_part)):x}"
        firsts, seconds = zip(*by_part.values(), strict=True)
        if kind is Exact:
            found[full_name] = Exact(hashed(firsts), hashed(seconds))
        else:
            found[full_name] = Rounded(np.concatenate(firsts), np.concatenate(seconds))
    return found


def numbered(digests: Digests) -> dict[str, int]:
    """The digests as integers of 63 bits."""
    numbers = {}
    for name, digest in digests.items():
        if isinstance(digest, Exact):
            numbers[name] = digest.members % _HALF * _HALF + digest.order % _HALF
            continue
        count = len(digest.sums)
        weighted = digest.sums * weights(count)
        size = max(_MIN_SECTION, -(-count // _SECTIONS))
        for start in range(0, count, size):
            slack = float(np.linalg.norm(digest.slack[start : start + size]))
            total = float(weighted[start : start + size].sum())
            if slack + abs(total) < float(np.finfo(np.float32).max):
                # The slack comes first, since its sign bit is never set.
                numbers[f"{name}{_FLOATS}{start}"] = int.from_bytes(struct.pack(">ff", slack, total))
    return numbers


def differ(name: str, one: int, other: int) -> bool:
    """Whether two of `numbered`'s integers for `name` show different lists."""
    if _FLOATS not in name:
        return one // _HALF == other // _HALF and one != other
    slack, total = struct.unpack(">ff", one.to_bytes(8))
    other_slack, other_total = struct.unpack(">ff", other.to_bytes(8))
    return abs(total - other_total) > max(slack, other_slack)


def list_name(name: str) -> str:
    return name.partition(DETAIL)[0]
