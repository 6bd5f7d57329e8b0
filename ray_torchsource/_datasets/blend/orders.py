"""Blending sources by weight: which source, and which of its samples, stands at each position.

Resumed runs depend on these exact orders, so they never change.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_torchsource._core.jit import compiled
from ray_torchsource._core.permutation import mix

WINDOW = 1024
MAX_DRAWS = 2**62
Indices = NDArray[np.int64]


class Cursor(NamedTuple):
    """How far a source has been read: `turns` samples of the order that `key` picks, less those `owed`."""

    key: int
    turns: int = 0
    owed: tuple[int, ...] = ()  # They were in a window that a run left unfinished, and come first.


class Span(NamedTuple):
    """The run of a blend's endless draws that one epoch covers. Its windows also end at the `cuts`."""

    start: int
    size: int
    cuts: tuple[int, int] = (0, 0)


def new_cursor(seed: int, source: int) -> Cursor:
    return Cursor(mix(seed, 1, source))


def shares(weights: Sequence[Fraction], draws: int) -> list[int]:
    """How many of a lazy blend's first `draws` go to each source."""
    if len(weights) == 1 or not draws:
        return [draws] * len(weights)
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    went_left = math.floor(Fraction(draws * sum(left), sum(weights)) + Fraction(1, 2))
    return shares(left, went_left) + shares(right, draws - went_left)


class LazyBlend:
    """An order that is computed from the position, in constant memory."""

    def __init__(
        self,
        lengths: Sequence[int],
        weights: Sequence[Fraction] | None,
        seed: int,
        cursors: Sequence[Cursor] | None = None,
    ) -> None:
        self._lengths = np.array(lengths, dtype=np.int64)
        # Without weights, windows also end where the sources do, so that each round of them is complete.
        self._period = sum(lengths) if weights is None else MAX_DRAWS
        self._bounds = [0, *accumulate(_smallest_integers(weights or [Fraction(n) for n in lengths]))]
        self._int64_bounds = np.array(self._bounds if self._bounds[-1] < 2**63 else [], dtype=np.int64)
        self._window_key = np.uint64(mix(seed, 0))
        self._weights = weights or [Fraction(n) for n in lengths]
        self._cursors = cursors or [new_cursor(seed, n) for n in range(len(lengths))]
        keys, turns, owed = zip(*self._cursors, strict=True)
        self._owed, self._owing = np.array([*chain(*owed), 0], dtype=np.int64), np.array(list(map(len, owed)))
        self._owes = any(owed)
        self._keys, self._turns = np.array(keys, dtype=np.uint64), np.array(turns, dtype=np.int64)

    def locate(self, positions: Indices, span: Span) -> tuple[Indices, Indices]:
        """Returns the source and its sample at each position, which must lie in range(span.size)."""
        sources, turns = self._turns_at(positions, span)
        return sources, _shuffle_passes(sources, turns, self._lengths, self._turns, self._keys)

    def cursors_at(self, position: int, span: Span) -> list[Cursor]:
        """Where each source stands once the positions before this one have been read."""
        stop = self.window(position - 1, span)[1] if position and span.start + position else position
        sources, turns = self._turns_at(np.arange(position, stop), span)
        return [
            Cursor(
                key,
                before + max(0, count - len(owed)),
                (*sorted((before + turns[sources == source]).tolist()), *owed[count:]),
            )
            for source, ((key, before, owed), count) in enumerate(
                zip(self._cursors, shares(self._weights, span.start + stop), strict=True)
            )
        ]

    def _turns_at(self, positions: Indices, span: Span) -> tuple[Indices, Indices]:
        """Each position's source, and its turn there, counted from the source's cursor."""
        draws = _shuffle_windows(positions, span.start, span.size, *span.cuts, self._period, self._window_key)
        sources, turns = np.empty_like(draws), np.empty_like(draws)
        if (2 * (span.start + span.size) + 2) * self._bounds[-1] < 2**63:
            _compiled_route(draws, self._int64_bounds, sources, turns)
        else:
            _route(draws.tolist(), self._bounds, sources, turns)
        if self._owes:
            owing = self._owing[sources]
            owed = self._owed[(self._owing.cumsum() - self._owing)[sources] + np.minimum(turns, owing)]
            turns = np.where(turns < owing, owed - self._turns[sources], turns - owing)
        return sources, turns

    def window(self, position: int, span: Span) -> tuple[int, int]:
        """The positions that are shuffled together with this one."""
        return _window(position, span.start, span.size, *span.cuts, self._period)


class NanotronBlend:
    """nanotron's order: one epoch of greedy draws, shuffled once and then repeated."""

    def __init__(self, lengths: Sequence[int], weights: Sequence[Fraction] | None, seed: int) -> None:
        shares = np.array(weights or lengths, dtype=np.float64)
        self._shares = shares / shares.sum()
        self._starts = np.array([0, *accumulate(lengths)], dtype=np.int64)
        self._seed = seed
        # Built now, so that forked workers share one copy.
        self.locate(np.zeros(1, dtype=np.int64), Span(0, 1))

    def locate(self, positions: Indices, span: Span) -> tuple[Indices, Indices]:
        """Returns the source and its sample at each position."""
        return _look_up(self._epoch, self._starts, positions + span.start if span.start else positions)

    def window(self, position: int, span: Span) -> tuple[int, int]:
        """Nothing here depends on the span's size."""
        return 0, 0

    @cached_property
    def _epoch(self) -> np.ndarray:
        # Numbering the samples through all sources packs nanotron's two indices into one, to shuffle once.
        size = int(self._starts[-1])
        epoch = np.empty(size, dtype=np.uint32 if size <= 2**32 else np.int64)
        _draw_greedily(self._shares, self._starts, epoch)
        _shuffle(epoch, np.random.RandomState(self._seed))
        return epoch

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_epoch"}


def _shuffle(values: np.ndarray, generator: np.random.RandomState) -> None:
    """Gives exactly the order of `generator.shuffle(values)`, sooner."""
    if len(values) > 2**32:  # NumPy then draws 64 bits at a time.
        return generator.shuffle(values)
    last = len(values) - 1
    while last:
        last = _swap_down(values, last, generator.randint(2**32, size=2**14, dtype=np.uint32))


def _smallest_integers(weights: Sequence[Fraction]) -> list[int]:
    scale = math.lcm(*(weight.denominator for weight in weights))
    integers = [int(weight * scale) for weight in weights]
    divisor = math.gcd(*integers)
    return [integer // divisor for integer in integers]


# The next three restate `permutation` for one value at a time, which makes small batches cheap.
# numba turns uint64 with int64 into a float, hence all the casts.
_u64 = np.uint64
_GOLDEN = _u64(0x9E3779B97F4A7C15)


@compiled()
def _scramble(value: Any) -> Any:
    value = (value ^ (value >> _u64(30))) * _u64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> _u64(27))) * _u64(0x94D049BB133111EB)
    return value ^ (value >> _u64(31))


@compiled()
def _mix_in(key: Any, value: int) -> Any:
    return _scramble(key + _GOLDEN + _u64(value))


@compiled()
def _permute(position: int, length: int, key: Any) -> Any:
    bits = 4
    while (length - 1) >> bits:
        bits += 1
    one, value = _u64(1), _u64(position)
    while True:
        low_bits, high_bits = _u64(bits // 2), _u64(bits - bits // 2)
        high, low = value >> low_bits, value & ((one << low_bits) - one)
        for number in range(1, 7):
            noise = _scramble((key + _u64(number) * _GOLDEN) ^ low)
            high, low = low, (high + noise) & ((one << high_bits) - one)
            high_bits, low_bits = low_bits, high_bits
        value = (high << low_bits) | low
        if value < _u64(length):
            return np.int64(value)


@compiled()
def _window(position: int, first: int, size: int, low: int, high: int, period: int) -> tuple[int, int]:
    window, round_start = position - position % WINDOW, position - (first + position) % period
    start, stop = max(window, round_start), min(window + WINDOW, round_start + period, size)
    for cut in (low, high):
        start, stop = (max(start, cut), stop) if cut <= position else (start, min(stop, cut))
    return start, stop


@compiled("int64[::1](int64[::1], int64, int64, int64, int64, int64, uint64)")
def _shuffle_windows(
    positions: Indices, first: int, size: int, low: int, high: int, period: int, key: Any
) -> Indices:
    """Without this, the regular pattern of the draws would tie each rank to one source."""
    draws = np.empty_like(positions)
    for i, position in enumerate(positions):
        start, stop = _window(position, first, size, low, high, period)
        draws[i] = first + start + _permute(position - start, stop - start, _mix_in(key, first + start))
    return draws


def _route(draws: Any, bounds: Any, sources: Indices, turns: Indices) -> None:
    """Sends each draw down the tree of sources, and counts the draws that reached its source before it.

    Where the products would overflow int64, this same function runs uncompiled, on Python's integers.
    """
    for i, turn in enumerate(draws):
        first, last = 0, len(bounds) - 1
        while last - first > 1:
            middle = first + (last - first) // 2
            left, total = bounds[middle] - bounds[first], bounds[last] - bounds[first]
            went_left, rest = divmod(2 * turn * left + total, 2 * total)
            if rest + 2 * left >= 2 * total:
                turn, last = went_left, middle
            else:
                turn, first = turn - went_left, middle
        sources[i], turns[i] = first, turn


_compiled_route = compiled("void(int64[::1], int64[::1], int64[::1], int64[::1])")(_route)


@compiled("int64[::1](int64[::1], int64[::1], int64[::1], int64[::1], uint64[::1])")
def _shuffle_passes(
    sources: Indices, turns: Indices, lengths: Indices, before: Indices, keys: Any
) -> Indices:
    samples = np.empty_like(turns)
    for i, source in enumerate(sources):
        passes, place = divmod(before[source] + turns[i], lengths[source])
        samples[i] = _permute(place, lengths[source], _mix_in(keys[source], passes))
    return samples


@compiled()
def _draw_greedily(shares: NDArray[np.float64], starts: Indices, epoch: Any) -> None:
    """Each draw goes to the first source that lags furthest behind its share."""
    taken = np.zeros(len(shares))
    upcoming = starts[:-1].copy()
    for draw in range(len(epoch)):
        due = float(max(draw, 1))
        best, worst_lag = 0, shares[0] * due - taken[0]
        for source in range(1, len(shares)):
            lag = shares[source] * due - taken[source]
            if lag > worst_lag:
                best, worst_lag = source, lag
        epoch[draw] = upcoming[best]
        taken[best] += 1
        upcoming[best] += 1
        if upcoming[best] == starts[best + 1]:
            upcoming[best] = starts[best]


@compiled()
def _swap_down(values: Any, last: int, noise: NDArray[np.uint32]) -> int:
    """Runs Fisher-Yates down from `last` until `noise` is used up, and returns where it stopped.

    Picking all partners before any swap lets the processor wait for many cache misses at once.
    """
    partners, count, mask = np.empty(len(noise), dtype=np.int64), 0, 2**32 - 1
    for bits in noise:
        if count == last:
            break
        while mask >> 1 >= last - count:
            mask >>= 1
        partners[count] = bits & mask
        count += partners[count] <= last - count
    for step in range(count):
        values[last - step], values[partners[step]] = values[partners[step]], values[last - step]
    return last - count


@compiled()
def _look_up(epoch: Any, starts: Indices, positions: Indices) -> tuple[Indices, Indices]:
    sources, samples = np.empty_like(positions), np.empty_like(positions)
    for i, position in enumerate(positions):
        number = epoch[position if position < len(epoch) else position % len(epoch)]
        # Counting has no branch to mispredict, so it beats a binary search among few sources.
        source = 0
        for later in range(1, len(starts)):
            source += starts[later] <= number
        sources[i], samples[i] = source, number - starts[source]
    return sources, samples
