"""Whatever is announced, a read gives the file's bytes, and memory and requests stay bounded."""

import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_torchsource._datasets.files.file import fetch_all
from ray_torchsource._datasets.remote import ranges
from ray_torchsource._datasets.remote.cache import cache_from
from ray_torchsource._datasets.remote.ranges import Prefetcher
from tests import examples

CONTENTS = [random.Random(number).randbytes(2**20) for number in range(2)]
RANGES = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 40).map(lambda n: 9000 * n), st.just(10_000)))
APART = [(0, 30_000 * n, 10_000) for n in range(30)]


class InMemory:
    def __init__(self):
        self.requests = []
        self.is_away = False

    def name(self, number):
        return b"%d" % number

    def read(self, number, start, length):
        if self.is_away:
            raise OSError("away")
        self.requests.append((number, start, length))
        return CONTENTS[number][start : start + length]


def bytes_of(wanted):
    return [CONTENTS[number][start : start + length] for number, start, length in wanted]


@pytest.fixture(scope="module", autouse=True)
def little_memory():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranges, "_MOST_STARTED_BYTES", 60_000)
        patch.setattr(ranges, "_MOST_RECENT_BYTES", 25_000)
        yield


@given(st.lists(st.tuples(RANGES, RANGES), max_size=8))
@settings(max_examples=examples(40, release=500), deadline=None)
def test_reads_are_right_after_any_announcements(steps):
    prefetcher = Prefetcher(InMemory(), None)
    for announced, wanted in steps:
        prefetcher.announce(announced)
        assert prefetcher.read(wanted) == bytes_of(wanted)
        state = prefetcher._own()
        assert state._started_bytes == sum(map(ranges._cost, state._started)) < 60_000 + 11_000
        assert sum(map(len, state._recent.values())) <= 25_000


def test_each_announced_range_is_requested_once_and_before_it_is_read():
    files = InMemory()
    prefetcher = Prefetcher(files, None)
    prefetcher.announce(APART)
    for wanted in APART:
        assert wanted in prefetcher._own()._started
        prefetcher.read([wanted, wanted])
    assert sorted(files.requests) == APART


def test_what_was_announced_and_never_read_gives_way():
    prefetcher = Prefetcher(InMemory(), None)
    prefetcher.announce(APART[:20])
    prefetcher.announce(APART[20:])
    prefetcher.read([APART[20]])
    assert list(prefetcher._own()._started) == APART[21:27]


def test_neighbours_share_a_request():
    files = InMemory()
    Prefetcher(files, None).read([(0, 500, 100), (1, 600, 100), (0, 0, 100), (0, 90_000, 100)])
    assert sorted(files.requests) == [(0, 0, 600), (0, 90_000, 100), (1, 600, 100)]


def test_a_failure_is_raised_and_not_remembered():
    files = InMemory()
    prefetcher = Prefetcher(files, None)
    files.is_away = True
    prefetcher.announce(APART)
    with pytest.raises(OSError, match="away"):
        prefetcher.read(APART[:1])
    files.is_away = False
    assert prefetcher.read(APART) == bytes_of(APART)


def test_it_rests_while_the_cache_has_everything_and_reads_ahead_again_after_a_miss(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_HITS_TO_REST", 5)
    files = InMemory()
    Prefetcher(files, cache_from(tmp_path, "1MB")).read(APART[:20])
    prefetcher = Prefetcher(files, cache_from(tmp_path, "1MB"))
    resting = []
    for number, wanted in enumerate(APART):
        prefetcher.announce(APART[number : number + 3])
        assert prefetcher.read([wanted]) == bytes_of([wanted])
        resting.append(prefetcher.is_resting)
    assert resting == [False] * 4 + [True] * 16 + [False] * 10
    assert sorted(files.requests) == APART


def test_threads_share_it():
    prefetcher = Prefetcher(InMemory(), None)
    prefetcher.announce(APART)
    assert fetch_all(lambda wanted: prefetcher.read([wanted])[0], APART * 20) == bytes_of(APART * 20)


def test_a_request_that_nobody_waits_for_does_not_hold_up_the_exit():
    script = (
        "import threading\n"
        "from ray_torchsource._datasets.remote import threads\n"
        "threads._SECONDS_AT_EXIT = 0.01\n"
        "threads.Threads(1).submit(threading.Event().wait)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
