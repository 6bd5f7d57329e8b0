"""Under `max_errors`, a sample that ends its worker is a bad sample."""

import os
import signal
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ray_torchsource as rts

LENGTH = 24


class Deadly:
    """Each sample is its number and a random draw. It is larger than a pipe holds."""

    def __init__(self, *fatal):
        self.fatal = set(fatal)

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        if int(index) in self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return int(index), torch.rand(()).item(), np.zeros(2**14)


class DeadlyTogether(Deadly):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def setup(dataset, max_errors=2, **arguments):
    loader = DataLoader(dataset, 3, num_workers=2, collate_fn=list, **arguments)
    return rts.setup_dataloader(loader, max_errors=max_errors, seed=0)


def samples_of(batches):
    return [(number, draw) for batch in batches for number, draw, _ in batch]


def numbers_of(batches):
    return [number for number, _ in samples_of(batches)]


def without(*left_out):
    return [number for number in range(LENGTH) if number not in left_out]


@pytest.mark.parametrize("kind", [Deadly, DeadlyTogether])
def test_the_other_batches_keep_their_draws_and_the_epoch_resumes(kind):
    # The look that a state takes at the data fetches sample 0 too.
    loader = setup(kind(0, 13))
    seen = samples_of(islice(loader, 2))
    resumed = setup(kind(0, 13))
    resumed.load_state_dict(loader.state_dict())
    seen += samples_of(resumed)

    assert [number for number, _ in seen] == without(0, 13)
    unharmed = [sample for sample in samples_of(setup(kind())) if sample[0] // 3 not in (0, 4)]
    assert set(unharmed) <= set(seen)


def test_a_death_during_the_training_step_is_not_raised_there_and_persistent_workers_go_on():
    loader = setup(Deadly(7), persistent_workers=True, sampler=[str(number) for number in range(LENGTH)])
    for _ in loader:
        time.sleep(0.3)  # A worker reaches sample 7 meanwhile, and is still dead when the next pass begins.
        break
    assert numbers_of(loader) == numbers_of(loader) == without(7)


def test_one_too_many_is_named():
    with pytest.raises(rts.SampleError, match=r"(?s)sample 4 of Deadly .*ends the process.*max_errors=1"):
        list(setup(Deadly(1, 4), max_errors=1))


def test_a_collate_fn_that_always_ends_its_worker_is_an_error():
    loader = DataLoader(range(8), 4, num_workers=1, collate_fn=lambda samples: os._exit(1))
    with pytest.raises(RuntimeError, match="not inside any one sample"):
        list(rts.setup_dataloader(loader, max_errors=1))
