import pickle
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ray_torchsource._core.seeding import (
    GENERATORS,
    DrawWatch,
    NumpyDecoy,
    RandomStream,
    held_generators,
    seed_all,
)
from ray_torchsource._core.torch_compat.generators import seeding_noted


def draw():
    return random.random(), np.random.randn(), torch.rand(()).item()


def test_a_stream_goes_on_across_blocks_and_leaves_the_outside_as_it_was():
    def alone(seed):
        seed_all(seed)
        return [draw() for _ in range(3)]

    expected, stream, inside, outside = (alone(2**40), alone(7)), RandomStream(2**40), [], []
    seed_all(7)
    for _ in range(3):
        with stream:
            inside.append(draw())
        outside.append(draw())
    assert (inside, outside) == expected


@pytest.mark.parametrize(
    ("per_batch", "numpy"),
    [(False, np.random.RandomState((5, 0, 1))), (True, np.random.RandomState(np.random.MT19937(5)))],
)
def test_the_numbers_that_saved_states_replay_never_change(per_batch, numpy):
    expected = random.Random(5).random(), numpy.randn(), torch.rand((), generator=torch.manual_seed(5)).item()
    with RandomStream(5, per_batch=per_batch):
        assert draw() == expected


@pytest.mark.parametrize(("name", "normal"), [("random", random.gauss), ("numpy", np.random.randn)])
def test_a_mark_holds_the_spare_normal_draw(name, normal):
    generator = GENERATORS[name]
    generator.seed(0)
    normal()
    mark = generator.mark()
    expected = [normal()]
    assert generator.mark() != mark
    expected += [normal() for _ in range(700)]
    generator.restore(mark)
    assert generator.mark() == mark
    assert [normal() for _ in range(701)] == expected


def test_nested_streams_keep_their_spare_normal_draws_and_numpys_own_ways_work_inside():
    def alone(seed):
        seed_all(seed)
        return np.random.randn(5).tolist()

    inner = RandomStream(1)
    drawn = []
    with RandomStream(2):
        for _ in range(5):
            with inner:
                of_inner = np.random.randn()
            np.random.set_state(np.random.get_state())
            drawn.append((of_inner, np.random.randn()))
        assert pickle.loads(pickle.dumps(np.random.rand))() == np.random.rand()
    assert drawn == list(zip(alone(1), alone(2), strict=True))


@pytest.mark.parametrize(
    ("block", "names"),
    [
        (lambda: None, set()),
        (lambda: np.random.set_state(np.random.get_state()), set()),
        (np.random.randn, {"numpy"}),
        (partial(np.random.seed, 0), {"numpy"}),
        (draw, {"random", "numpy", "torch"}),
    ],
)
def test_a_watch_names_and_undoes_the_draws_of_a_block(block, names):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    seed_all(3)
    expected = [draw() for _ in range(4)]
    seed_all(3)
    found = []
    for inside in (int, int, block):
        found.append(draw())
        watch = DrawWatch()
        inside()
        drawn = watch.drawn()
        watch.undo()
    assert drawn.keys() == names
    assert [*found, draw()] == expected

    decoy = NumpyDecoy()
    watch = DrawWatch()
    with decoy:
        block()
    assert decoy.was_used == ("numpy" in names)
    assert "numpy" not in watch.drawn()


def test_a_stream_sets_further_generators_aside():
    generator = torch.Generator().manual_seed(1)
    before = generator.get_state()
    stream = RandomStream(0, also=[generator])
    drawn = []
    for _ in range(2):
        with stream:
            drawn.append(torch.rand((), generator=generator).item())
        assert torch.equal(generator.get_state(), before)
    assert drawn == torch.rand(2, generator=generator).tolist()


MODULE_LEVEL = np.random.default_rng(0)


class Jitter:
    __slots__ = ("generator",)
    shared = random.Random(0)

    def __init__(self):
        self.generator = torch.Generator()

    def __call__(self):
        return self.shared.random(), torch.rand((), generator=self.generator).item(), MODULE_LEVEL.random()


def test_generators_are_found_wherever_a_dataset_holds_them_and_each_draws_its_own():
    legacy, unseeded = np.random.RandomState(0), np.random.default_rng()
    steps = {
        "a": Jitter(),
        "b": lambda: (legacy.rand(),),
        "c": partial(lambda rng: (rng.random(),), unseeded),
    }
    dataset = SimpleNamespace(transform=[steps], files=[("a.jpg", 0)] * 10**5, others=(random, random.random))
    generators = held_generators(dataset)

    def drawn(seed):
        seed_all(seed, generators)
        return [number for step in steps.values() for number in step()]

    assert len(generators) == len(set(drawn(1))) == 5
    assert drawn(1) == drawn(1)
    assert not set(drawn(1)) & set(drawn(2))
    watch = DrawWatch(generators)
    steps["b"]()
    assert watch.drawn().keys() == {".transform.0.b.legacy"}


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState])
def test_watching_for_a_seed_changes_neither_a_generator_nor_its_copies_even_after_an_error(make):
    def normal(generator):
        return generator.gauss() if make is random.Random else generator.randn()

    plain, watched = make(1), make(1)
    expected = [normal(plain) for _ in range(4)]
    drawn = [normal(watched)]
    with pytest.raises(OSError), seeding_noted(watched) as outer, seeding_noted(watched) as inner:
        copy = pickle.loads(pickle.dumps(watched))
        drawn += [normal(watched), normal(watched)]
        raise OSError
    assert not (outer.is_seeded or inner.is_seeded)
    assert pickle.dumps(watched).count(b"ray_torchsource") == 0
    assert [*drawn, normal(watched)] == expected
    assert [normal(copy) for _ in range(3)] == expected[1:]


def test_a_generator_in_a_slot_is_found_beside_ordinary_attributes():
    class Slotted(torch.utils.data.Dataset):
        __slots__ = ("rng",)

    dataset = Slotted()
    dataset.rng = random.Random()
    dataset.other = random.Random()
    assert held_generators(dataset).keys() == {".rng", ".other"}
