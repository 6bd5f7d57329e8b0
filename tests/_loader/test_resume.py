import json
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, SubsetRandomSampler, WeightedRandomSampler

from tests import SAMPLES
from tests._loader import stored
from tests._loader.data import (
    Buckets,
    Ids,
    SelfSharding,
    ShuffledIds,
    as_rank,
    batches,
    flat,
    ids,
    on_ranks,
    pipe,
    setup,
)
from tests._loader.test_dataloader2 import setup2

SAMPLE = SAMPLES / "loader-state-v1.json"
WORKERS = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "in order": lambda: setup(range(10), batch_size=4),
    "shuffled": lambda: setup(range(10), batch_size=4, shuffle=True, drop_last=True),
    "shuffled, workers": lambda: setup(range(10), batch_size=4, shuffle=True, **WORKERS),
    "sampler": lambda: setup(range(10), batch_size=4, sampler=WeightedRandomSampler(range(10), 15)),
    "batch sampler": lambda: setup(range(10), batch_sampler=Buckets(10)),
    "distributed sampler": lambda: setup(
        range(10), batch_size=2, sampler=DistributedSampler(range(10), 2, 1)
    ),
    "stream": lambda: setup(ShuffledIds(10), batch_size=3),
    "stream, workers": lambda: setup(ShuffledIds(10), batch_size=3, **WORKERS),
    "self-sharding": lambda: setup(SelfSharding(10), sharding="worker_info", batch_size=4),
    "pipe": lambda: setup(pipe(10), batch_size=4),
    "DataLoader2": lambda: setup2(pipe(10).batch(4)),
    "DataLoader2, workers": lambda: setup2(pipe(8).batch(4), "workers"),
}


def state_after(loader, steps):
    assert len(list(islice(loader, steps))) == steps
    return loader.state_dict()


@pytest.mark.parametrize("place", [(0, 1), (1, 2)], ids=["alone", "rank 1 of 2"])
@pytest.mark.parametrize("name", LOADERS)
def test_it_restores_at_every_step_of_two_epochs(name, place):
    with as_rank(*place):
        loader, epochs, saved = LOADERS[name](), [], []
        for epoch in range(2):
            epochs.append([])
            saved.append((epoch, 0, loader.state_dict()))
            for batch in loader:
                epochs[epoch] += batches([batch])
                saved.append((epoch, len(epochs[epoch]), loader.state_dict()))
        epochs.append(batches(loader))
        assert all(epochs)
        for epoch, step, state in saved:
            assert {type(value) for value in state.values()} <= {int, str}
            restored = LOADERS[name]()
            restored.load_state_dict(json.loads(json.dumps(state)))
            assert restored.state_dict() == state
            assert [batches(restored), batches(restored)] == [epochs[epoch][step:], epochs[epoch + 1]]


def test_a_state_saved_after_4_of_10_gives_the_other_6_and_rereads_nothing():
    class Watched(list):
        def __getitem__(self, index):
            read.append(index)
            return index

    read, loader = [], setup(Watched(range(10)), batch_size=2)
    loader.load_state_dict(state_after(setup(range(10), batch_size=2), 2))
    loader.set_epoch(0)
    read.clear()  # Of the few samples that tell one dataset from another.
    assert ids(loader) == read == [4, 5, 6, 7, 8, 9]
    assert ids(loader) == list(range(10))


def test_resuming_near_the_end_of_a_huge_epoch_is_immediate():
    loader = setup(range(10**15), shuffle=True)
    loader.load_state_dict(loader.state_dict() | {"position": 10**15 - 3})
    assert len(set(ids(loader))) == 3


@given(
    before=st.integers(1, 4),
    after=st.integers(1, 5),
    steps=st.integers(0, 3),
    size=st.integers(1, 4),
    custom=st.booleans(),
)
def test_map_style_data_resumes_on_other_ranks_and_batch_sizes(before, after, steps, size, custom):
    def make(batch_size):
        order = {"sampler": SubsetRandomSampler(range(41))} if custom else {"shuffle": True}
        return setup(range(41), uneven="exact", batch_size=batch_size, **order)

    def begin():
        loader = make(3)
        return ids(islice(loader, steps)), loader.state_dict()

    def finish():
        loader = make(size)
        loader.load_state_dict(states[0])
        return ids(loader)

    seen, states = zip(*on_ranks(before, begin), strict=True)
    assert all(state == states[0] for state in states)
    assert sorted(flat(seen) + flat(on_ranks(after, finish))) == list(range(41))


def test_a_state_from_2_ranks_finishes_its_epoch_on_4_in_equal_steps():
    def begin():
        loader = setup(range(30), batch_size=3, shuffle=True, num_workers=1)
        return ids(islice(loader, 1)), loader.state_dict()

    def finish():
        loader = setup(range(30), batch_size=3, shuffle=True)
        loader.load_state_dict(states[0])
        return ids(loader)

    seen, states = zip(*on_ranks(2, begin), strict=True)
    rest = on_ranks(4, finish)
    assert [len(share) for share in rest] == [6] * 4
    assert sorted(flat(seen) + flat(rest)) == list(range(30))


def test_the_state_counts_what_was_handed_out_while_the_device_reads_ahead(monkeypatch):
    from ray_torchsource._core.device import one_ahead

    monkeypatch.setattr("ray_torchsource._loader.opening.on_device", lambda pieces, _: one_ahead(pieces))
    loader = setup(range(6), batch_size=2)
    assert [loader.state_dict()["position"] for _ in loader] == [2, 4, 6]


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (lambda: setup(range(11)), "length was 10 and is now 11"),
        (lambda: setup(range(10), shuffle=True), "order was sequential and is now shuffled"),
        (lambda: setup(range(10), seed=3), "seed was 0 and is now 3"),
        (lambda: setup(Ids(10)), "is now stream"),
    ],
)
def test_a_state_from_other_data_is_refused(other, said):
    with pytest.raises(ValueError, match=said):
        other().load_state_dict(state_after(setup(range(10)), 2))


@pytest.mark.parametrize(
    ("saved", "other", "said"),
    [
        (lambda: setup(Ids(20)), lambda: setup(Ids(25, 5)), "begins with other samples"),
        (lambda: setup(Ids(20)), lambda: setup(Ids(10)), "ends after 10"),
        (
            lambda: setup(range(20), sampler=range(20)),
            lambda: setup(range(20), sampler=range(1, 20)),
            "begins",
        ),
    ],
)
def test_a_replay_that_finds_other_samples_is_refused(saved, other, said):
    loader = other()
    loader.load_state_dict(state_after(saved(), 12))
    with pytest.raises(ValueError, match=said):
        ids(loader)


def test_the_check_of_first_samples_can_be_waived():
    loader = setup(Ids(15, 10))
    loader.load_state_dict(state_after(setup(Ids(5)), 3), verify=False)
    assert ids(loader) == [13, 14]


def test_a_stream_needs_the_same_numbers_only_in_mid_epoch():
    saved, other = setup(Ids(6), batch_size=2), setup(Ids(6), batch_size=3, num_workers=1)
    with pytest.raises(ValueError, match="workers was 0 and is now 1; batch_size was 2 and is now 3"):
        other.load_state_dict(state_after(saved, 2))
    ids(saved)
    other.load_state_dict(saved.state_dict())
    assert other.state_dict()["epoch"] == 2


@pytest.mark.parametrize(
    ("change", "error", "said"),
    [
        (lambda state: state | {"version": 5}, ValueError, "version 5.*Upgrade"),
        (lambda state: state | {"version": 2}, ValueError, "version 2, which no release has written"),
        (lambda state: state | {"position": -1}, ValueError, "'position' must be 0 or more"),
        (lambda state: state | {"epoch": "1"}, TypeError, "'epoch' must be a whole number"),
        (lambda state: {"model": state}, ValueError, "not a state from Loader"),
        (lambda state: None, TypeError, "but got NoneType"),
    ],
)
def test_a_malformed_state_is_refused_and_changes_nothing(change, error, said):
    loader = setup(range(4))
    with pytest.raises(error, match=said):
        loader.load_state_dict(change(loader.state_dict()))
    assert ids(loader) == [0, 1, 2, 3]


def test_states_of_version_1_still_resume_where_they_were_saved():
    sample = json.loads(SAMPLE.read_text())
    loaders = {"map": setup(range(10), batch_size=2, shuffle=True), "stream": setup(Ids(10), batch_size=2)}
    for name, loader in loaders.items():
        loader.load_state_dict(sample[name]["state"])
        assert ids(loader) == sample[name]["rest"]


@pytest.mark.parametrize("version", [1, 3, 4])
def test_stored_states_of_every_kind_give_the_rest_of_their_epoch(version, tmp_path):
    makers = stored.makers(tmp_path)
    for line in (SAMPLES / f"loader-states-v{version}.jsonl").read_text().splitlines():
        case = json.loads(line)
        for rank, rest in enumerate(case["rest"]):
            with as_rank(rank, len(case["rest"])):
                loader = stored.build(case["name"], makers[case["name"]], case["workers"])
                loader.load_state_dict(case["state"])
                loader.load_state_dict(loader.state_dict())
                assert list(loader) == rest, case
                assert loader.state_dict()["rules"] == 4
