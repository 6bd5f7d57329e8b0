"""Workers that disagree, and shards that overlap, are put right or refused."""

import itertools
import os
import queue
import random
import sqlite3
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset, TensorDataset, get_worker_info

from ray_torchsource import SampleError
from ray_torchsource._ray.read import streams
from tests import examples
from tests._ray.read.datasets import Calls, Stream
from tests._ray.read.local import column, read_pass, rows_in_new_workers


class Processes:
    """Stands in for workers that each list a set in an order of their own."""

    number = 0

    def next(self):
        self.number += 1

    def listed(self, names):
        return random.Random(self.number).sample(sorted(names), len(names))


@pytest.fixture(scope="module")
def processes():
    with pytest.MonkeyPatch.context() as patch:
        processes = Processes()
        patch.setattr(streams, "this_process", lambda: processes.number)
        yield processes


@pytest.mark.parametrize(
    "factory",
    [
        lambda shard_index, num_shards: TensorDataset(torch.randn(250)),
        lambda shard_index, num_shards: iter(range(1000)),
        lambda shard_index, num_shards: iter(range(shard_index, 1000)),
        lambda shard_index, num_shards: ((i, random.random()) for i in range(1000)),
        lambda shard_index, num_shards: ((i, os.urandom(4)) for i in range(1000)),
    ],
)
def test_shards_that_hold_the_same_samples_are_refused(factory):
    with pytest.raises(ValueError, match=r"Shards 0 and 1 .* begin with the same samples.*shard_index"):
        read_pass(factory, 4)


def test_noise_that_repeated_by_chance_in_planning_is_no_disagreement(processes):
    flips = itertools.repeat(0)

    def shard(shard_index, num_shards):
        return ((i, next(flips) if i == shard_index else 0) for i in range(shard_index, 100, num_shards))

    read = read_pass(shard, 2)
    flips = itertools.cycle([1, 0, 0])
    assert sorted(row["item_0"] for row in rows_in_new_workers(read, processes.next)) == list(range(100))


def test_shards_that_are_merely_alike_are_read():
    assert column(read_pass(lambda shard_index, num_shards: [7] * 25, 4)) == [7] * 100
    labels = read_pass(lambda shard_index, num_shards: (i % 3 for i in range(shard_index, 90, num_shards)), 2)
    assert sorted(column(labels)) == sorted([0, 1, 2] * 30)
    assert column(read_pass(lambda shard_index, num_shards: [1, 2], 2, verify=False)) == [1, 2, 1, 2]


def test_a_shuffle_that_cannot_be_seeded_is_read_whole_or_refused():
    def shard(shard_index, num_shards):
        return iter(random.SystemRandom().sample(range(100), 100)[shard_index::num_shards])

    def own_share():
        worker = get_worker_info()
        return shard(worker.id, worker.num_workers) if worker else shard(0, 1)

    assert sorted(column(read_pass(lambda: Stream(own_share), 4, sharding="worker_info"))) == list(range(100))
    with pytest.raises(ValueError, match=r"cannot be checked.*verify=False"):
        read_pass(shard, 4)


def test_workers_that_list_two_files_in_another_order_are_refused():
    files = [f"{number}.jpg" for number in range(5000)]

    def factory():
        listed = list(files)
        return Calls(5000, lambda index: listed[index])

    def swap():
        files[2501], files[2502] = files[2502], files[2501]

    with pytest.raises(ValueError, match=r"differ in the list dataset.*listed.*sort whatever"):
        rows_in_new_workers(read_pass(factory, 2), swap)


def test_a_getitem_that_ignores_its_index_gives_each_line_once():
    def factory():
        lines = itertools.cycle(range(1000))
        return Calls(1000, lambda index: next(lines))

    for options in {}, {"seed": 1, "shuffle": True}, {"io_threads": 4}:
        read = read_pass(factory, 2, **options)
        assert column(read) == column(read) == list(range(1000))
    assert "is read in one task" in read.plan.lines_of_advice()[0]


def test_planning_takes_nothing_off_a_queue():
    items = queue.SimpleQueue()
    for item in [*range(3000), None]:
        items.put(item)
    assert column(read_pass(lambda: iter(items.get, None), 4)) == list(range(3000))


def as_text(path, labels=None):
    return path.write_text(" ".join(map(str, labels))) if labels else list(map(int, path.read_text().split()))


def as_parquet(path, labels=None):
    return pq.write_table(pa.table({"y": labels}), path) if labels else pq.read_table(path)["y"].to_pylist()


def as_database(path, labels=None):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS labels (i INTEGER PRIMARY KEY, y)")
        database.executemany("REPLACE INTO labels VALUES (?, ?)", enumerate(labels or ()))
        return [y for (y,) in database.execute("SELECT y FROM labels ORDER BY i")]


@pytest.mark.parametrize("store", [as_text, as_parquet, as_database])
def test_labels_that_are_corrected_between_passes_are_all_new(tmp_path, store):
    old, new = [0] * 1000, [int(i % 10 == 3) for i in range(1000)]
    store(tmp_path / "labels", old)
    read = read_pass(lambda: np.array(store(tmp_path / "labels")), 2)
    assert column(read) == old
    store(tmp_path / "labels", new)
    assert column(replace(read, pass_id="second")) == new


def test_a_worker_builds_once_for_each_pass():
    builds = []
    read = read_pass(lambda: builds.append("built") or [1] * 20, 2)
    builds.clear()
    assert column(read) == [1] * 20
    assert len(builds) == 1
    assert column(replace(read, pass_id="second")) == [1] * 20
    assert len(builds) == 2


def test_files_that_changed_since_planning_are_named_as_a_cause(tmp_path):
    as_text(tmp_path / "labels", [1] * 20)
    read = read_pass(lambda: as_text(tmp_path / "labels"), 2)
    as_text(tmp_path / "labels", [1] * 21)
    with pytest.raises(ValueError, match=r"20 samples and another 21.*files.*changed.*call from_torch again"):
        column(read)


def photo(index):
    return Image.new("L" if index == 17 else "RGB", (4, 3), index)


def test_whole_samples_keep_their_images_and_a_grey_one_among_columns_names_the_fix():
    rows = rows_in_new_workers(read_pass(lambda: Calls(40, lambda i: (photo(i), i)), 2, unpack=False))
    assert [row["item"] for row in rows] == [(photo(i), i) for i in range(40)]
    with pytest.raises(SampleError, match=r'sample 17 .*\.convert\("RGB"\)'):
        column(read_pass(lambda: Calls(40, photo)))


@pytest.mark.parametrize("lazily", [False, True])
def test_a_truncated_jpeg_is_a_bad_sample_with_its_path(tmp_path, lazily):
    class Photos:
        def __init__(self):
            self.files = [(str(tmp_path / f"{i}.jpg"), i) for i in range(12)]

        def __len__(self):
            return 12

        def __getitem__(self, index):
            image = Image.open(self.files[index][0])
            return image if lazily else image.convert("RGB"), index

    for path, _ in Photos().files:
        Image.effect_noise((64, 64), 50).convert("RGB").save(path)
    (tmp_path / "9.jpg").write_bytes((tmp_path / "9.jpg").read_bytes()[:-400])
    with pytest.raises(
        SampleError, match=r"(?s)sample 2 of Subset .*/9\.jpg: OSError.*truncated.*max_errors"
    ):
        column(read_pass(lambda: Subset(Photos(), [0, 1, 9, 3])), "item_1")
    assert column(read_pass(Photos, max_errors=1), "item_1") == [i for i in range(12) if i != 9]


def test_a_webdataset_whose_shards_would_overlap_is_read_whole(tmp_path):
    import webdataset as wds

    with wds.ShardWriter(str(tmp_path / "%d.tar"), maxcount=10, verbose=0) as writer:
        for i in range(80):
            writer.write({"__key__": str(i), "cls": i})
    urls = [str(tmp_path / f"{i}.tar") for i in range(8)]

    def pipeline(*first):
        steps = wds.split_by_worker, wds.tarfile_to_samples(), wds.decode(), wds.to_tuple("cls")
        return wds.DataPipeline(*first, *steps)

    def usual():
        return wds.WebDataset(urls, shardshuffle=8).shuffle(20).decode().to_tuple("cls")

    for factory, tasks in [
        (lambda: pipeline(wds.SimpleShardList(urls), wds.shuffle(8)), 1),
        (lambda: pipeline(wds.SimpleShardList(urls, seed=True)), 1),
        (lambda: pipeline(wds.SimpleShardList(urls)).with_epoch(80), 1),
        (lambda: pipeline(wds.SimpleShardList(urls), wds.detshuffle(8)), 4),
        (usual, 4),
    ]:
        read = read_pass(factory, 4, sharding="worker_info")
        assert (sorted(column(read, "item_0")), read.tasks) == (list(range(80)), tasks)


FILES, PER_FILE = 12, 20
NOISES = {
    "none": lambda: lambda: 0.0,
    "global": lambda: random.random,
    "own, seeded": lambda: partial(np.random.Generator.random, np.random.default_rng(0)),
    "own, unseeded": lambda: partial(np.random.Generator.random, np.random.default_rng()),
    "out of reach": lambda: random.SystemRandom().random,
}


@settings(max_examples=examples(20, release=40))
@given(
    kind=st.sampled_from(["map-style", "generator function", "sharded factory", "worker_info"]),
    noise=st.sampled_from(list(NOISES)),
    set_order=st.booleans(),
    set_up_draws=st.booleans(),
    one_field=st.booleans(),
    late=st.sampled_from([None, "null", "shape", "key"]),
    tasks=st.integers(1, 5),
    seed=st.none() | st.integers(0, 9),
)
def test_a_read_gives_a_plain_loops_rows_or_a_refusal(
    processes, kind, noise, set_order, set_up_draws, one_field, late, tasks, seed
):
    def numbers(index=0, count=1):
        files = processes.listed(range(FILES)) if set_order else list(range(FILES))
        if set_up_draws:
            random.shuffle(files)
        return [PER_FILE * file + line for file in files[index::count] for line in range(PER_FILE)]

    def sample(number, draw):
        row = {"x": number + draw() / 2}
        if one_field:
            return row
        is_late = number >= 200
        row |= {"n": number, "y": np.full(2 + (is_late and late == "shape"), number)}
        return row | (
            {} if is_late and late == "key" else {"z": None if late == "null" and not is_late else 1}
        )

    def stream(draw, shard_index=0, num_shards=1):
        yield from (sample(number, draw) for number in numbers(shard_index, num_shards))

    def factory():
        draw = NOISES[noise]()
        if kind == "map-style":
            listed = numbers()
            return Calls(len(listed), lambda index: sample(listed[index], draw))
        if kind == "generator function":
            return stream(draw)
        return Stream(lambda: stream(draw, *((w.id, w.num_workers) if (w := get_worker_info()) else ())))

    def sharded(shard_index, num_shards):
        return stream(NOISES[noise](), shard_index, num_shards)

    def plain(row):
        return int(row["x"]), row.get("n"), np.asarray(row.get("y")).tolist(), row.get("z")

    expected = sorted(plain(sample(number, float)) for number in range(FILES * PER_FILE))
    options = {"seed": seed, "sharding": "worker_info" if kind == "worker_info" else "auto"}
    try:
        read = read_pass(sharded if kind == "sharded factory" else factory, tasks, **options)
        rows = rows_in_new_workers(read, processes.next)
    except ValueError as refusal:
        event("refused")
        unseedable = noise not in ("none", "global") and one_field and kind == "sharded factory"
        assert ("The workers built different" if set_order and not unseedable else "verify=False") in str(
            refusal
        )
        assert set_order or unseedable
    else:
        assert sorted(map(plain, rows)) == expected
