import torch

from ray_torchsource._reading.sameness.sample_digests import MASK, digest


def test_shares_with_the_same_sum_have_other_totals():
    assert (digest(0) + digest(3)) & MASK != (digest(1) + digest(2)) & MASK


def test_a_digest_sees_one_changed_element_and_not_where_a_sample_was_found():
    image = torch.zeros(3, 64, 64)
    before = digest({"image": image, "__url__": "a.tar"})
    assert digest({"__url__": "b.tar", "image": image.clone()}) == before
    image[1, 33, 7] = 1e-9
    assert digest({"image": image, "__url__": "a.tar"}) != before
