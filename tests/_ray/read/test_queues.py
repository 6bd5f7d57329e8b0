"""No check takes a sample that comes only once. Such shards are checked as they are read."""

import collections
import contextlib
import itertools
import multiprocessing
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray.util.queue
import torch

import ray_torchsource as rts
from tests._ray.read import queues
from tests._ray.read.datasets import die_once
from tests._ray.read.local import column, read_pass
from tests._ray.read.queues import ITEMS, READERS
from tests._ray.read.test_faults import attempts_until_done, dies_at

ALL = list(range(ITEMS))


def drained(items):
    def take():
        with contextlib.suppress(queue.Empty):
            while True:
                yield items.get(timeout=0.1)

    for n in ALL:
        items.put(n)
    return take


def through_a_thread(folder):
    items = queues.from_a_folder(folder)

    def take():
        with ThreadPoolExecutor(1) as thread:
            yield from thread.submit(lambda: list(items())).result()

    return take


SOURCES = {
    "database": queues.from_a_database,
    "folder": queues.from_a_folder,
    "Queue": lambda _: drained(queue.Queue()),
    "SimpleQueue": lambda _: drained(queue.SimpleQueue()),
    "multiprocessing": lambda _: drained(multiprocessing.Queue()),
    "thread": through_a_thread,
}


@pytest.mark.parametrize(
    ("source", "reader"),
    [*((source, READERS[0]) for source in SOURCES), *(("folder", reader) for reader in READERS[1:])],
)
def test_every_item_of_a_queue_arrives(tmp_path, source, reader):
    factory, options = reader(SOURCES[source](tmp_path))
    assert sorted(column(read_pass(factory, 2, **options), "n")) == ALL


@pytest.mark.parametrize("source", ["folder", "Queue"])
def test_a_queue_that_follows_other_samples_loses_nothing(tmp_path, source):
    items = SOURCES[source](tmp_path)

    def shard(shard_index, num_shards):
        yield from range(ITEMS + shard_index, 1000, num_shards)
        yield from items()

    assert sorted(column(read_pass(shard, 2))) == list(range(1000))


def test_a_bare_except_loses_nothing_or_is_named(tmp_path):
    items = queue.Queue()

    def shard(shard_index, num_shards, tries=1):
        for _ in range(tries):
            with contextlib.suppress(BaseException):
                while True:
                    yield items.get_nowait()

    drained(items)
    assert sorted(column(read_pass(shard, 2))) == ALL
    drained(items)
    with pytest.raises(ValueError, match=r"bare `except`.*may be lost.*verify=False"):
        read_pass(lambda shard_index, num_shards: shard(0, 1, tries=2), 2)


def test_a_queue_that_no_step_gives_away_is_not_emptied_in_silence():
    items = collections.deque(range(2100))

    def shard(shard_index, num_shards):
        while items:
            yield items.popleft()

    with pytest.raises(ValueError, match=r"are lost.*verify=False"):
        read_pass(shard, 2)


def connected(function):
    """A factory that no look is taken at, as if it read from the network."""

    def shard(shard_index, num_shards):
        threading.Thread().start()
        yield from function(shard_index, num_shards)

    return shard


def through_a_buffer(index, count):
    numbers = iter(range(5000))
    held = list(itertools.islice(numbers, 10))
    for place, number in enumerate(numbers):
        held.append(number)
        sample = held.pop(random.randrange(10))
        if place % count == index:
            yield sample


OVERLAPPING = {
    "copies": lambda index, count: range(1000),
    "short copies": lambda index, count: range(5),
    "shifted": lambda index, count: range(index, 1000),
    "labels": lambda index, count: random.Random(0).choices(range(3), k=1000),
    "with noise": lambda index, count: ((n, torch.rand(2)) for n in range(1000)),
    "dealt from other shuffles": through_a_buffer,
}
MERELY_ALIKE = {
    "a constant": lambda index, count: [7] * 300,
    "a cycle": lambda index, count: [n % 3 for n in range(300)],
    "labels": lambda index, count: random.Random(index).choices(range(3), k=300),
    "a header": lambda index, count: [f"{n} {index * (n > 0)}" for n in range(300)],
    "a later duplicate": lambda index, count: [*range(300 * index, 300 * index + 300), *range(300)],
}


@pytest.mark.parametrize("function", OVERLAPPING.values(), ids=OVERLAPPING)
def test_shards_that_repeat_each_other_are_found_as_they_are_read(function):
    read = read_pass(connected(function), 4)
    with pytest.raises(ValueError, match=r"Shards 0 and 1 .* begin with the same samples"):
        [list(read.blocks(task)) for task in range(4)]


@pytest.mark.parametrize("function", MERELY_ALIKE.values(), ids=MERELY_ALIKE)
def test_equal_samples_that_belong_there_are_read(function):
    assert column(read_pass(connected(function), 4)) == [n for index in range(4) for n in function(index, 4)]


def test_copies_among_the_shards_that_no_look_compares_are_found():
    def shard(shard_index, num_shards):
        return range(100 * (shard_index % 5), 100 * (shard_index % 5) + 100)

    with pytest.raises(ValueError, match="Shards 0 and 5"):
        column(read_pass(shard, 8))
    assert len(column(read_pass(shard, 8, verify=False))) == 800


def test_noise_differs_by_shard_and_epoch_without_a_look():
    noisy = connected(lambda index, count: ((n, random.random()) for n in range(index, 40, count)))
    first, second = (column(read_pass(noisy, 4, seed=1, epoch=epoch), "item_1") for epoch in (0, 1))
    assert len({*first, *second}) == 1 + 2 * 36  # The draws for a shard's first sample are its set-up.


@pytest.mark.parametrize("fatal", [0, 3, ITEMS - 1])
def test_a_retry_that_cannot_get_the_items_again_raises(tmp_path, monkeypatch, fatal):
    items, sample = queues.from_a_database(tmp_path), dies_at({fatal}, times=1)
    with pytest.raises(RuntimeError, match="rows would be lost"):
        attempts_until_done(read_pass(lambda: map(sample, items())), monkeypatch)


def test_a_retry_of_a_factory_that_had_taken_the_items_raises(tmp_path, monkeypatch):
    items, sample = queues.from_a_database(tmp_path), dies_at({3}, times=1)
    with pytest.raises(RuntimeError, match="rows would be lost"):
        attempts_until_done(
            read_pass(lambda shard_index, num_shards: map(sample, list(items()))), monkeypatch
        )


def test_a_retry_that_gets_the_same_samples_again_goes_on(monkeypatch):
    sample = dies_at({3}, times=1)
    read = read_pass(connected(lambda index, count: map(sample, ALL)))
    assert attempts_until_done(read, monkeypatch) == (ALL, 1)


def test_every_item_of_rays_queue_arrives(cluster):
    items = ray.util.queue.Queue(actor_options={"num_cpus": 0})
    items.put_nowait_batch(ALL)

    def shard(shard_index, num_shards):
        with contextlib.suppress(ray.util.queue.Empty):
            while True:
                yield items.get_nowait()

    assert sorted(row["item"] for row in rts.from_torch(shard).take_all()) == ALL


@pytest.mark.release
def test_a_worker_that_dies_with_items_of_a_queue_fails_the_read(cluster, tmp_path):
    items = queues.from_a_database(tmp_path)

    def shard(shard_index, num_shards):
        return (n for n in items() if n != 100 or not die_once(tmp_path / "died"))

    with pytest.raises(RuntimeError, match="rows would be lost"):
        rts.from_torch(shard).materialize()
