"""A stream counts as endless only where its code leaves no doubt."""

import itertools
from itertools import count, cycle

import datasets
import pytest
import webdataset

from ray_torchsource._reading.streams.endless import is_endless


def loops(path):
    while True:
        with open(path) as lines:
            yield from lines


def cycles():
    for file in itertools.cycle("ab"):
        for line in range(3):
            if line == 2:
                break
            yield file, line


def delegates():
    yield from cycle("ab")


def breaks():
    for number in count():
        if number == 3:
            break
        yield number


def ends_on_an_error(items):
    while True:
        try:
            yield items.pop()
        except IndexError:
            return


def numbers_its_lines():
    yield from zip(count(), "ab", strict=False)


def takes_a_few():
    numbers = (number for number in count())
    for _ in range(3):
        yield next(numbers)


class Repeats:
    def __iter__(self):
        while True:
            yield 1


def test_endless_streams_are_known():
    table = datasets.Dataset.from_dict({"n": [1]}).to_iterable_dataset()
    tars = webdataset.WebDataset(["0.tar"], shardshuffle=False)
    streams = loops("file"), cycles(), delegates(), Repeats(), count(), (-n for n in count()), tars.repeat()
    assert all(map(is_endless, [*streams, table.repeat(None).map(dict)]))
    assert not any(map(is_endless, [table, table.repeat(2), table.repeat(None).take(3)]))


@pytest.mark.parametrize(
    "stream", [breaks(), ends_on_an_error([1]), numbers_its_lines(), takes_a_few(), (n for n in "ab"), [1]]
)
def test_a_stream_that_ends_is_not_taken_for_one(stream):
    assert not is_endless(stream)
    assert 0 < len(list(stream)) <= 3
