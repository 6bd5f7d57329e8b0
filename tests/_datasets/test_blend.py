import math
import pickle
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._core.permutation import mix, permute
from ray_torchsource._datasets.blend.orders import LazyBlend, NanotronBlend, Span, shares


def lazy(lengths, weights, size, seed):
    return LazyBlend(lengths, weights, seed), Span(0, size)


def located(blend, positions):
    blend, span = blend if isinstance(blend, tuple) else (blend, Span(0, 1))
    sources, samples = blend.locate(np.array(positions, dtype=np.int64), span)
    return list(zip(sources.tolist(), samples.tolist(), strict=True))


def lazy_rule(lengths, weights, size, seed, position):
    """The lazy order in exact fractions, on the vectorised permutation."""
    start = position // 1024 * 1024
    turn = start + int(permute(position - start, min(1024, size - start), mix(seed, 0, start))[0])
    sources = list(range(len(lengths)))
    while len(sources) > 1:
        left, right = sources[: len(sources) // 2], sources[len(sources) // 2 :]
        share = sum(weights[s] for s in left) / sum(weights[s] for s in sources)
        before, after = (math.floor(n * share + Fraction(1, 2)) for n in (turn, turn + 1))
        sources, turn = (left, before) if after > before else (right, turn - before)
    passes, place = divmod(turn, lengths[sources[0]])
    return sources[0], int(permute(place, lengths[sources[0]], mix(seed, 1, sources[0], passes))[0])


def nanotron_rule(lengths, weights, size, seed):
    parts = (np.array(weights, dtype=float) / np.sum(np.array(weights, dtype=float))).tolist()
    taken, draws = [0] * len(lengths), []
    for i in range(sum(lengths)):
        lags = [share * max(i, 1) - count for share, count in zip(parts, taken, strict=True)]
        source = lags.index(max(lags))
        draws.append((source, taken[source] % lengths[source]))
        taken[source] += 1
    order = np.random.RandomState(seed).permutation(len(draws))
    return [draws[order[i % len(draws)]] for i in range(size)]


def sources(length, weight):
    pairs = st.lists(st.tuples(length, weight), min_size=1, max_size=7)
    return pairs.filter(lambda p: any(w for _, w in p)).map(lambda p: tuple(map(list, zip(*p, strict=True))))


decimals = st.floats(0, 1000).map(lambda weight: Fraction(repr(weight)))
small = st.integers(0, 20).map(Fraction)


@given(sources(st.integers(1, 10**12), small | decimals), st.integers(1, 2**62), st.integers(0), st.data())
def test_the_lazy_order_is_the_stated_rule_at_any_size(blend, size, seed, data):
    positions = [0, size - 1, data.draw(st.integers(0, size - 1))]
    expected = [lazy_rule(*blend, size, seed, position) for position in positions]
    assert located(lazy(*blend, size, seed), positions) == expected


@pytest.mark.parametrize("total", [2**29 - 1, 2**30 - 1, 2**30 + 1, 2**31 - 1])
def test_the_lazy_order_is_exact_on_both_sides_of_the_int64_limit(total):
    blend, size = ([10, 10], [Fraction(total - 1), Fraction(1)]), 2**32 - 1
    positions = range(size - 5, size)
    assert located(lazy(*blend, size, 0), positions) == [lazy_rule(*blend, size, 0, p) for p in positions]


def test_the_lazy_order_never_changes():
    blend = lazy([100, 50, 7], [Fraction(5), Fraction(3), Fraction(2)], 5000, 1234)
    assert located(blend, [0, 1, 2, 1024, 4999]) == [(2, 2), (0, 38), (0, 39), (0, 70), (0, 23)]


@given(sources(st.integers(1, 50), small), st.integers(1, 3000))
def test_totals_follow_the_weights_and_each_source_is_read_evenly(blend, size):
    lengths, weights = blend
    counts = Counter(located(lazy(lengths, weights, size, 0), range(size)))
    assert all(0 <= sample < lengths[source] for source, sample in counts)
    for source, (length, weight) in enumerate(zip(lengths, weights, strict=True)):
        reads = [counts[source, sample] for sample in range(length)]
        # Each of the tree's three levels rounds by half a draw at most.
        assert abs(sum(reads) - size * weight / sum(weights)) <= (1.5 if weight else 0)
        assert max(reads) - min(reads) <= 1


@given(st.lists(st.integers(1, 700), min_size=1, max_size=5))
def test_without_weights_each_epoch_reads_each_sample_once(lengths):
    size = sum(lengths)
    order = located(lazy(lengths, None, 3 * size + 1, 0), range(3 * size))
    everything = [(source, sample) for source, length in enumerate(lengths) for sample in range(length)]
    assert [sorted(order[i * size : (i + 1) * size]) for i in range(3)] == [everything] * 3


@pytest.mark.parametrize("weights", [None, [Fraction(1), Fraction(3)]])
def test_a_longer_blend_keeps_every_whole_window(weights):
    short, long = (lazy([1000, 500], weights, size, 0) for size in (2100, 10**6))
    assert located(short, range(2048)) == located(long, range(2048))


def test_each_pass_over_a_source_has_its_own_order():
    order = located(lazy([4096], None, 8192, 0), range(8192))
    assert len(set(order[:1024]) & set(order[4096:5120])) < 400


@given(
    sources(st.integers(1, 60), small.filter(bool) | decimals.filter(bool)), st.booleans(), st.integers(0, 99)
)
def test_nanotrons_order_is_the_stated_rule(blend, weighted, seed):
    lengths, weights = blend
    ours = NanotronBlend(lengths, weights if weighted else None, seed)
    assert located(ours, range(500)) == nanotron_rule(lengths, weights if weighted else lengths, 500, seed)


@pytest.mark.parametrize("size", [1, 2, 2**16, 2**16 + 1, 300_000])
def test_nanotrons_shuffle_is_numpys(size):
    samples = NanotronBlend([size], None, 5).locate(np.arange(size), Span(0, size))[1]
    assert np.array_equal(samples, np.random.RandomState(5).permutation(size))


def test_nanotrons_index_is_rebuilt_rather_than_pickled():
    blend = NanotronBlend([50_000, 7], None, 1)
    pickled = pickle.dumps(blend)
    assert len(pickled) < 1000
    assert located(pickle.loads(pickled), range(99)) == located(blend, range(99))


@given(sources(st.integers(1, 50), small), st.integers(1, 1500))
def test_shares_counts_what_the_blend_draws(blend, size):
    counts = Counter(source for source, _ in located(lazy(*blend, size, 0), range(size)))
    assert shares(blend[1], size) == [counts[source] for source in range(len(blend[0]))]
