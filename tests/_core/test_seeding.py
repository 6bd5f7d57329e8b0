import random

import numpy as np
import pytest
import torch

from ray_torchsource._core.seeding import RandomStream, seed_all


def draw():
    return random.random(), np.random.randn(), torch.rand(()).item()


def test_a_stream_goes_on_across_blocks_and_leaves_the_outside_as_it_was():
    def alone(seed):
        seed_all(seed)
        return [draw() for _ in range(3)]

    expected, stream, inside, outside = (alone(2**40), alone(7)), RandomStream(2**40), [], []
    seed_all(7)
    for _ in range(3):
        with stream:
            inside.append(draw())
        outside.append(draw())
    assert (inside, outside) == expected


@pytest.mark.parametrize(
    ("per_batch", "numpy"),
    [(False, np.random.RandomState((5, 0, 1))), (True, np.random.RandomState(np.random.MT19937(5)))],
)
def test_the_numbers_that_saved_states_replay_never_change(per_batch, numpy):
    expected = random.Random(5).random(), numpy.randn(), torch.rand((), generator=torch.manual_seed(5)).item()
    with RandomStream(5, per_batch=per_batch):
        assert draw() == expected
