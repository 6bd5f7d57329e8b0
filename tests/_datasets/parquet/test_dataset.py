import copy
import multiprocessing
import pickle
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import fs
from torch.utils.data import ChainDataset, DataLoader, get_worker_info

from ray_torchsource import ParquetDataset
from ray_torchsource._datasets.parquet import dataset as dataset_module
from ray_torchsource._reading.streams import Shard, find_split, read_shard


def ids(rows):
    return [int(row["id"]) for row in rows]


def shards(dataset, count, epoch=None):
    return [ids(read_shard(dataset, Shard(index, count, epoch=epoch), "auto")) for index in range(count)]


def test_a_folder_is_read_in_order(uneven):
    dataset = pickle.loads(pickle.dumps(ParquetDataset(uneven)))
    assert len(dataset) == 103
    assert list(dataset) == [{"id": n, "odd": n % 2} for n in range(103)]


def test_a_file_can_be_named_by_a_relative_path_or_a_uri(uneven, monkeypatch):
    monkeypatch.chdir(uneven)
    relative = ParquetDataset("c.parquet")
    monkeypatch.undo()
    assert ids(relative) == ids(ParquetDataset((uneven / "c.parquet").as_uri())) == list(range(70, 103))
    assert list(ParquetDataset(uneven / "b.parquet", shuffle=True)) == []


def test_columns_come_in_the_order_given(uneven):
    assert list(next(iter(ParquetDataset(uneven, columns=["odd", "id"])))) == ["odd", "id"]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ([("odd", "=", 1), ("id", "<", 6)], [1, 3, 5]),
        ([[("id", "in", [4, 80])], [("id", ">", 101)]], [4, 80, 102]),
        ((pc.field("id") + pc.field("odd")) == 70, [69, 70]),
        ([("id", "<", 0)], []),
        ([], list(range(103))),
    ],
)
def test_filters_may_use_columns_that_are_not_read(uneven, filters, expected):
    dataset = ParquetDataset(uneven, columns=["id"], filters=filters)
    assert list(dataset) == [{"id": n} for n in expected]
    assert len(dataset) == len(expected)


@settings(max_examples=12)
@given(count=st.integers(1, 9), least=st.integers(0, 104), shuffle=st.booleans(), epoch=st.integers(0, 3))
def test_shards_are_equal_and_hold_each_row_once(uneven, count, least, shuffle, epoch):
    parts = shards(ParquetDataset(uneven, filters=[("id", ">=", least)], shuffle=shuffle), count, epoch)
    assert (sorted if shuffle else list)(chain(*parts)) == list(range(least, 103))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_the_order_follows_the_seed_and_the_epoch(uneven):
    dataset = ParquetDataset(uneven, shuffle=True, seed=1)
    first = ids(dataset)
    assert ids(dataset) == first != ids(ParquetDataset(uneven, shuffle=True, seed=2))
    assert set(shards(dataset, 2, epoch=0)[0]) != set(shards(dataset, 2, epoch=1)[0])
    dataset.set_epoch(1)
    assert first != ids(dataset) == shards(dataset, 1, epoch=1)[0]


def test_the_shuffled_order_is_pinned_since_saved_states_replay_it(uneven):
    assert ids(ParquetDataset(uneven, shuffle=True, seed=1))[:8] == [67, 49, 83, 28, 65, 63, 81, 78]


@pytest.mark.parametrize(("limit", "value"), [("WINDOW_ROWS", 1000), ("WINDOW_BYTES", 8000)])
def test_a_row_group_larger_than_the_window_is_mixed_throughout(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(dataset_module, limit, value)
    pq.write_table(pa.table({"id": range(20_000)}), tmp_path / "one.parquet")
    rows = ids(ParquetDataset(tmp_path, shuffle=True))
    assert sorted(rows) == list(range(20_000))
    assert max(rows[:5000]) > 15_000
    # The first rows out come from the window and the run that followed it.
    assert len({n // 1024 for n in rows[:500]}) == 2


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_workers_of_a_plain_dataloader_share_the_rows(uneven, shuffle):
    dataset = ParquetDataset(uneven, shuffle=shuffle)
    loader = DataLoader(dataset, batch_size=8, num_workers=2, multiprocessing_context="fork")
    assert sorted(chain(*(batch["id"].tolist() for batch in loader))) == list(range(103))


def two_workers(dataset, **options):
    return DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork", **options)


def test_set_epoch_reaches_persistent_workers_and_no_copy(uneven):
    dataset = copy.deepcopy(ParquetDataset(uneven, shuffle=True))
    loader = two_workers(dataset, persistent_workers=True)
    for epoch in (0, 3, 1):
        dataset.set_epoch(epoch)
        copy.deepcopy(dataset).set_epoch(9)
        assert ids(loader)[:100] == list(chain(*zip(*shards(dataset, 2, epoch), strict=False)))[:100]


def test_a_worker_that_starts_its_pass_after_set_epoch_agrees_with_the_others(uneven):
    class Staggered(ParquetDataset):
        def __iter__(self):
            if get_worker_info().id == 1:
                go.acquire()
            return super().__iter__()

    go, dataset = multiprocessing.get_context("fork").Semaphore(0), Staggered(uneven, shuffle=True)
    loader = two_workers(dataset, persistent_workers=True)
    for epoch in (1, 2):
        rows = iter(loader)
        first = next(rows)
        dataset.set_epoch(epoch)
        go.release()
        assert sorted(ids(chain([first], (next(rows) for _ in range(102))))) == list(range(103))


def test_a_set_epoch_that_cannot_reach_through_a_wrapper_is_refused(uneven):
    dataset = ParquetDataset(uneven, shuffle=True)
    loader = two_workers(ChainDataset([dataset]), persistent_workers=True)
    assert ids(loader) == ids(loader)
    dataset.set_epoch(1)
    with pytest.raises(RuntimeError, match=r"set_epoch\(1\) cannot reach.*setup_dataloader"):
        list(loader)


def test_a_subclass_with_its_own_iter_is_not_bypassed(uneven):
    class Negated(ParquetDataset):
        def __iter__(self):
            return ({"id": -row["id"]} for row in super().__iter__())

    assert find_split(ParquetDataset(uneven), "auto").max_shards is None
    assert find_split(Negated(uneven), "auto").max_shards == 1
    halves = [read_shard(Negated(uneven), Shard(index, 2), "worker_info") for index in range(2)]
    assert ids(chain(*halves)) == [-n for n in range(103)]


def test_partition_folders_become_columns_with_their_values_unchanged(tmp_path):
    rows = [
        {"id": 0, "year": 2023, "code": "007", "place": "a/b=c ü"},
        {"id": 1, "year": 2024, "code": "12", "place": None},
        {"id": 2, "year": None, "code": "12", "place": "x"},
    ]
    root = tmp_path / "run=1"
    pq.write_to_dataset(pa.Table.from_pylist(rows), root, partition_cols=["year", "code", "place"])
    assert list(ParquetDataset(root)) == rows
    assert list(ParquetDataset(root, filters=[("year", ">", 2023)])) == [rows[1]]
    assert list(ParquetDataset(root, columns=["code"], filters=[("code", "=", "007")])) == [{"code": "007"}]


def test_a_filter_on_folders_counts_each_row_group_once(tmp_path):
    table = pa.table({"id": range(10), "odd": [0, 1] * 5})
    pq.write_to_dataset(table, tmp_path, partition_cols=["odd"], row_group_size=2)
    dataset = ParquetDataset(tmp_path, filters=[("odd", "=", 1)])
    assert (len(dataset), ids(dataset)) == (5, [1, 3, 5, 7, 9])


def test_files_may_differ_in_layout_column_order_and_all_null_columns(tmp_path):
    texts = [
        pa.array([None]),
        pa.array(["b"]),
        pa.array(["c"], pa.large_string()),
        pa.array(["d"]).dictionary_encode(),
    ]
    for n, text in enumerate(texts):
        pq.write_table(
            pa.table({"id": [n], "text": text}).select([n % 2, 1 - n % 2]), tmp_path / f"{n}.parquet"
        )
    assert list(ParquetDataset(tmp_path)) == [{"id": n, "text": t} for n, t in enumerate([None, *"bcd"])]


def test_a_partitioned_folder_on_s3(s3):
    filesystem, path = fs.FileSystem.from_uri(s3.uri("parquet-dataset"))
    table = pa.table({"id": range(12), "part": [n // 4 for n in range(12)]})
    pq.write_to_dataset(table, path, partition_cols=["part"], filesystem=filesystem)
    dataset = ParquetDataset(s3.uri("parquet-dataset/"), filters=[("part", ">", 0)])
    assert shards(pickle.loads(pickle.dumps(dataset)), 2) == [[4, 5, 6, 7], [8, 9, 10, 11]]
    assert ids(ParquetDataset(s3.uri("parquet-dataset/*2/*.parquet"))) == [8, 9, 10, 11]
    with pytest.raises(FileNotFoundError, match=r"^bucket/nothing does not exist"):
        ParquetDataset(s3.uri("nothing"))
