"""The disk cache gives the bytes that were put or nothing, and stays within its limit, whatever happens."""

import multiprocessing
import os
import pickle
import random
import resource
import shutil
import subprocess
import sys
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_torchsource._datasets.remote.cache import FILE_NAME, cache_from
from tests import examples

LIMIT = 10**6
FORK = multiprocessing.get_context("fork")


def entry(number, length=4098):
    return b"%d %d" % (number, length), random.Random(number).randbytes(length)


def held(cache, numbers, length=4098):
    """The numbers of the entries that the cache has, all of which must be right."""
    found = []
    for number in numbers:
        key, content = entry(number, length)
        (answer,) = cache.get([key], [length])
        assert answer in (None, content)
        if answer is not None:
            found.append(number)
    return found


def bytes_taken(folder):
    """By the files' sizes or by their blocks, whichever is more."""
    found = [path.stat() for path in (folder, *folder.rglob("*"))]
    return sum(max(status.st_size, 512 * status.st_blocks) for status in found)


def in_a_process(function):
    process = FORK.Process(target=function)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from([1, 4098, 300_000, 950_000, 2 * LIMIT]))))
@settings(max_examples=examples(15, release=200), deadline=None)
def test_it_never_passes_its_limit_and_has_the_latest_entry_that_fits(tmp_path_factory, entries):
    folder = tmp_path_factory.mktemp("cache")
    cache = cache_from(folder, LIMIT)
    for number, length in entries:
        cache.put([entry(number, length)])
        assert held(cache, [number], length) == [number] * (length < LIMIT)
        assert bytes_taken(folder) <= LIMIT
    for number, length in entries:
        held(cache, [number], length)


def test_the_oldest_entries_go_first(tmp_path):
    cache = cache_from(tmp_path, LIMIT)
    cache.put([entry(number) for number in range(1000)])
    assert held(cache, range(1000)) == list(range(1000 - 232, 1000))


def test_processes_share_it_and_lose_none_of_each_others_entries(tmp_path):
    cache = cache_from(tmp_path, "10MB")

    def fill(first):
        for number in range(first, 1200, 4):
            pickle.loads(pickle.dumps(cache)).put([entry(number)])

    writers = [FORK.Process(target=fill, args=[first]) for first in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(60)
    assert held(cache, range(1200)) == list(range(1200))


def test_writers_that_are_killed_leave_it_right_and_usable(tmp_path):
    cache = cache_from(tmp_path, LIMIT)
    entries = [entry(number) for number in range(500)]

    def fill_for_ever(rounds):
        for _ in count():
            cache.put(entries)
            rounds.release()

    for _ in range(3):
        rounds = FORK.Semaphore(0)
        writers = [FORK.Process(target=fill_for_ever, args=[rounds]) for _ in range(2)]
        for writer in writers:
            writer.start()
        assert rounds.acquire(timeout=60)
        held(cache, range(500))
        for writer in writers:
            writer.kill()
            writer.join()
        assert len(held(cache, range(500))) > 200
        assert bytes_taken(tmp_path) <= LIMIT
    cache.put([entry(1000)])
    assert held(cache, [1000]) == [1000]


@pytest.mark.parametrize("start", [0, 4096, 100_000])
@pytest.mark.parametrize("is_cut_off", [False, True])
def test_damage_is_a_miss(tmp_path, start, is_cut_off):
    cache = cache_from(tmp_path, LIMIT)
    cache.put([entry(number) for number in range(100)])
    with open(tmp_path / FILE_NAME, "r+b") as file:
        file.seek(start)
        file.write(random.Random(0).randbytes(10_000))
        if is_cut_off:
            file.truncate(start + 5)
    assert len(held(cache, range(100))) < 100
    cache.put([entry(100)])
    assert held(cache, [100]) == [100]


def test_a_limit_on_file_sizes_stops_only_the_adding(tmp_path, caplog):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
        cache = cache_from(tmp_path, LIMIT)
        for number in range(100):
            cache.put([entry(number)])
        assert held(cache, range(100)) == list(range(42))
        (warning,) = caplog.messages
        assert "takes no more samples (File too large)" in warning

    in_a_process(fill)
    cache = cache_from(tmp_path, LIMIT)
    cache.put([entry(100)])
    assert held(cache, range(101)) == [*range(42), 100]


ON_A_FULL_DISK = """
import os, sys
from tests._datasets.remote.test_cache import cache_from, entry, held

with open(f"{sys.argv[1]}/other", "wb") as file:
    file.write(bytes(2**19))
cache = cache_from(sys.argv[1], "1MB")
cache.put([entry(0)])
assert held(cache, [0]) == []
os.remove(f"{sys.argv[1]}/other")
cache.put([entry(number) for number in range(200)])
assert 100 < len(held(cache, range(200))) < 128
"""


@pytest.mark.release
def test_a_full_disk(tmp_path):
    mounted = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mounted += ['mount -t tmpfs -o size=512k tmpfs "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("This system lets no user mount a small disk.")
    done = subprocess.run([*mounted, sys.executable, "-c", ON_A_FULL_DISK, tmp_path], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"No space left" in done.stderr


def test_the_lowest_limit_in_use_holds(tmp_path):
    large = cache_from(tmp_path, 3 * LIMIT)
    large.put([entry(number) for number in range(600)])
    assert len(held(cache_from(tmp_path, None), range(600))) == 600
    small = cache_from(tmp_path, LIMIT)
    assert bytes_taken(tmp_path) <= LIMIT
    large.put([entry(number) for number in range(600)])
    assert bytes_taken(tmp_path) <= LIMIT

    cache_from(tmp_path, 3 * LIMIT).put([entry(number) for number in range(600)])
    assert bytes_taken(tmp_path) > 2 * LIMIT
    small.put([entry(0)])
    assert bytes_taken(tmp_path) <= LIMIT


def test_it_may_be_deleted_while_it_is_in_use(tmp_path):
    cache = cache_from(tmp_path / "cache", LIMIT)
    shutil.rmtree(tmp_path / "cache")
    cache.put([entry(0)])
    assert held(cache, [0]) == [0]
    assert os.listdir(tmp_path / "cache") == [FILE_NAME]


@pytest.mark.parametrize("limit", [2 * 10**6, 2e6, "2MB", " 2 mb", "0.002G", "2000000", "1953.125 KiB"])
def test_a_limit_as_users_write_it(tmp_path, limit):
    cache_from(tmp_path, limit).put([entry(number) for number in range(600)])
    assert 1.95e6 < bytes_taken(tmp_path) <= 2e6


@pytest.mark.parametrize(
    ("folder", "limit", "message"),
    [
        (None, LIMIT, "Pass cache_dir too"),
        ("s3://key:secret@bucket/cache", None, r"on this machine, but got 's3://\*\*\*@"),
        ("cache", "lots", "must be a size"),
        ("cache", 50, "in bytes, must be 1000000 or more"),
        ("cache", 0.9, "must be a whole number"),
        ("file/cache", None, "cannot hold a cache"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, folder, limit, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        cache_from(folder, limit)
