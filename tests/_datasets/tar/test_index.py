"""The cached index: when it is built, by whom, and what happens when it no longer fits."""

import multiprocessing
import os
import pickle
import shutil
import signal
import time
import tracemalloc
from pathlib import Path

import pytest

import ray_torchsource as rts
from ray_torchsource._datasets.tar import cache as cache_module
from ray_torchsource._reading.sameness.entries import differing_entries, entry_digests
from tests._datasets.tar.shards import every, number_of, numbered, packed, write_numbered

SAMPLE = Path(__file__).parents[2] / "samples" / "tar-index-v1"
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def folder(tmp_path):
    return write_numbered(tmp_path / "shards")


def numbers_in(source):
    return every(rts.TarDataset(source, transform=number_of))


def test_it_is_built_once_and_not_beside_the_shards(folder, cache, reads):
    rts.TarDataset(folder)
    assert sorted(os.listdir(folder)) == ["00.tar", "01.tar", "02.tar"]
    assert len(list(cache.glob("*.v1"))) == 3
    reads.clear()
    assert len(rts.TarDataset(folder)) == 30
    assert len(rts.TarDataset([folder / "01.tar"])) == 10
    assert reads == []


def test_the_default_folder_is_the_users_cache(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_TORCHSOURCE_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    rts.TarDataset(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    rts.TarDataset(folder)
    for top in ".cache", "xdg":
        assert len(list((tmp_path / top / "ray-torchsource" / "tar").glob("*.v1"))) == 3


def test_a_cache_that_cannot_be_written_names_the_variable(folder, monkeypatch):
    monkeypatch.setenv("RAY_TORCHSOURCE_CACHE", str(folder / "00.tar"))
    with pytest.raises(OSError, match="Set RAY_TORCHSOURCE_CACHE"):
        rts.TarDataset(folder)


def test_an_index_of_version_1_still_opens(cache, reads):
    rts.TarDataset(SAMPLE / "shard.tar")
    (index,) = cache.glob("*.v1")
    shutil.copy(SAMPLE / "index.v1", index)
    reads.clear()
    dataset = rts.TarDataset(SAMPLE / "shard.tar")
    assert every(dataset) == [
        {"key": "shard.tar/a", "txt": b"one", "cls": b"1"},
        {"key": "shard.tar/größe/b", "txt": b"two"},
        {"key": "shard.tar/a.2", "txt": b"three"},
    ]
    assert len(reads) == 1


def test_another_shard_with_the_same_size_and_time_is_noticed(folder):
    path = folder / "00.tar"
    path.write_bytes(numbered(range(2)))
    before = path.stat()
    assert numbers_in(path) == [0, 1]
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # Until the file system's clock has moved.
        path.write_bytes(numbered(range(3)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert numbers_in(path) == [0, 1, 2]


@pytest.mark.parametrize(
    "content",
    [numbered(range(50, 60)), numbered(range(10), padding=600), numbered(range(10))[:2000]],
    ids=["other names", "other offsets", "cut off"],
)
def test_a_shard_that_changes_under_a_dataset_gives_no_other_sample(folder, content):
    dataset = rts.TarDataset(folder, transform=number_of)
    (folder / "00.tar").write_bytes(content)
    for index in range(1, 10):
        with pytest.raises(OSError, match=r"00\.tar has changed"):
            dataset[index]
    assert dataset[10] == 10


@pytest.mark.parametrize("position", [0, 8, 16, 32, 40, 56, -1, None])
def test_a_damaged_index_is_built_again(folder, cache, position):
    rts.TarDataset(folder)
    for index in cache.glob("*.v1"):
        content = bytearray(index.read_bytes())
        if position is None:
            content.clear()
        else:
            content[position] ^= 1
        index.write_bytes(content)
    assert numbers_in(folder) == list(range(30))


def test_a_machine_without_the_index_builds_what_it_reads(folder, cache):
    pickled = pickle.dumps(rts.TarDataset(folder, transform=number_of))
    shutil.rmtree(cache)
    (folder / "02.tar").write_bytes(numbered(range(21, 31)))
    dataset = pickle.loads(pickled)
    assert dataset[15] == 15
    assert len(list(cache.glob("*.v1"))) == 1
    with pytest.raises(OSError, match=r"02\.tar has changed"):
        dataset[25]


def test_processes_that_start_together_scan_each_shard_once(tmp_path, monkeypatch):
    folder = write_numbered(tmp_path / "shards", shards=40, each=2)
    scans = FORK.Value("i")
    start = FORK.Barrier(3)
    scan = cache_module.scan

    def counted(*arguments):
        with scans.get_lock():
            scans.value += 1
        time.sleep(0.02)
        return scan(*arguments)

    def build():
        start.wait()
        assert numbers_in(folder) == list(range(80))

    monkeypatch.setattr(cache_module, "scan", counted)
    processes = [FORK.Process(target=build) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert scans.value == 40


def test_a_process_that_is_killed_while_it_writes_leaves_no_lock_and_no_half_index(folder):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    def build():
        Path.write_bytes = write_half
        rts.TarDataset(folder)

    process = FORK.Process(target=build)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert numbers_in(folder) == list(range(30))


def test_a_process_holds_nothing_for_each_sample(tmp_path):
    (tmp_path / "s.tar").write_bytes(packed((f"{n}.txt", b"") for n in range(1000)))
    rts.TarDataset(tmp_path)
    tracemalloc.start()
    try:
        dataset = rts.TarDataset([tmp_path / "s.tar"] * 300)
        entry_digests(dataset)  # As each rank does, to compare its dataset with the others'.
        assert dataset[-1]["key"].endswith("s.tar/999")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * len(dataset)
    assert len(pickle.dumps(dataset)) < len(dataset) / 2


def test_ranks_tell_other_samples_from_a_copy(folder, tmp_path):
    ours = entry_digests(rts.TarDataset(folder))
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert differing_entries(ours, entry_digests(rts.TarDataset(copy))) is None
    (copy / "01.tar").write_bytes(numbered(range(19, 9, -1)))
    assert differing_entries(ours, entry_digests(rts.TarDataset(copy))) == "dataset.keys"
