import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._core.permutation import contiguous_share, mix, permute


@given(st.integers(0, 3000), st.integers(0, 2**64 - 1))
def test_every_value_appears_once(length, key):
    assert sorted(permute(np.arange(length), length, key)) == list(range(length))


def test_mix_is_splitmix64():
    assert mix(0) == 0xE220A8397B1DCDAF  # Its first output from state 0.


def test_the_order_never_changes():
    assert permute(range(10), 10, mix(0)).tolist() == [2, 1, 6, 9, 8, 5, 0, 3, 4, 7]
    assert permute([0, 10**12 - 1], 10**12, mix(1, 2)).tolist() == [66361312790, 396601956155]


def test_short_lengths_reach_all_orders_evenly():
    keys = np.repeat(np.array([mix(seed) for seed in range(4800)], np.uint64), 4)
    orders = permute(np.tile(np.arange(4), 4800), 4, keys).reshape(-1, 4)
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert 150 < counts.min() <= counts.max() < 250


def test_a_position_outside_the_range_is_refused():
    with pytest.raises(IndexError, match=r"range\(5\)"):
        permute([5], 5, 0)


@given(st.integers(0, 500), st.integers(1, 20))
def test_shares_cover_the_range_evenly(length, count):
    shares = [contiguous_share(length, index, count) for index in range(count)]
    assert [position for share in shares for position in share] == list(range(length))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
