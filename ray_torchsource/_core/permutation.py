"""Order as arithmetic: a seeded permutation of any length in constant memory, and shares of a range.

Saved loader states depend on these exact numbers, so they never change.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = 6
# Halves narrower than this give a network too few distinct orders, so short lengths walk a larger one.
_MIN_BITS = 4


def mix(*values: int) -> int:
    """Hashes integers into one 64-bit seed."""
    state = 0
    for value in values:
        state = (state + _GOLDEN + int(value)) & _MASK
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hashes each element, one to one, with SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permute(positions: ArrayLike, length: int, key: int | NDArray[np.uint64]) -> NDArray[np.int64]:
    """Returns what stands at each of `positions`, in the order of range(length) that `key` picks.

    `positions` is one-dimensional. `key` comes from `mix`, and may be an array with one key per position.
    """
    values = np.array(positions, dtype=np.uint64, ndmin=1)
    if values.size and int(values.max()) >= length:
        raise IndexError(f"Positions must lie in range({length}), but one is {int(values.max())}.")
    keys = np.broadcast_to(np.asarray(key, dtype=np.uint64), values.shape)
    bits = max(_MIN_BITS, (int(length) - 1).bit_length())
    values = _feistel(values, bits, keys)
    # Cycle walking: a value outside the range is encrypted again until it lands inside.
    outside = np.flatnonzero(values >= length)
    while outside.size:
        values[outside] = walked = _feistel(values[outside], bits, keys[outside])
        outside = outside[walked >= length]
    return values.view(np.int64)


def _feistel(values: NDArray[np.uint64], bits: int, keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A bijection on `bits` bits. Its halves may differ in width, so under half of all values walk."""
    low_bits, high_bits = bits // 2, bits - bits // 2
    high, low = values >> np.uint64(low_bits), values & np.uint64(2**low_bits - 1)
    for number in range(1, _ROUNDS + 1):
        noise = scramble((keys + np.uint64(number * _GOLDEN & _MASK)) ^ low)
        # Adding, unlike xor, can give odd permutations too.
        high, low = low, (high + noise) & np.uint64(2**high_bits - 1)
        high_bits, low_bits = low_bits, high_bits
    return (high << np.uint64(low_bits)) | low


def contiguous_share(length: int, index: int, count: int) -> range:
    """Share `index` of `count` adjoining ranges that cover range(length) and differ by one at most."""
    return range(length * index // count, length * (index + 1) // count)
