"""What the user sets wins: their epoch, their assignments, their sampler's grouping, generators and state."""

import collections
import json
import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import ray_torchsource as rts
from tests._loader import streams
from tests._loader.data import Ids, Noisy, ShuffledIds, as_rank, batches, default, flat, ids, on_ranks, setup


class Curriculum:
    """Each sample is the epoch."""

    def __init__(self):
        self.stage = 0

    def set_epoch(self, epoch):
        self.stage = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.stage


class CurriculumStream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


class Wrapped(Curriculum):
    def __init__(self):
        self.inner = Curriculum()

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)

    def __getitem__(self, index):
        return self.inner[index]


class Derived(Curriculum):
    """It keeps only what follows from the epoch."""

    def __init__(self):
        self.longest = 0

    def set_epoch(self, epoch):
        self.longest = 10 * epoch

    def __getitem__(self, index):
        return self.longest // 10


def through_json(state):
    return json.loads(json.dumps(state))


@pytest.mark.parametrize("before_setup", [False, True])
def test_an_epoch_set_on_the_sampler_is_the_loaders(before_setup):
    def order(epoch):
        sampler = DistributedSampler(range(20), 1, 0)
        sampler.set_epoch(epoch)
        return list(sampler)

    sampler = DistributedSampler(range(20), 1, 0)
    if before_setup:
        sampler.set_epoch(7)
    loader = default(range(20), sampler=sampler)
    if not before_setup:
        sampler.set_epoch(7)
    assert loader.state_dict()["epoch"] == 7
    assert [ids(loader), ids(loader)] == [order(7), order(8)]
    for _ in range(3):
        sampler.set_epoch(8)
        assert ids(loader) == order(8) and sampler.epoch == 8
    ids(loader)
    assert ids(default(range(20), sampler=sampler)) == order(0)  # That epoch was the other loader's doing.


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Curriculum, CurriculumStream, Wrapped])
def test_an_epoch_set_on_the_dataset_is_the_loaders(kind, workers):
    dataset = kind()
    loader = default(dataset, num_workers=workers, persistent_workers=bool(workers))
    dataset.set_epoch(7)
    assert ids(loader) + ids(loader) == [7, 7, 8, 8]
    dataset.set_epoch(3)
    assert ids(loader) + ids(loader) == [3, 3, 4, 4]


def test_a_dataset_that_does_not_show_its_epoch_is_left_alone_once_the_user_sets_it():
    dataset = Derived()
    loader = default(dataset)
    assert ids(loader) + ids(loader) == [0, 0, 1, 1]
    for epoch in 7, 9:
        dataset.set_epoch(epoch)
        assert ids(loader) == [epoch] * 2


def test_a_sampler_and_a_dataset_can_have_epochs_of_their_own():
    dataset, sampler = Curriculum(), DistributedSampler(range(2), 1, 0)
    loader = default(dataset, sampler=sampler)
    sampler.set_epoch(5), dataset.set_epoch(2)
    assert ids(loader) == [2, 2] and sampler.epoch == 5


def test_the_usual_restart_keeps_a_restored_position():
    def make():
        sampler = DistributedSampler(range(20), 1, 0)
        return sampler, default(range(20), sampler=sampler, batch_size=2)

    (sampler, loader), (new_sampler, resumed) = make(), make()
    sampler.set_epoch(7)
    rest = iter(loader)
    list(islice(rest, 3))
    resumed.load_state_dict(loader.state_dict())
    new_sampler.set_epoch(7)
    assert batches(resumed) == batches(rest)


def test_epochs_of_our_own_datasets_and_of_a_hugging_face_stream_are_followed():
    for make in (
        lambda: rts.Blend([range(9), range(10, 30)], [1, 2]),
        lambda: streams.rows(20, 4).shuffle(seed=0, buffer_size=5),
    ):
        told, users = (setup(make(), collate_fn=streams.numbers) for _ in range(2))
        told.set_epoch(7), users.dataset.set_epoch(7)
        assert [ids(users), ids(users)] == [ids(told), ids(told)]


def test_later_assignments_work_as_on_a_dataloader():
    loader = default(range(9), sampler=WeightedRandomSampler([1] * 9, 6), batch_size=2)
    ids(loader)
    loader.sampler.weights = torch.eye(9, dtype=torch.double)[4]
    assert batches(loader) == [[4, 4]] * 3
    loader.batch_sampler.batch_size = 3
    assert len(loader) == 2
    loader.collate_fn = sum
    assert list(loader) == [12, 12]
    loader.num_workers, loader.prefetch_factor = 1, 2
    assert list(loader) == [12, 12] and isinstance(loader.sampler, WeightedRandomSampler)
    with pytest.raises(ValueError, match="batch_size attribute should not be set"):
        loader.batch_size = 5

    loader = default(range(9), sampler=SubsetRandomSampler([0, 1]))
    ids(loader)
    loader.sampler.indices = [5, 6, 7]
    assert sorted(ids(loader)) == [5, 6, 7]


def test_an_assignment_after_loading_a_state_keeps_the_position():
    saved, loader = default(Ids(9), batch_size=2), default(Ids(9), batch_size=2)
    list(islice(saved, 2))
    loader.load_state_dict(saved.state_dict())
    loader.collate_fn = sum
    assert list(loader) == [9, 13, 8]


@pytest.mark.parametrize("length", [48, 49, 53])
def test_runs_that_a_sampler_makes_stay_batches(length):
    runs = random.Random(0).sample([range(at, at + 4) for at in range(0, 48, 4)], 12)
    order = flat([*runs, range(48, length)])
    plain = batches(DataLoader(range(length), 4, sampler=order))
    shares = on_ranks(2, lambda: batches(setup(range(length), batch_size=4, sampler=order, uneven="auto")))
    assert sorted(flat(flat(shares))) == list(range(length)) and len(shares[0]) == len(shares[1])
    assert all(batch in plain for share in shares for batch in share[:-2])
    assert all(any(set(batch) <= set(whole) for whole in plain) for batch in flat(shares))


class HoldsAGenerator:
    def __init__(self, rng):
        self.rng = rng
        self.buckets = {parity: list(range(parity, 24, 2)) for parity in (0, 1)}

    def __iter__(self):
        for bucket in self.buckets.values():
            self.rng.shuffle(bucket)
        found = [bucket[at : at + 3] for bucket in self.buckets.values() for at in range(0, 12, 3)]
        self.rng.shuffle(found)
        return iter(found)


class ShufflesInPlace:
    def __init__(self, indices):
        self.indices, self.passes = indices, 0

    def __iter__(self):
        self.passes += 1
        np.random.RandomState(self.passes // 2).shuffle(self.indices)
        return iter(self.indices)


class Rebuilds:
    """It makes its generator on first use, and each epoch's batches from the last's."""

    def __init__(self):
        self.batches = np.array_split(np.arange(24), 8)

    def __iter__(self):
        self.rng = getattr(self, "rng", None) or random.Random(0)
        self.batches = [list(batch) for batch in self.rng.sample(self.batches, 8)]
        return iter(self.batches)


class LoadsOnce(IterableDataset):
    def __init__(self):
        self.is_loaded, self.count, self.rows, self.names = False, 0, None, np.array(list("abcdefghijkl"))

    def __iter__(self):
        if not self.is_loaded and not self.count:
            self.rows, self.is_loaded, self.count = [{"n": n} for n in range(2)], True, 2
        np.random.shuffle(self.names)
        return (ord(name) + 1000 * row["n"] for name in self.names for row in self.rows)


class Pops(IterableDataset):
    """Only its `state_dict` shows where it stands."""

    def __init__(self):
        self.left = collections.deque(range(999))

    def __iter__(self):
        yield self.left.popleft()
        while self.left[0] % 24:
            yield self.left.popleft()

    def state_dict(self):
        return {"left": list(self.left)}

    def load_state_dict(self, state):
        self.left = collections.deque(state["left"])


CARRYING = {
    "rebuilt": lambda: setup(range(24), batch_sampler=Rebuilds()),
    "rows of an array": lambda: setup(range(24), batch_sampler=ShufflesInPlace(np.arange(24).reshape(8, 3))),
    "loads once": lambda: setup(LoadsOnce(), batch_size=3),
    "stream's own state": lambda: setup(Pops(), batch_size=3),
    "Random(0)": lambda: setup(range(24), batch_sampler=HoldsAGenerator(random.Random(0))),
    "no seed": lambda: setup(range(24), batch_sampler=HoldsAGenerator(np.random.default_rng())),
    "list": lambda: setup(range(24), batch_size=3, sampler=ShufflesInPlace(list(range(24)))),
    "array": lambda: setup(range(24), batch_size=3, sampler=ShufflesInPlace(np.arange(24))),
    "stream": lambda: setup(streams.InPlace(24), batch_size=3),
    "stream, workers": lambda: setup(streams.InPlace(24), batch_size=3, num_workers=1),
    "stream, persistent": lambda: setup(
        streams.InPlace(24), batch_size=3, num_workers=1, persistent_workers=True
    ),
}


@pytest.mark.parametrize("name", CARRYING)
def test_what_carries_over_between_epochs_is_resumed(name):
    loader, seen, saved = CARRYING[name](), [], []
    for _ in range(3):
        saved.append((len(seen), loader.state_dict()))
        for number, batch in enumerate(loader):
            seen.append(batch.tolist())
            if number == 3:
                saved.append((len(seen), loader.state_dict()))
    for done, state in saved:
        for resumed in CARRYING[name](), loader:
            resumed.load_state_dict(through_json(state))
            next(iter(resumed))
            assert flat(batches(resumed) for _ in range(state["epoch"], 3)) == seen[done:]


def test_a_samplers_own_generator_gives_a_plain_loaders_batches():
    plain = DataLoader(range(24), batch_sampler=HoldsAGenerator(random.Random(0)))
    ours = CARRYING["Random(0)"]()
    assert [batches(ours) for _ in range(3)] == [batches(plain) for _ in range(3)]


def test_what_the_user_assigns_after_a_peek_holds():
    loader = setup(stream := streams.InPlace(9))
    next(iter(loader))
    stream.numbers = [70, 71]
    assert sorted(ids(loader)) == [70, 71]
    loader = setup(range(9), sampler=ShufflesInPlace(list(range(9))))
    next(iter(loader))
    loader.sampler.indices = [7, 8]
    assert sorted(ids(loader)) == [7, 8]


def test_a_state_leaves_a_samplers_settings_as_they_are_built():
    class Distributed(DistributedSampler):
        def state_dict(self):
            return {"epoch": self.epoch}

        def load_state_dict(self, state):
            self.epoch = state["epoch"]

    saved, resumed = (setup(range(24), sampler=Distributed(range(24), count, 0)) for count in (2, 1))
    ids(saved)
    resumed.load_state_dict(saved.state_dict())
    assert sorted(ids(resumed)) == list(range(24))


def test_two_loaders_over_one_dataset_both_follow_its_epoch():
    dataset = Curriculum()
    train, validation = default(dataset), rts.setup_dataloader(DataLoader(dataset), mode="eval")
    for epoch in 5, 2:
        dataset.set_epoch(epoch)
        assert ids(train) == ids(validation) == [epoch] * 2


def test_a_hugging_face_stream_repeats_the_epoch_that_is_set_again():
    loader = setup(stream := streams.rows(20, 4).shuffle(seed=0, buffer_size=5), collate_fn=streams.numbers)
    for _ in range(3):
        stream.set_epoch(3)
        assert ids(loader) == streams.numbers(stream)


def test_a_set_epoch_that_stores_another_number_is_not_applied_twice():
    class FromOne(CurriculumStream):
        def set_epoch(self, epoch):
            self.epoch = epoch + 1

    loader = default(stream := FromOne())
    stream.set_epoch(4)
    assert ids(loader) == [5, 5]


def test_a_samplers_torch_generator_is_left_as_it_was():
    generator = torch.Generator().manual_seed(3)
    before = generator.get_state()
    ids(setup(range(9), sampler=SubsetRandomSampler(range(9), generator)))
    assert generator.get_state().equal(before)


class Staged:
    """A dataset and a sampler with a state that the training loop changes."""

    def __init__(self):
        self.offset = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + self.offset

    def __iter__(self):
        return (index + self.offset for index in range(40))

    def state_dict(self):
        return {"offset": np.array(self.offset)}

    def load_state_dict(self, state):
        self.offset = int(state["offset"])


@pytest.mark.parametrize("is_sampler", [False, True])
def test_a_state_of_their_own_is_restored(is_sampler):
    def make():
        own = Staged()
        return own, setup(range(999), sampler=own, batch_size=2) if is_sampler else setup(
            Subset(own, range(12))
        )

    (own, loader), (new, resumed) = make(), make()
    loader.state_dict()
    rest = iter(loader)
    list(islice(rest, 5))
    own.offset = 100
    next(rest)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert new.offset == 100
    assert batches(resumed)[3:] == batches(rest)[3:] and batches(resumed) == batches(loader)


def test_a_sampler_whose_state_is_its_position_resumes_in_any_epoch():
    class Counting:
        def __init__(self):
            self.given, self.start = 0, None

        def __iter__(self):
            self.given, self.start = self.start or 0, None
            for index in range(self.given, 30):
                self.given += 1
                yield index

        def state_dict(self):
            return {"given": self.given}

        def load_state_dict(self, state):
            self.start = state["given"]

    loader, seen, saved = setup(range(30), sampler=Counting(), batch_size=5), [], []
    for _ in range(2):
        for batch in loader:
            seen.append(batch.tolist())
            saved.append((len(seen), loader.state_dict()))
        saved.append((len(seen), loader.state_dict()))
    seen += batches(loader)
    for done, state in saved:
        resumed = setup(range(30), sampler=Counting(), batch_size=5)
        resumed.load_state_dict(state)
        assert flat(batches(resumed) for _ in range(state["epoch"], 3)) == seen[done:]


@pytest.mark.parametrize("caches_the_noise", [False, True])
def test_a_dataset_with_a_cache_and_noise_trains_and_resumes(caches_the_noise):
    class Cached:
        def __init__(self):
            self.cache, self.hits = {}, 0

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.hits += 1
            noise = np.random.default_rng().random()
            return self.cache.setdefault(index, index + noise * caches_the_noise / 2) + noise * (
                not caches_the_noise
            )

    loader, resumed = (
        default(Cached(), batch_size=4, shuffle=True),
        default(Cached(), batch_size=4, shuffle=True),
    )
    ids(loader)
    seen = ids(islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(map(int, seen + ids(resumed))) == list(range(40))


class Lazily:
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return (self.rng.randrange(12) for _ in range(12))


INNER = {
    "sampler with a generator": lambda: setup(range(12), batch_size=2, sampler=Lazily(), collate_fn=list),
    "list shuffled in place": lambda: setup(streams.InPlace(12), batch_size=2, collate_fn=list),
    "map": lambda: setup(Noisy(12), batch_size=2, shuffle=True, collate_fn=list),
    "blend": lambda: setup(
        rts.Blend([range(9), range(10, 30)], num_samples=12), batch_size=2, collate_fn=list
    ),
    "stream": lambda: setup(ShuffledIds(12), batch_size=2, collate_fn=list),
    "persistent": lambda: setup(
        ShuffledIds(12), batch_size=2, num_workers=1, persistent_workers=True, collate_fn=list
    ),
}


@pytest.mark.parametrize("look", [lambda loader: [next(iter(loader))], list], ids=["peek", "pass"])
@pytest.mark.parametrize("name", INNER)
def test_a_pass_inside_a_pass_leaves_the_outer_one_and_its_state_alone(name, look):
    loader, reference, state = INNER[name](), INNER[name](), None
    for _ in range(2):
        for step, (batch, expected) in enumerate(zip(loader, reference, strict=True)):
            if step in (0, 3, 4):
                assert len(look(loader)) in (1, 6)
            assert batch == expected
            state = loader.state_dict() if step == 4 else state
            assert loader.state_dict()["position"] == reference.state_dict()["position"]
        resumed = INNER[name]()
        resumed.load_state_dict(state)
        assert list(resumed) == [batch]


def test_an_iterator_that_is_kept_and_left_does_not_hold_the_epochs_back():
    loader, reference = (setup(range(20), shuffle=True) for _ in range(2))
    kept = iter(loader)
    next(kept), next(kept), ids(reference)
    for epoch in range(1, 4):
        assert ids(loader) == ids(reference) and loader.state_dict()["epoch"] == epoch + 1


def test_two_loaders_over_one_blend_do_not_disturb_each_other():
    def blend():
        return rts.Blend([range(9), range(10, 30)], num_samples=12)

    shared = blend()
    train, alone = setup(shared), setup(blend())
    validation = rts.setup_dataloader(DataLoader(shared), mode="eval")
    train.set_epoch(1), alone.set_epoch(1)
    assert [int(batch) for batch in train if ids(validation)] == ids(alone)


@pytest.mark.parametrize("make_generator", [np.random.default_rng, random.Random, np.random.RandomState])
def test_each_of_many_parts_draws_by_its_sample_and_keeps_its_generator(make_generator):
    class Part:
        def __init__(self):
            self.rng = make_generator(0)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.rng.random()

    def draws(**arguments):
        loader = setup(dataset := ConcatDataset([Part() for _ in range(50)]), collate_fn=list, **arguments)
        found = dict(flat(zip(loader.indices, batch, strict=True) for batch in loader))
        assert type(dataset.datasets) is list and dataset[0] == make_generator(0).random()
        return found

    expected = draws(batch_size=150)
    assert len(set(expected.values())) == 150
    assert draws(batch_size=7, shuffle=True) == draws(batch_size=4, num_workers=1) == expected


def test_without_a_process_group_torchs_seed_is_never_ignored():
    def read(**arguments):
        return ids(
            rts.setup_dataloader(DataLoader(range(20), 2, arguments.pop("shuffle", True)), **arguments)
        )

    with as_rank(0, 4), torch.random.fork_rng():
        torch.manual_seed(5)
        with pytest.raises(ValueError, match=r"torch's seed is 5 .* Pass the same seed="):
            read()
        with pytest.raises(ValueError, match="torch's seed is 5"):
            ids(default(ShuffledIds(20)))
        assert read(seed=1) != read(seed=2) and read(shuffle=False) == [0, 4, 8, 12, 16]
        torch.manual_seed(2**60)  # As if nobody had seeded it.
        assert read() == read(seed=0)


def test_a_pickled_loader_goes_on_with_the_next_epoch():
    loader = default(Curriculum())
    ids(loader), ids(loader)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader) == [2, 2]
