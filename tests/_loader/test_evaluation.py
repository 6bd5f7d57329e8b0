"""`mode="eval"` and `Loader.indices`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import ray_torchsource as rts
from tests._loader.data import Faulty, Noisy, ShuffledIds, flat, ids, on_ranks


def evaluating(dataset, uneven="auto", **arguments):
    return rts.setup_dataloader(DataLoader(dataset, collate_fn=list, **arguments), mode="eval", uneven=uneven)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Noisy(9), ShuffledIds(9)], ids=["map", "stream"])
def test_every_pass_has_the_same_samples_and_draws(dataset, workers):
    loader = evaluating(dataset, batch_size=2, num_workers=workers, persistent_workers=bool(workers))
    first = list(loader)
    next(iter(loader)), loader.set_epoch(4), loader.sampler.set_epoch(5)
    assert list(loader) == list(loader) == first


def test_the_validation_part_of_a_nanoset_keeps_its_windows(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(4000, dtype=np.uint16))
    _, part = rts.Nanoset(tmp_path / "tokens.npy", sequence_length=9, num_samples=40).split(0.8, 0.2)
    expected = [part[index]["input_ids"][0] for index in range(len(part))]
    loader = evaluating(part, batch_size=3)
    assert [[sample["input_ids"][0] for sample in flat(loader)] for _ in range(2)] == [expected] * 2


@given(length=st.integers(0, 40), count=st.integers(1, 5), size=st.integers(1, 5), drop_last=st.booleans())
def test_the_ranks_batches_end_to_end_are_the_dataset(length, count, size, drop_last):
    def read():
        loader = evaluating(range(length), batch_size=size, drop_last=drop_last)
        steps = [batch for batch in loader if not loader.repeated]
        assert len(loader) == len(steps)
        return steps

    shares = on_ranks(count, read)
    steps = [len(share) for share in shares]
    in_turn = [share[step] for step in range(max(steps)) for share in shares if step < len(share)]
    assert flat(in_turn) == flat(DataLoader(range(length), size, drop_last=drop_last, collate_fn=list))
    can_be_equal = not drop_last and length >= count * max(steps)
    assert max(steps) - min(steps) <= (not can_be_equal)


def test_a_bad_sample_is_not_made_up_for_by_a_repeat():
    loader = DataLoader(Faulty(7, bad={1}), 3, drop_last=True, collate_fn=list)
    assert list(rts.setup_dataloader(loader, mode="eval", max_errors=1)) == [[0, 2], [3, 4, 5]]


def test_an_explicit_uneven_wins():
    assert on_ranks(2, lambda: list(evaluating(range(3), "pad"))) == [[[0], [2]], [[1], [0]]]


def test_indices_are_those_of_the_batchs_samples():
    loader = rts.setup_dataloader(DataLoader(Faulty(20, bad={3, 4}), 4, shuffle=True), max_errors=2)
    assert loader.indices is None
    assert all(loader.indices == batch.tolist() for batch in loader)
    loader = rts.setup_dataloader(DataLoader(ShuffledIds(4)))
    assert [loader.indices for _ in loader] == [None] * 4 and len(ids(loader)) == 4
