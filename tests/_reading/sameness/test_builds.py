import random

import pytest

from ray_torchsource._core.fingerprint import fingerprint
from ray_torchsource._reading.sameness.builds import Description
from ray_torchsource._reading.sameness.contents import look_at


def described(*fetches):
    description = Description(10)
    for sample in fetches:
        description.add(3, None if sample is None else fingerprint(sample))
    return description


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (described({"id": 1, "x": 0.5 + 1e-7}), None),
        (described(None), None),
        (described({"id": 1, "x": 0.1}, {"id": 1, "x": 0.2}), None),
        (described({"id": 2, "x": 0.1}, {"id": 2, "x": 0.2}), "they differ at index 3, in sample['id']"),
        (described({"id": 1, "x": 0.5, "y": 0}), "they differ at index 3, in sample['y']"),
    ],
    ids=["rounding", "a failure", "noise", "another sample beside noise", "another field"],
)
def test_only_a_steady_difference_counts_from_either_side(other, expected):
    ours = described({"id": 1, "x": 0.5})
    assert ours.difference(other) == other.difference(ours) == expected


class Masked:
    """Masks a few tokens, by draws that the loader cannot seed."""

    def __init__(self, seed):
        self.draws = iter(random.Random(seed).choices([True, False], [15, 85], k=2000))

    def __getitem__(self, index):
        return {"id": index, "tokens": [0 if next(self.draws) else token for token in range(1, 65)]}


def test_sparse_noise_never_makes_two_ranks_differ():
    first, *others = (look_at(Masked(seed), 100).description for seed in range(5))
    assert first.noisy == {"sample['tokens']"}
    assert [first.difference(other) for other in others] == [None] * 4
