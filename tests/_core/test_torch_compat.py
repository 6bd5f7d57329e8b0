import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from ray_torchsource._core.torch_compat import datapipes, workers


def worker_infos():
    while True:
        yield get_worker_info()


def test_an_emulated_worker_is_seen_by_the_dataset_and_not_by_its_consumer():
    worker = workers.EmulatedWorker(2, 3, 7, "data")
    samples = workers.iterate_as_worker(worker_infos(), worker)
    for _ in range(2):
        assert next(samples) is worker
        assert get_worker_info() is None


def test_a_worker_can_be_hidden():
    hidden = workers.iterate_as_worker(worker_infos(), None)
    assert next(workers.iterate_as_worker(hidden, workers.EmulatedWorker(0, 2, 0, None))) is None


def test_a_worker_notes_what_it_is_asked_of_its_share():
    worker = workers.EmulatedWorker(2, 3, 7, "data")
    assert (worker.seed, worker.dataset, worker.asked) == (7, "data", set())
    assert (worker.num_workers, worker.asked) == (3, {"num_workers"})
    assert (worker.id, worker.asked) == (2, {"num_workers", "id"})


def test_branches_lead_from_the_end_of_a_datapipe_to_each_source():
    left, right = IterableWrapper([1]), IterableWrapper([2])
    filtered = left.sharding_filter()
    both = filtered.zip(right)
    branches = datapipes.datapipe_branches(both)
    assert branches == [[both, filtered, left], [both, right]]
    assert [datapipes.is_sharding_filter(step) for step in branches[0]] == [False, True, False]


def test_a_sharding_filter_that_was_set_by_hand_is_recognised():
    plain, shared, grouped = (IterableWrapper([1]).sharding_filter() for _ in range(3))
    shared.apply_sharding(2, 1)
    grouped.apply_sharding(1, 0, SHARDING_PRIORITIES.DISTRIBUTED)
    listening = IterableWrapper([1]).sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING)
    answers = [datapipes.is_set_by_hand(step) for step in (plain, shared, grouped, listening)]
    assert answers == [False, True, True, True]


def test_a_registered_type_is_collated_our_way_inside_any_sample():
    class Marked(dict):
        pass

    workers.register_collate(Marked, lambda batch, *, collate_fn_map: len(batch))
    count, numbers = default_collate([(Marked(), 1), (Marked(), 2)])
    assert count == 2
    assert torch.equal(numbers, torch.tensor([1, 2]))


def test_a_ranks_share_of_a_pipe_can_be_divided_again_by_dataloader2s_workers():
    from torch.utils.data.datapipes.iter import IterableWrapper
    from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

    from ray_torchsource._core.torch_compat.datapipes import shard_across_ranks

    pipe = IterableWrapper(range(8)).sharding_filter()
    shard_across_ranks(pipe, 1, 2)
    assert list(pipe) == [1, 3, 5, 7]
    pipe.apply_sharding(2, 0, SHARDING_PRIORITIES.MULTIPROCESSING)
    assert list(pipe) == [2, 6]
