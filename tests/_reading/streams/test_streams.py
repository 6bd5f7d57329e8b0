"""Streams that are read whole, or that shard themselves."""

import pickle
from itertools import count, islice

import pytest
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

from ray_torchsource._reading.streams import Shard, find_split, read_shard


def shards(dataset, number, sharding="auto", **options):
    return [list(read_shard(dataset, Shard(i, number, **options), sharding)) for i in range(number)]


class InsideWorkers(IterableDataset):
    """Reads as the loader does: from real DataLoader workers, each taking one shard of several."""

    def __init__(self, dataset, sharding, shard_of):
        self.dataset, self.sharding, self.shard_of = dataset, sharding, shard_of

    def __iter__(self):
        yield list(read_shard(self.dataset, self.shard_of(get_worker_info().id), self.sharding))


def in_two_workers(dataset, sharding, shard_of):
    inside = InsideWorkers(dataset, sharding, shard_of)
    return list(DataLoader(inside, batch_size=None, num_workers=2, multiprocessing_context="fork"))


class Strided(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        yield from range(10) if info is None else range(info.id, 10, info.num_workers)


class Endless(IterableDataset):
    def __iter__(self):
        return count()


class OnlySeeded(IterableDataset):
    def __iter__(self):
        yield get_worker_info().seed


class WithEpochs(IterableDataset):
    epoch = 5

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield self.epoch


def test_an_unknown_stream_is_not_split_and_the_reason_says_how_to_go_parallel():
    numbers = (n for n in range(3))
    split = pickle.loads(pickle.dumps(find_split(numbers, "auto")))
    assert split.max_shards == 1
    assert 'sharding="worker_info"' in split.reason and "(shard_index, num_shards)" in split.reason
    assert shards(numbers, 1) == [[0, 1, 2]]


@pytest.mark.parametrize("sharding", ["auto", "none"])
def test_a_stream_that_cannot_be_split_refuses_several_shards(sharding):
    with pytest.raises(ValueError, match="cannot be read in 2 shards"):
        shards(Strided(), 2, sharding)


def test_a_dataset_that_shards_itself_gives_each_sample_once():
    assert find_split(Strided(), "worker_info").max_shards is None
    assert shards(Strided(), 3, "worker_info") == [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]]
    assert shards(Strided(), 12, "worker_info")[9:] == [[9], [], []]


def test_the_consumer_never_sees_the_emulated_worker():
    assert [get_worker_info() for _ in read_shard(Strided(), Shard(0, 5), "worker_info")] == [None, None]


def test_a_failing_dataset_leaves_no_emulated_worker_behind():
    with pytest.raises(ZeroDivisionError):
        next(read_shard((1 / n for n in [0]), Shard(0, 2), "worker_info"))
    assert get_worker_info() is None


@pytest.mark.parametrize("dataset", [Endless(), OnlySeeded(), ChainDataset([WithEpochs(), Strided()])])
def test_a_dataset_that_ignores_its_worker_id_fails_before_its_first_sample(dataset):
    with pytest.raises(ValueError, match=f"{type(dataset).__name__} gave a sample without reading"):
        next(read_shard(dataset, Shard(1, 2), "worker_info"))


def test_inside_a_real_worker_only_our_shard_counts():
    assert in_two_workers(Strided(), "auto", lambda _: Shard(0, 1)) == [list(range(10))] * 2
    assert in_two_workers(Strided(), "worker_info", lambda w: Shard(2 + w, 4)) == [[2, 6], [3, 7]]


def test_an_endless_stream_is_read_lazily():
    assert list(islice(read_shard(Endless(), Shard(0, 1), "auto"), 3)) == [0, 1, 2]


def test_the_epoch_is_passed_on_only_when_there_is_one():
    assert shards(WithEpochs(), 1) == [[5]]
    assert shards(WithEpochs(), 1, epoch=2) == [[2]]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"sharding must be one of .* 'workers'"):
        find_split(Strided(), "workers")
    with pytest.raises(ValueError, match=r"range\(2\), but got 2"):
        Shard(2, 2)
