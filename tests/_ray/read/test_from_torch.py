import getpass
import importlib
import itertools
import logging
import os
import random
import sys
import tempfile
import threading
import time
import uuid
from logging.handlers import BufferingHandler

import numpy as np
import pytest
import ray
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset, get_worker_info, random_split

import ray_torchsource as rts
from ray_torchsource._ray.read.building import build
from ray_torchsource._ray.read.shipping import ShippedDataset
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.streams import Shard
from tests._ray.read.datasets import Calls, Halving, Stream, draws, wait_for

pytestmark = pytest.mark.usefixtures("cluster")


def values(data, name="item"):
    return [row[name] for row in data.iter_rows()]


def log_call(path):
    with open(path, "a") as log:
        log.write(f"{os.getpid()}\n")


def test_each_sample_arrives_once_when_tasks_do_not_divide_the_length():
    assert values(rts.from_torch(lambda: Calls(103), override_num_blocks=4)) == list(range(103))


def test_no_samples_and_fewer_samples_than_tasks():
    empty = rts.from_torch(lambda: Calls(0))
    assert (empty.count(), empty.take_all()) == (0, [])
    assert values(rts.from_torch(lambda: Calls(1), override_num_blocks=8)) == [0]


@settings(max_examples=10)
@given(st.integers(1, 200), st.none() | st.integers(1, 9), st.booleans(), st.integers(1, 220), st.booleans())
def test_rows_under_a_limit_equal_a_plain_loops(length, tasks, shuffle, limit, mapped):
    data = rts.from_torch(lambda: Calls(length), shuffle=shuffle, seed=1, epoch=0, override_num_blocks=tasks)
    whole = values(data) if shuffle else list(range(length))
    assert sorted(whole) == list(range(length))
    assert values((data.map(lambda row: row) if mapped else data).limit(limit)) == whole[:limit]


def test_plain_read_datasource_uses_few_tasks_fuses_and_builds_once_per_worker(tmp_path):
    def factory():
        log_call(tmp_path / "builds")
        return Calls(500, lambda i: (np.full((300, 300), i), i))  # Ray alone would choose 200 tasks.

    data = ray.data.read_datasource(rts.TorchDatasource(factory, column_names=("x", "y")))
    assert (data.count(), data.schema().names) == (500, ["x", "y"])
    assert len((tmp_path / "builds").read_text().split()) == 1
    (tmp_path / "builds").unlink()  # That was planning's build, which no pass uses.

    done = data.map_batches(lambda batch: {"y": batch["y"]}, batch_size=None).materialize()
    assert sorted(values(done, "y")) == list(range(500))
    assert "ReadTorch->MapBatches(<lambda>): 8 tasks" in done.stats()
    builders = (tmp_path / "builds").read_text().split()
    assert len(builders) == len(set(builders))
    assert str(os.getpid()) not in builders


def test_an_actor_pool_reads_with_threads_to_match_its_cpus():
    data = rts.from_torch(
        lambda: Calls(20, lambda i: (i, torch.get_num_threads())),
        compute=ray.data.ActorPoolStrategy(size=1),
        num_cpus=2,
    )
    assert [tuple(row.values()) for row in data.take_all()] == [(i, 2) for i in range(20)]


def test_each_iteration_is_the_next_epoch_unless_one_is_pinned():
    data = rts.from_torch(lambda: Calls(40), shuffle=True, seed=7)
    stored, first, second = values(data.materialize()), values(data), values(data)
    assert stored == first != second
    pinned = rts.from_torch(lambda: Calls(40), shuffle=True, seed=7, epoch=1, override_num_blocks=3)
    assert values(pinned) == values(pinned) == second


def test_tasks_draw_differently_and_a_seed_repeats_them():
    def drawn(**options):
        return values(rts.from_torch(lambda: Calls(10, draws), override_num_blocks=2, **options), "numpy")

    assert len({*drawn(), *drawn()}) == 20
    assert drawn(seed=1) == drawn(seed=1)


def read_by_two_processes(folder, build):
    """The worker that planned would otherwise read all of so cheap a dataset, from its one build."""

    def factory():
        dataset = build()

        def sample(index):
            if index in (3301, 7301):  # One in each task, and past all that planning looks at.
                (folder / str(os.getpid())).touch()
                wait_for(lambda: len(os.listdir(folder)) > 1)
            return dataset[index]

        return Calls(8000, sample)

    try:
        return values(rts.from_torch(factory, override_num_blocks=2))
    finally:
        (folder / "ended").touch()


def test_an_unseeded_random_split_is_one_split(tmp_path):
    rows = read_by_two_processes(tmp_path, lambda: random_split(Calls(9000), [8000, 1000])[0])
    assert len(rows) == len(set(rows)) == 8000


def test_two_processes_whose_lists_differ_in_the_middle_are_refused(tmp_path):
    def factory():
        (tmp_path / str(os.getpid())).touch()
        files = [f"{number}.jpg" for number in range(8000)]
        files[5001:5900] = random.Random(os.getpid()).sample(files[5001:5900], 899)

        def sample(index):
            wait_for(lambda: index not in (3301, 7301) or len(os.listdir(tmp_path)) > 1)
            return files[index]

        return Calls(8000, sample)

    with pytest.raises(ValueError, match=r"differ in the list dataset\.function\.files"):
        rts.from_torch(factory, override_num_blocks=2).materialize()


def test_files_listed_through_a_set_fail_or_arrive_once(tmp_path):
    with pytest.raises(ValueError, match="The workers built different Calls datasets"):
        read_by_two_processes(tmp_path, lambda: list({f"file{i}" for i in range(8000)}))


@pytest.mark.parametrize("dataset", [Halving, Halving()], ids=["factory", "object"])
def test_a_store_altered_by_reading_gives_the_same_rows_each_pass(dataset):
    data = rts.from_torch(dataset)
    assert values(data) == values(data) == [4] * 12


def test_a_factorys_own_error_reaches_the_user():
    with pytest.raises(FileNotFoundError, match=r"(?s)no-such-folder.*dataset factory raised"):
        rts.from_torch(lambda: os.listdir("no-such-folder"))


def test_a_sample_error_keeps_its_index_and_the_users_traceback():
    def decode_sample(index):
        return 1 // (index - 13)

    with pytest.raises(rts.SampleError, match="decode_sample") as caught:
        rts.from_torch(lambda: Calls(30, decode_sample)).take_all()
    assert caught.value.index == 13


def test_leading_nones_are_skipped_and_listed():
    monitor = rts.Monitor()
    data = rts.from_torch([None, None, *({"i": i} for i in range(4))], max_errors=2, monitor=monitor)
    assert values(data, "i") == [0, 1, 2, 3]
    assert sorted(monitor.skipped) == [0, 1]
    assert data.count() == 4


def test_select_columns_converts_no_others():
    def sample(index):
        return {"a": index, "misfit": np.zeros((1,) * (1 + (index == 2501))), "b": -index}

    data = rts.from_torch(lambda: Calls(3001, sample))
    rows = data.select_columns(["b", "a"]).take_all()
    assert [list(row.items()) for row in rows] == [[("b", -i), ("a", i)] for i in range(3001)]
    with pytest.raises(ValueError, match="no column 'c'"):
        data.select_columns(["c"]).take_all()


@pytest.mark.release
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_billion_samples_are_counted_and_peeked_at(shuffle):
    data = rts.from_torch(lambda: Calls(10**9), shuffle=shuffle)
    rows = [row["item"] for row in data.take(10)]
    assert data.count() == 10**9
    assert len(set(rows)) == 10
    assert (rows == list(range(10))) != shuffle


def test_unpack_false_gives_the_rows_of_rays_from_torch():
    dataset = Calls(5, lambda i: {"i": i, "text": str(i)})
    assert rts.from_torch(dataset, unpack=False).take_all() == ray.data.from_torch(dataset).take_all()


def test_a_view_is_shipped_without_its_storage():
    storage = torch.arange(4_000_000)
    dataset = TensorDataset(storage[10:20], storage[::400_000], torch.ones(10, dtype=torch.bfloat16))
    shipped = ShippedDataset(dataset)
    data, buffers = ray.get(shipped._pickled)
    assert sum(part.nbytes for part in [data, *buffers]) < 10_000
    assert [t.tolist() for t in shipped().tensors] == [t.tolist() for t in dataset.tensors]
    assert values(rts.from_torch(dataset, local_read=True), "item_0") == list(range(10, 20))


def test_what_cannot_be_pickled_is_read_on_the_driver(caplog):
    locked = Halving()
    locked.lock = threading.Lock()
    with caplog.at_level(logging.WARNING, "ray_torchsource"):
        assert values(rts.from_torch(locked)) == [4] * 12
        assert values(rts.from_torch(i * i for i in range(4))) == [0, 1, 4, 9]
    assert caplog.text.count("from_torch(lambda:") == 2


def test_a_factory_that_takes_a_shard_reads_in_parallel():
    def lines(shard_index, num_shards):
        yield from ({"i": i, "of": num_shards} for i in range(shard_index, 50, num_shards))

    rows = rts.from_torch(lines, num_shards=3).take_all()
    assert sorted(row["i"] for row in rows) == list(range(50))
    assert {row["of"] for row in rows} == {3}


def test_an_endless_slow_stream_gives_rows_and_says_why_it_is_one_task(caplog):
    with caplog.at_level(logging.WARNING, "ray_torchsource"):
        data = rts.from_torch(lambda: (time.sleep(0.01) or i for i in itertools.count()))
    assert values(data.limit(5)) == [0, 1, 2, 3, 4]
    assert caplog.text.count("is read in one task") == 1


def test_no_shard_of_an_endless_stream_is_left_out():
    def files(shard_index, num_shards):
        for file in itertools.cycle(range(8)[shard_index::num_shards]):
            time.sleep(0.001)
            yield file

    assert values(rts.from_torch(files).limit(16)) == [*range(8)] * 2
    seen = set()
    for batch in rts.from_torch(files, num_shards=2).limit(60_000).iter_batches(batch_size=None):
        seen.update(batch["item"].tolist())
        if len(seen) == 8:
            break
    assert seen == set(range(8))
    with pytest.raises(ValueError, match=r"no end.*Pass num_shards=4 or fewer"):
        rts.from_torch(files, num_shards=8)


def test_worker_info_sharding_is_checked():
    def own_share():
        info = get_worker_info()
        return range(info.id, 20, info.num_workers) if info else range(20)

    data = rts.from_torch(lambda: Stream(own_share), sharding="worker_info", num_shards=3)
    assert sorted(values(data)) == list(range(20))
    with pytest.raises(Exception, match="get_worker_info"):
        rts.from_torch(lambda: Stream(lambda: range(20)), sharding="worker_info").take_all()


def test_a_datapipe_is_split_only_with_a_filter():
    from torch.utils.data.datapipes.iter import IterableWrapper

    assert values(rts.from_torch(IterableWrapper(range(30)))) == list(range(30))
    rows = values(rts.from_torch(IterableWrapper(range(30)).shuffle().sharding_filter(), num_shards=4))
    assert sorted(rows) == list(range(30)) != rows


@pytest.mark.release
def test_a_hugging_face_stream_gives_each_row_once():
    def stream():
        import datasets

        return datasets.Dataset.from_dict({"i": range(100)}).to_iterable_dataset(num_shards=4)

    for tasks in 2, 4, 8:
        assert sorted(values(rts.from_torch(stream, override_num_blocks=tasks), "i")) == list(range(100))
    assert values(rts.from_torch(lambda: stream().skip(30)), "i") == list(range(30, 100))


def test_a_webdataset_is_split_by_its_tar_files(tmp_path):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=5, verbose=0) as writer:
        for i in range(15):
            writer.write({"__key__": str(i), "cls": i})

    def factory():
        return (
            webdataset.WebDataset(str(tmp_path / "{0..2}.tar"), shardshuffle=False).decode().to_tuple("cls")
        )

    data = rts.from_torch(factory, sharding="worker_info", num_shards=4)
    assert sorted(values(data, "item_0")) == list(range(15))


def test_a_slow_download_happens_once(tmp_path):
    def factory(shard_index, num_shards):
        if not (tmp_path / "data").exists():
            log_call(tmp_path / "downloads")
            time.sleep(1)
            (tmp_path / "data").write_text("a b c d")
        return (tmp_path / "data").read_text().split()[shard_index::num_shards]

    data = rts.from_torch(factory, num_shards=4)
    assert sorted(values(data)) == list("abcd")
    assert len((tmp_path / "downloads").read_text().split()) == 1


@pytest.mark.parametrize("source", ["shuffled", "stream"])
def test_a_streaming_split_holds_out_the_same_rows_in_every_pass(source):
    stream = Stream(lambda: random.sample(range(1000), 1000))
    data = (
        rts.from_torch(lambda: Calls(1000), shuffle=True) if source == "shuffled" else rts.from_torch(stream)
    )
    train, test = data.streaming_train_test_split(0.2, seed=0)
    held_out = values(test)
    for _ in range(2):
        assert sorted(values(train) + held_out) == list(range(1000))
    assert values(data) != values(data)


def test_a_module_that_is_edited_and_reloaded_is_read_anew(tmp_path):
    name = f"edited_{uuid.uuid4().hex}"

    def factory():
        sys.path.insert(0, str(tmp_path))
        try:
            return Calls(50, importlib.import_module(name).sample)
        finally:
            sys.path.remove(str(tmp_path))

    for factor in 1, 100:
        (tmp_path / f"{name}.py").write_text(f"def sample(index):\n    return index * {factor}\n")
        assert values(rts.from_torch(factory)) == [index * factor for index in range(50)]


def test_a_bad_sample_gives_a_few_lines_that_do_not_blame_ray():
    def sample(index):
        return 1 // (index - 2300)

    log = BufferingHandler(1000)
    logging.getLogger("ray.data").addHandler(log)
    try:
        with pytest.raises(rts.SampleError, match=r"(?s)in sample.*sample 2300 .*max_errors") as caught:
            rts.from_torch(lambda: Calls(3000, sample)).take_all()
    finally:
        logging.getLogger("ray.data").removeHandler(log)
    assert len(str(caught.value).splitlines()) < 12
    shown = [record for record in log.buffer if not getattr(record, "hide", False)]
    assert not [record for record in shown if record.exc_info or "internal code" in record.getMessage()]


def test_a_user_with_no_passwd_entry_reads_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(getpass, "getuser", lambda: {}["getpwuid(): uid not found"])
    assert build(Factory(lambda: [1, 2]), Shard(0, 1)).dataset == [1, 2]
    assert list(tmp_path.iterdir()) == []
