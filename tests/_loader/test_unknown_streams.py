"""Streams that we know nothing about: no sample is lost to a skip, a check or a resume."""

import multiprocessing
import queue
import random
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import ray_torchsource as rts
from tests._loader import streams
from tests._loader.data import Ids, SelfSharding, SizedIds, default, flat, ids, setup


class FromAQueue(IterableDataset):
    def __init__(self, items, asks=False):
        self.items, self.asks = items, asks

    def __iter__(self):
        self.name = get_worker_info().id if self.asks else None
        while True:
            try:
                yield self.items.get(timeout=0.3)
            except queue.Empty:
                return


def filled(length):
    items = multiprocessing.Queue()
    for number in range(length):
        items.put(number)
    return items


def test_a_sample_that_one_reader_skips_costs_that_sample():
    stream = streams.Plain(200, streams.Skip(20))
    found = ids(default(stream, batch_size=4, num_workers=2, worker_init_fn=streams.note_worker))
    assert found == [number for number in range(200) if number != 20]


@pytest.mark.parametrize(("sharding", "asks"), [("auto", False), ("auto", True), ("worker_info", False)])
def test_every_item_of_a_queue_arrives(sharding, asks):
    loader = setup(FromAQueue(filled(200), asks), sharding=sharding, batch_size=4, num_workers=2)
    assert sorted(ids(loader)) == list(range(200))


def test_a_resumed_queue_loses_nothing(caplog):
    items = filled(200)
    loader, resumed = (setup(FromAQueue(items), batch_size=8) for _ in range(2))
    seen = ids(islice(loader, 5))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + ids(resumed)) == list(range(200)) and "right for a queue" in caplog.text


def test_noise_that_cannot_be_seeded_does_not_stop_a_resume():
    class WithNoise(Ids):
        def __iter__(self):
            return ((number, np.random.default_rng().random()) for number in self.ids)

    loader, resumed = (setup(WithNoise(40), batch_size=4) for _ in range(2))
    list(islice(loader, 5))
    resumed.load_state_dict(loader.state_dict())
    assert flat(batch[0].tolist() for batch in resumed) == list(range(20, 40))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_has_lost_a_sample_in_the_middle_is_refused_on_resuming(workers):
    changed = Ids(40)
    del changed.ids[15]
    loader, resumed = (setup(stream, batch_size=4, num_workers=workers) for stream in (Ids(40), changed))
    list(islice(loader, 5))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=r"^Epoch 0 has other samples.*verify=False"):
        ids(resumed)
    resumed.load_state_dict(loader.state_dict(), verify=False)
    assert ids(resumed) == list(range(21, 40))


def test_a_stream_that_splits_itself_is_read_by_all_workers_once():
    reads = multiprocessing.Value("i", 0)

    class Counted(SelfSharding):
        def __iter__(self):
            for number in super().__iter__():
                with reads.get_lock():
                    reads.value += 1
                yield number, get_worker_info().id

    found = flat(default(Counted(20), batch_size=2, num_workers=2, collate_fn=list))
    assert sorted(found) == [(number, number % 2) for number in range(20)] and reads.value == 20


def test_a_stream_that_asks_for_its_worker_and_does_not_split_comes_once():
    class Logs(Ids):
        def __iter__(self):
            rng = random.Random(getattr(get_worker_info(), "id", 0))
            return ((number, rng.random()) for number in self.ids)

    loader = default(Logs(20), batch_size=4, num_workers=2, collate_fn=list)
    assert [[number for number, _ in flat(loader)] for _ in range(2)] == [list(range(20))] * 2


@pytest.mark.parametrize("size", [1, 4])
def test_a_stream_that_splits_by_its_id_alone_loses_nothing(size):
    class FilePerWorker(IterableDataset):
        def __iter__(self):
            return ((20 * get_worker_info().id + line, line, "text") for line in range(20))

    loader = default(FilePerWorker(), batch_size=size, num_workers=2, collate_fn=list)
    assert [sorted(number for number, *_ in flat(loader)) for _ in range(2)] == [list(range(40))] * 2


def test_a_stream_that_grows_between_epochs_has_its_new_length():
    loader = default(stream := SizedIds(4))
    ids(loader), stream.ids.append(4)
    assert len(loader) == len(ids(loader)) == 5
    default(SizedIds(5)).load_state_dict(loader.state_dict())


def test_workers_that_give_the_same_samples_in_other_orders_are_refused():
    class SeededByWorker(Ids):
        def __iter__(self):
            return iter(random.Random(get_worker_info().id).sample(self.ids, len(self.ids)))

    with pytest.raises(ValueError, match="Two workers have read the same samples"):
        ids(default(SeededByWorker(20), batch_size=4, num_workers=2))


@pytest.mark.parametrize("order", [1, -1])
def test_a_chain_of_a_stream_that_splits_itself_and_one_that_does_not(order):
    first, second = [SelfSharding(10), Ids(20, 10)][::order]
    assert sorted(ids(default(first + second, num_workers=2))) == list(range(20))


def test_a_worker_init_fn_may_split_by_its_argument_alone():
    def split(number):
        dataset = get_worker_info().dataset
        dataset.ids = dataset.ids[number::2]

    loader = rts.setup_dataloader(DataLoader(Ids(20), 4, num_workers=2, worker_init_fn=split))
    assert sorted(ids(loader)) == list(range(20))


@pytest.mark.parametrize("seeds", [False, True])
@pytest.mark.parametrize("module", [random, np.random])
def test_the_shards_draw_alike_only_if_the_stream_seeds_the_generator(monkeypatch, module, seeds):
    class Noise(IterableDataset):
        def __iter__(self):
            if seeds:
                module.seed(0)
            return ((get_worker_info().id, module.random()) for _ in range(4))

    def later_draws(rank):
        monkeypatch.setenv("RANK", rank)
        loader = rts.setup_dataloader(DataLoader(Noise(), None), sharding="worker_info", seed=1)
        return [noise for _, noise in loader][1:]

    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (later_draws("0") == later_draws("1")) == seeds
