import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._reading.sameness.sample_digests import MASK, digest, total_digest

VALUES = st.integers(0, 3) | st.text(max_size=2) | st.integers(0, 3).map(np.arange) | st.just(torch.ones(2))
SAMPLES = VALUES | st.tuples(VALUES, VALUES) | st.dictionaries(st.sampled_from("ab"), VALUES)


@given(st.lists(SAMPLES, max_size=6), st.integers(0, 6))
def test_a_total_does_not_depend_on_the_order_or_the_batches(samples, cut):
    assert total_digest(samples[::-1]) == (total_digest(samples[:cut]) + total_digest(samples[cut:])) & MASK


def test_shares_with_the_same_sum_have_other_totals():
    assert total_digest([0, 3]) != total_digest([1, 2])


def test_a_digest_sees_one_changed_element_and_not_where_a_sample_was_found():
    image = torch.zeros(3, 64, 64)
    before = digest({"image": image, "__url__": "a.tar"})
    assert digest({"__url__": "b.tar", "image": image.clone()}) == before
    image[1, 33, 7] = 1e-9
    assert digest({"image": image, "__url__": "a.tar"}) != before
