"""Searching the rising numbers of a document index, which may take gigabytes, without reading them all."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
_PER_BLOCK = 2048


class Extent(NamedTuple):
    """`count` rising numbers of 8 bytes each, from the byte `offset` of a file. They reach about `top`."""

    offset: int
    count: int  # type: ignore[assignment]
    top: int

    def block(self, number: int) -> tuple[int, int]:
        """A block's offset and length in the file."""
        first = number * _PER_BLOCK
        return self.offset + 8 * first, 8 * min(_PER_BLOCK, self.count - first)

    def likely_block(self, fraction: float) -> int:
        """The block that holds that fraction of `top`, if the numbers rise evenly."""
        return min(int(fraction * self.count), self.count - 1) // _PER_BLOCK


class SortedNumbers(Protocol):
    def between(self, low: int, high: int) -> tuple[int, Numbers]:
        """How many numbers are below `low`, and those from `low` up to `high`, without that."""


class MappedNumbers:
    """The numbers of a local file."""

    def __init__(self, path: str, extent: Extent) -> None:
        self._numbers = np.asarray(np.memmap(path, "<i8", "r", extent.offset, extent.count))

    def between(self, low: int, high: int) -> tuple[int, Numbers]:
        # Megatron's arrays are not aligned, so NumPy's own search would copy them whole.
        first = bisect_left(self._numbers, low)  # type: ignore[call-overload]
        stop = bisect_left(self._numbers, high, first)  # type: ignore[call-overload]
        return first, np.array(self._numbers[first:stop])


class FetchedNumbers:
    """The numbers of a file in a store, where each block is a request.

    Documents' lengths even out, so a search goes to where the number should be, and is seldom wrong.

    Args:
        read: Gives the bytes at an offset and a length.
        extent: Where the numbers lie.
    """

    def __init__(self, read: Callable[[int, int], bytes], extent: Extent) -> None:
        self._read = read
        self._extent = extent
        self._blocks = -(-extent.count // _PER_BLOCK)

    def between(self, low: int, high: int) -> tuple[int, Numbers]:
        number = self._first_block_that_reaches(low)
        blocks = [self._block(number)]
        while blocks[-1][-1] < high and number + len(blocks) < self._blocks:
            blocks.append(self._block(number + len(blocks)))
        numbers = np.concatenate(blocks)
        first, stop = numbers.searchsorted([low, high]).tolist()
        return number * _PER_BLOCK + first, numbers[first:stop]

    def _first_block_that_reaches(self, value: int) -> int:
        """Or the last, if all numbers are below the value."""
        first = 0
        last = self._blocks - 1
        number = self._extent.likely_block(value / self._extent.top)
        guesses = 3  # After these it halves, since the numbers are too uneven.
        while first < last:
            block = self._block(number)
            if block[-1] < value:
                first = min(number + 1, last)
            elif block[0] < value:
                return number
            else:
                last = number
            rise = max(1, int(block[-1] - block[0]))
            number += (value - 1 - int(block[0])) // rise
            guesses -= 1
            if guesses < 0:
                number = (first + last) // 2
            number = max(first, min(number, last - 1))
        return first

    def _block(self, number: int) -> Numbers:
        return np.frombuffer(self._read(*self._extent.block(number)), "<i8")
