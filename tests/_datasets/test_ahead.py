"""What a dataset in a store is told of its next samples, by our readers and by its own guesses."""

from itertools import chain

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, WeightedRandomSampler

import ray_torchsource as rts
from ray_torchsource._datasets.ahead import Guesser, ReadsAhead, with_upcoming
from tests import examples


class Told(ReadsAhead, Dataset):
    """A sample has its index, a draw, and how many samples before it was announced, or -1."""

    def __init__(self, length=400, *, is_remote=True):
        self._length = length
        self._guesser = Guesser() if is_remote else None
        self._reads = 0
        self._announced_at = {}

    def __len__(self):
        return self._length

    def _announce(self, indices):
        for index in indices:
            self._announced_at.setdefault(index, self._reads)

    def __getitem__(self, index):
        self._guess_after([index])
        lead = self._reads - self._announced_at.get(index, self._reads + 1)
        self._reads += 1
        return {"index": index, "lead": lead, "draw": torch.rand(())}


def column(batches, name):
    return torch.cat([batch[name] for batch in batches])


WRAPPED = {
    "itself": Told,
    "a subset": lambda: Subset(Told(800), [(7 * n) % 800 for n in range(400)]),
    "a concatenation": lambda: ConcatDataset([Told(100), Told(300)]),
    "a blend": lambda: rts.Blend([Told(200), Told(200)]),
    "a subset of a blend": lambda: Subset(rts.Blend([Told(500)]), range(400)),
}


@given(st.lists(st.integers(1, 300), max_size=60), st.integers(1, 5))
@settings(max_examples=examples(30, release=300))
def test_each_index_is_announced_once_to_its_own_worker_before_it_is_read(sizes, workers):
    batches = [[(number, n) for n in range(size)] for number, size in enumerate(sizes)]
    given_back = list(with_upcoming(batches, lambda batch: batch, workers))
    assert [batch for batch, _ in given_back] == batches
    for worker in range(workers):
        announced = []
        for batch, upcoming in given_back[worker::workers]:
            announced += upcoming
            assert batch[-1] in announced
        assert announced == list(chain(*batches[worker::workers]))


@pytest.mark.parametrize(("kind", "workers"), [*((kind, 0) for kind in WRAPPED), ("a blend", 2)])
def test_the_loader_announces_shuffled_samples_batches_ahead(kind, workers):
    batches = DataLoader(WRAPPED[kind](), 8, shuffle=True, num_workers=workers)
    leads = column(rts.setup_dataloader(batches), "lead")
    assert leads.min() >= 0
    assert leads.median() >= 16


def test_a_users_sampler_is_not_run_ahead_but_its_batch_is_announced():
    sampler = WeightedRandomSampler([1.0] * 400, 400, replacement=False)
    leads = column(rts.setup_dataloader(DataLoader(Told(), 8, sampler=sampler)), "lead")
    assert leads.min() >= 0
    assert leads.median() < 8


@pytest.mark.parametrize(("kind", "workers"), [("itself", 0), ("a blend", 0), ("a blend", 2)])
def test_the_next_batches_of_a_plain_dataloader_are_guessed(kind, workers):
    leads = column(DataLoader(WRAPPED[kind](), 8, num_workers=workers), "lead")
    assert (leads[4:] >= 0).all()
    assert leads.median() >= 16


def test_a_plain_dataloader_that_shuffles_a_blend_announces_each_batch_and_no_more():
    source = Told()
    batches = iter(DataLoader(rts.Blend([source]), 8, shuffle=True))
    assert column([next(batches) for _ in range(5)], "lead").min() >= 0
    assert len(source._announced_at) == 40


def test_a_blends_draws_do_not_depend_on_where_its_sources_lie():
    def draws(is_remote):
        blend = rts.Blend([Told(40, is_remote=is_remote)])
        return column(rts.setup_dataloader(DataLoader(blend, 8), seed=3), "draw")

    assert torch.equal(draws(True), draws(False))


@pytest.mark.parametrize("kind", ["itself", "a subset of a blend"])
def test_a_job_announces_its_samples(kind, tmp_path):
    result = rts.export(WRAPPED[kind](), tmp_path / "out", engine="local", num_workers=0, verify=False)
    leads = result.to_pandas()["lead"]
    assert leads[1:].min() >= 0
    assert leads.median() >= 16


@pytest.mark.parametrize("kind", ["itself", "a subset of a blend"])
def test_a_read_announces_its_shuffled_samples(kind):
    from tests._ray.read import local

    leads = local.column(local.read_pass(WRAPPED[kind], tasks=2, shuffle=True, verify=False), "lead")
    assert len(leads) == 400
    assert min(leads) >= 0
