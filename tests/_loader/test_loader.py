import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import ray_torchsource as rts
from tests._loader.data import Ids, as_rank, assert_each_sample_once_per_epoch, ids, setup, two_epochs


def test_plain_python_gives_each_sample_once_per_epoch():
    assert_each_sample_once_per_epoch([two_epochs()])


@pytest.mark.parametrize("dataset", [range(3), Ids(3)], ids=["map", "stream"])
def test_batches_are_collated_by_the_users_function_and_moved(dataset):
    original = DataLoader(dataset, batch_size=2, collate_fn=lambda xs: {"x": torch.tensor(xs), "raw": xs})
    loader = rts.setup_dataloader(original, device="meta")
    assert [(batch["x"].is_meta, batch["raw"]) for batch in loader] == [(True, [0, 1]), (True, [2])]
    assert (loader.dataset, loader.batch_size) == (dataset, 2)


@pytest.mark.gpu
def test_batches_arrive_on_the_gpu_and_the_state_counts_only_those():
    loader = rts.setup_dataloader(DataLoader(range(6), batch_size=2, pin_memory=True, num_workers=1))
    got = [(not batch.is_cpu, batch.tolist(), loader.state_dict()["position"]) for batch in loader]
    assert got == [(True, [0, 1], 2), (True, [2, 3], 4), (True, [4, 5], 6)]


@pytest.mark.parametrize("dataset", [range(4), Ids(4)], ids=["map", "stream"])
def test_a_loader_can_be_pickled_and_finds_its_rank_later(dataset):
    loader = setup(dataset, num_workers=1)
    assert ids(loader) == [0, 1, 2, 3]
    with as_rank(1, 2):
        assert ids(pickle.loads(pickle.dumps(loader))) == [1, 3]


@pytest.mark.release
def test_spawned_workers_follow_the_epoch():
    from tests._loader.data import Noisy, ShuffledIds

    arguments = {"batch_size": 3, "num_workers": 2, "persistent_workers": True}
    spawned = setup(ShuffledIds(10), multiprocessing_context="spawn", **arguments)
    forked = setup(ShuffledIds(10), **arguments)
    assert [ids(spawned), ids(spawned)] == [ids(forked), ids(forked)]
    spawned, forked = setup(Noisy(4), multiprocessing_context="spawn", num_workers=1), setup(Noisy(4))
    assert [float(draw) for _, draw in spawned] == [float(draw) for _, draw in forked]
    assert spawned.state_dict() == forked.state_dict()


def test_sampler_set_epoch_reaches_the_loader():
    loader = setup(range(4))
    loader.sampler.set_epoch(7)
    assert loader.state_dict()["epoch"] == 7


def test_loading_a_state_ends_an_open_pass():
    loader = setup(range(4))
    earlier = iter(loader)
    next(earlier), loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="ended by load_state_dict"):
        next(earlier)


@pytest.mark.parametrize(
    ("loader", "options", "error", "said"),
    [
        ([1, 2], {}, TypeError, "but got list. Wrap a dataset"),
        (setup(range(2)), {}, TypeError, "already set up"),
        (DataLoader(range(2)), {"mode": "test"}, ValueError, "mode must be one of"),
        (DataLoader(range(2)), {"uneven": "trim"}, ValueError, "uneven must be one of"),
        (DataLoader(range(2)), {"sharding": None}, ValueError, "sharding must be one of"),
        (DataLoader(range(2)), {"sharding": "worker_info"}, ValueError, "is for streams"),
        (DataLoader(range(2)), {"seed": 1.5}, TypeError, "seed must be"),
        (DataLoader(range(2)), {"device": "gpu"}, ValueError, "device must be"),
        (DataLoader(range(2)), {"group": [0, 1]}, TypeError, "group must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(loader, options, error, said):
    with pytest.raises(error, match=said):
        rts.setup_dataloader(loader, **options)


def test_a_rank_outside_the_world_is_refused():
    with as_rank(2, 2), pytest.raises(ValueError, match="RANK='2' and WORLD_SIZE='2'"):
        ids(setup(range(2)))
