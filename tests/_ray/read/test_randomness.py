"""Set-up draws agree in every worker, read and epoch. A sample's own draws differ by sample and epoch."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info, random_split

from tests._ray.read.datasets import Calls, Stream
from tests._ray.read.local import column, read_pass, rows_in_new_workers

GLOBAL_DRAWS = [random.random, np.random.rand, lambda: torch.rand(()).item()]
GLOBAL_SEEDS = [random.seed, np.random.seed, torch.manual_seed]


def read(factory, tasks=1, name="item", **options):
    return [row[name] for row in rows_in_new_workers(read_pass(factory, tasks, **options))]


def test_a_generator_functions_random_split_is_one_split_in_every_read_and_epoch():
    def part(number):
        yield from random_split(range(1000), [800, 200])[number]

    test = read(partial(part, 1), seed=1)
    for options in {}, {"seed": 2, "epoch": 3}:
        assert sorted(read(partial(part, 0), **options) + test) == list(range(1000))


def shuffled_files(shard_index, num_shards):
    files = list(range(20))
    random.shuffle(files)
    for file in files[shard_index::num_shards]:
        yield from range(50 * file, 50 * file + 50)


def shuffled_through_a_buffer(shard_index, num_shards):
    def everything():
        held = list(range(10))
        for number in range(10, 1000):
            yield held.pop(np.random.randint(10))
            held.append(number)
        yield from held

    return (number for place, number in enumerate(everything()) if place % num_shards == shard_index)


def as_a_worker(function):
    def own_share():
        worker = get_worker_info()
        return function(worker.id, worker.num_workers) if worker else function(0, 1)

    return Stream(own_share)


@pytest.mark.parametrize("function", [shuffled_files, shuffled_through_a_buffer])
def test_shards_of_a_shuffle_are_disjoint(function):
    assert sorted(read(function, 4)) == list(range(1000))
    first, second = (read(partial(as_a_worker, function), 4, sharding="worker_info", epoch=e) for e in (0, 1))
    assert sorted(first) == sorted(second) == list(range(1000))
    assert first != second


@pytest.mark.parametrize(("draw", "seed"), list(zip(GLOBAL_DRAWS, GLOBAL_SEEDS, strict=True)))
def test_a_stream_that_seeds_its_own_filter_holds_out_the_same_rows(draw, seed):
    def part(is_test):
        seed(0)
        yield from (number for number in range(500) if (draw() < 0.2) == is_test)

    assert sorted(read(partial(part, True)) + read(partial(part, False), epoch=1)) == list(range(500))


@pytest.mark.parametrize("draw", GLOBAL_DRAWS)
def test_a_set_up_that_draws_much_is_not_taken_for_one_that_seeds(draw):
    def noisy():
        for _ in range(50_000):
            draw()
        yield from (draw() for _ in range(5))

    first, second = (read(noisy, seed=1, epoch=epoch)[1:] for epoch in (0, 1))
    assert len({*first, *second}) == 8


def test_a_set_up_that_draws_tens_of_millions_is_not_either():
    def noisy():
        np.random.bytes(50_000_000)
        yield from (np.random.rand() for _ in range(2))

    assert read(noisy, seed=1)[1] != read(noisy, seed=1, epoch=1)[1]


GLOBAL_STATES = [
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
    (torch.get_rng_state, torch.set_rng_state),
]


@pytest.mark.parametrize("kind", range(3))
def test_a_seed_that_is_set_for_a_moment_leaves_the_noise_to_the_read(kind):
    draw, seed, (save, restore) = GLOBAL_DRAWS[kind], GLOBAL_SEEDS[kind], GLOBAL_STATES[kind]

    def noisy(shard_index, num_shards):
        draw()
        state = save()
        seed(0)
        draw()
        restore(state)
        yield from ((shard_index, draw()) for _ in range(5))

    noise = read(noisy, 2, "item_1", seed=1)
    assert len({*noise[1:5], *noise[6:]}) == 8


class OwnRandom(random.Random):
    pass


SEEDABLE = {
    "Python's": lambda: random.Random(0),
    "a subclass": lambda: OwnRandom(0),
    "NumPy's": lambda: np.random.RandomState(0),
    "torch's": lambda: torch.Generator().manual_seed(0),
}


class Filtered(IterableDataset):
    """Keeps a fifth of its rows. With `rewinds`, those are always the same."""

    def __init__(self, make, rewinds):
        self.rng = make()
        self.rewinds = rewinds
        self.seed = 0

    def rewind(self):
        is_torch = isinstance(self.rng, torch.Generator)
        (self.rng.manual_seed if is_torch else self.rng.seed)(self.seed)

    def draw(self):
        is_torch = isinstance(self.rng, torch.Generator)
        return torch.rand((), generator=self.rng).item() if is_torch else self.rng.random()

    def __iter__(self):
        if self.rewinds:
            self.rewind()
        return (number for number in range(500) if self.draw() < 0.2)


@pytest.mark.parametrize("kind", SEEDABLE)
def test_a_held_generator_that_a_helper_seeds_again_is_left_to_the_stream(kind):
    held_out = partial(Filtered, SEEDABLE[kind], rewinds=True)
    assert read(held_out) == read(held_out, epoch=1) == list(held_out())


@pytest.mark.parametrize("kind", SEEDABLE)
def test_a_stream_that_only_mentions_a_seed_draws_anew_in_each_epoch(kind):
    class Mentions(Filtered):
        def __iter__(self):
            return (self.seed + number for number in super().__iter__())

    noisy = partial(Mentions, SEEDABLE[kind], rewinds=False)
    assert read(noisy, seed=1) == read(noisy, seed=1) != read(noisy, seed=1, epoch=1)


@pytest.mark.parametrize("draw", GLOBAL_DRAWS)
def test_a_streams_own_draws_differ_by_sample_shard_and_epoch(draw):
    def noisy(shard_index, num_shards):
        return ({"i": i, "noise": draw()} for i in range(shard_index, 40, num_shards))

    first, second = (read(noisy, 4, "noise", seed=1, epoch=epoch) for epoch in (0, 1))
    assert len({*first, *second}) == 80
    assert read(noisy, 4, "noise", seed=1) == first


class Augmented(Calls):
    def __init__(self, make, lazily=False):
        super().__init__(40)
        self.make, self.rng = make, None if lazily else make()

    def __getitem__(self, index):
        self.rng = self.rng or self.make()
        is_torch = isinstance(self.rng, torch.Generator)
        return torch.rand((), generator=self.rng).item() if is_torch else self.rng.random()


HELD = {
    "seeded": lambda: np.random.default_rng(0),
    "unseeded": np.random.default_rng,
    "from the global one": lambda: np.random.RandomState(np.random.randint(2**31)),
    "Python's": lambda: random.Random(0),
    "torch's": torch.Generator,
}


@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.parametrize("kind", HELD)
def test_a_generator_that_a_dataset_holds_follows_the_rule(kind, lazily):
    factory = partial(Augmented, HELD[kind], lazily)
    assert len({*read(factory, 4), *read(factory, 4, epoch=1)}) == 80
    assert read(factory, 4, seed=1) == read(factory, 3, seed=1) != read(factory, 3, seed=1, epoch=1)
    assert len(set(read(factory, 4, seed=1))) == 40


def test_a_sharded_streams_held_generator_follows_it_too():
    def shard(shard_index, num_shards):
        rng = np.random.default_rng(0)
        return Stream(lambda: ((i, rng.random()) for i in range(shard_index, 40, num_shards)))

    assert len({*read(shard, 4, "item_1"), *read(shard, 4, "item_1", epoch=1)}) == 80


def test_a_factory_that_takes_the_epoch_reshuffles_on_purpose():
    def listed(epoch):
        return random.Random(epoch).sample(range(50), 50)

    def streamed(shard_index, num_shards, epoch):
        yield from listed(epoch)[shard_index::num_shards]

    for epoch in range(3):
        assert read(listed, 3, epoch=epoch) == listed(epoch)
        assert read(streamed, 2, epoch=epoch) == listed(epoch)[::2] + listed(epoch)[1::2]
    assert column(read_pass(partial(listed, epoch=7), epoch=1)) == listed(7)
