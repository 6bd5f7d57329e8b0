import random
from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._reading.reader import SampleReader
from ray_torchsource._reading.samples import Failure
from ray_torchsource._reading.seeder import Seeder


class Moody:
    """Each index draws from its own choice of generator, and fails so many times before it works."""

    def __init__(self, draws, failures):
        self.draws = draws
        self.failures = failures
        self.tries = Counter()
        self.own = random.Random()

    def __getitem__(self, index):
        self.tries[index] += 1
        if self.tries[index] <= self.failures[index]:
            raise OSError("not yet")
        generators = [
            lambda: 0,
            random.random,
            np.random.rand,
            lambda: torch.rand(()).item(),
            self.own.random,
        ]
        return index, generators[self.draws[index]]()


def read(dataset, chunks, drawn, **options):
    reader = SampleReader(dataset, seeder=Seeder(dataset, drawn), **options)
    return [sample for chunk in chunks for sample in reader.read(chunk, lambda chunk=chunk: chunk)]


@given(
    st.lists(st.integers(0, 4), min_size=12, max_size=12),
    st.lists(st.integers(0, 2), min_size=12, max_size=12),
    st.permutations(range(12)),
    st.integers(1, 12),
    st.sampled_from([None, (), ("torch",)]),
)
def test_a_sample_is_the_same_in_any_order_chunk_or_try(draws, failures, order, size, drawn):
    alone = read(
        Moody(draws, [0] * 12), [[index] for index in range(12)], ["random", "numpy", "torch", ".own"]
    )
    chunks = [order[start : start + size] for start in range(0, 12, size)]
    assert sorted(read(Moody(draws, failures), chunks, drawn, retries=2)) == alone


def test_a_none_is_tried_again_only_among_samples_with_fields():
    for good, tries in (("text", 1), (("text", 1), 3)):
        asked = Counter()

        class Data:
            def __getitem__(self, index, good=good, asked=asked):
                asked[index] += 1
                return [good, None][index]

        assert SampleReader(Data(), retries=2).read([0, 1]) == [good, None]
        assert asked == {0: 1, 1: tries}


def test_room_ends_a_chunk_early_and_an_error_stands_in_its_samples_place():
    samples = SampleReader([b"x" * 10] * 3).read([0, 7, 1, 2], room=15)
    assert [type(sample) for sample in samples] == [bytes, Failure, bytes]


def test_a_chunks_seeds_are_worked_out_once_for_all_its_retries():
    calls = []

    def seeds():
        calls.append(None)
        return range(12)

    dataset = Moody([1] * 12, [2] * 12)
    samples = SampleReader(dataset, seeder=Seeder(dataset), retries=2).read(range(12), seeds)
    assert samples == [(index, random.Random(index).random()) for index in range(12)]
    assert len(calls) == 1
