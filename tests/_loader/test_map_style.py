import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torch.utils.data.datapipes.map import SequenceWrapper

from tests._loader.data import Buckets, batches, flat, ids, on_ranks, setup


class Draws:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([random.getrandbits(31), np.random.randint(2**31), int(torch.randint(2**31, ()))])


def test_position_p_belongs_to_rank_p_mod_w():
    [whole] = on_ranks(1, lambda: ids(setup(range(12), shuffle=True)))
    assert on_ranks(3, lambda: ids(setup(range(12), shuffle=True))) == [whole[0::3], whole[1::3], whole[2::3]]


@given(
    length=st.integers(0, 40),
    count=st.integers(1, 5),
    size=st.integers(1, 6),
    uneven=st.sampled_from(["pad", "drop", "exact"]),
    drop_last=st.booleans(),
    custom=st.booleans(),
)
def test_shares_are_those_of_torchs_distributed_sampler(length, count, size, uneven, drop_last, custom):
    def read():
        sampler = list(range(length)) if custom else None
        loader = setup(range(length), uneven=uneven, batch_size=size, drop_last=drop_last, sampler=sampler)
        return len(loader), batches(loader)

    for rank, (steps, got) in enumerate(on_ranks(count, read)):
        share = DistributedSampler(range(length), count, rank, shuffle=False, drop_last=uneven == "drop")
        share = range(rank, length, count) if uneven == "exact" else share
        expected = list(BatchSampler(share, size, drop_last))
        if not custom:
            assert got == expected
        elif uneven == "exact":  # A sampler's runs stay together.
            assert got == list(BatchSampler(range(length), size, drop_last))[rank::count]
        else:
            assert list(map(len, got)) == list(map(len, expected))
        assert steps == len(got)


def test_an_epoch_longer_than_one_run_of_indices_holds_each_sample_once():
    shares = on_ranks(2, lambda: ids(setup(range(40_001), uneven="exact", batch_size=1000, shuffle=True)))
    assert sorted(flat(shares)) == list(range(40_001))


@pytest.mark.parametrize(("uneven", "said"), [("pad", "repeats 2 sample"), ("drop", "drops 1 sample")])
def test_it_says_how_many_samples_it_repeats_or_drops(uneven, said, caplog):
    on_ranks(3, lambda: ids(setup(range(10), uneven=uneven)))
    assert caplog.text.count(said) == 1


def test_epochs_reshuffle_by_seed_and_epoch():
    loader = setup(range(20), shuffle=True)
    first, second = ids(loader), ids(loader)
    loader.set_epoch(0)
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    assert ids(loader) == first != ids(setup(range(20), shuffle=True, seed=1))


def test_a_pass_left_early_counts_as_an_epoch_but_an_unused_iterator_does_not():
    reference, loader = setup(range(20), shuffle=True), setup(range(20), shuffle=True)
    iter(loader)
    assert ids(islice(loader, 2)) == ids(reference)[:2]
    assert ids(loader) == ids(reference)


def test_a_distributed_sampler_of_one_replica_gives_both_ranks_everything():
    def read():
        return ids(
            setup(range(8), sampler=DistributedSampler(range(8), num_replicas=1, rank=0, shuffle=False))
        )

    assert on_ranks(2, read) == [list(range(8))] * 2


def test_a_distributed_sampler_wins_inside_a_batch_sampler_and_gets_the_epoch():
    def read():
        sampler = DistributedSampler(range(12), 2, 1)
        loader = setup(range(12), batch_sampler=BatchSampler(sampler, 3, False))
        return [ids(loader), ids(loader)]

    expected = DistributedSampler(range(12), 2, 1)
    epochs = [expected.set_epoch(epoch) or list(expected) for epoch in range(2)]
    assert on_ranks(2, read) == [epochs] * 2


@pytest.mark.parametrize("own_generator", [False, True])
def test_ranks_share_out_one_run_of_a_custom_sampler(own_generator):
    def read():
        generator = torch.Generator().manual_seed(random.getrandbits(60)) if own_generator else None
        loader = setup(range(40), sampler=SubsetRandomSampler(range(0, 40, 2), generator), batch_size=3)
        return ids(loader), ids(loader)

    (a0, a1), (b0, b1) = on_ranks(2, read)
    assert sorted(a0 + b0) == sorted(a1 + b1) == list(range(0, 40, 2))
    assert a0 != a1


def test_weights_and_replacement_keep_their_meaning():
    weighted = on_ranks(2, lambda: ids(setup(range(3), sampler=WeightedRandomSampler([0, 1, 1], 50))))
    assert [len(share) for share in weighted] == [25, 25] and set(flat(weighted)) == {1, 2}
    assert len(ids(setup(range(3), sampler=RandomSampler(range(3), num_samples=7)))) == 7


def test_a_batch_samplers_batches_are_dealt_whole():
    [whole] = on_ranks(1, lambda: batches(setup(range(14), batch_sampler=Buckets(14))))
    assert len(whole) == 7 and sorted(flat(whole)) == list(range(14))
    shares = on_ranks(2, lambda: batches(setup(range(14), batch_sampler=Buckets(14))))
    assert shares == [whole[0::2], whole[1::2] + whole[:1]]


def test_a_sampler_of_index_lists_works_without_batching():
    sampler = BatchSampler(SequentialSampler(range(8)), 2, False)
    shares = on_ranks(2, lambda: batches(setup(torch.arange(8), sampler=sampler, batch_size=None)))
    assert shares == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_an_endless_sampler_is_read_lazily():
    class Endless:
        def __iter__(self):
            while True:
                yield from range(5)

    loader = setup(range(5), sampler=Endless(), batch_size=7)
    assert next(iter(loader)).tolist() == [0, 1, 2, 3, 4, 0, 1]
    with pytest.raises(TypeError, match="no len"):
        len(loader)


def test_a_map_datapipe_is_sharded_once():
    assert on_ranks(2, lambda: ids(setup(SequenceWrapper(range(6))))) == [[0, 2, 4], [1, 3, 5]]


def test_workers_draw_distinct_and_repeatable_numbers():
    def read():
        loader = setup(Draws(), num_workers=2)
        return ids(loader) + ids(loader)

    draws = flat(on_ranks(2, read))
    assert len(set(draws)) == len(draws) == 24
    assert flat(on_ranks(2, read)) == draws
