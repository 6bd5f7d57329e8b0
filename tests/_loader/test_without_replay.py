"""Streams that have a state of their own, and `ParquetDataset`."""

import json
import random
from itertools import islice
from multiprocessing import Value

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import ray_torchsource as rts
from ray_torchsource._datasets.parquet.part import Part
from tests._loader.data import Stateful, flat, on_ranks


def resumed(make, steps):
    """The rest of an unbroken pass, and a loader that is to give it."""
    first, second = make(), make()
    batches = iter(first)
    list(islice(batches, steps))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return list(batches), second


def noisy(samples):
    return [(sample, random.random()) for sample in samples]


@pytest.mark.parametrize(("workers", "sharding"), [(0, "auto"), (2, "worker_info"), (2, "auto")])
def test_a_streams_own_state_saves_the_replay_and_keeps_the_draws(workers, sharding):
    def make():
        loader = DataLoader(Stateful(2010), 10, num_workers=workers, collate_fn=noisy)
        return rts.setup_dataloader(loader, sharding=sharding, seed=1)

    rest, loader = resumed(make, 198)
    Stateful.reads.value = 0
    assert list(loader) == rest and len(rest) == 3
    assert Stateful.reads.value <= 30 + 10 * max(workers, 1) ** 2 + 30 * (sharding == "auto")
    assert len(flat(loader)) == 2010


@pytest.mark.parametrize("steps", range(0, 16, 2))
def test_workers_that_end_at_different_steps_resume_from_any(steps):
    def make():
        return rts.setup_dataloader(
            DataLoader(Stateful(43, uneven=True), 3, num_workers=2, collate_fn=list),
            sharding="worker_info",
            seed=0,
        )

    rest, loader = resumed(make, steps)
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == rest


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_resumes_exactly_and_by_its_state_if_that_is_whole(shuffled):
    import datasets

    reads = []

    def make():
        stream = datasets.Dataset.from_dict({"n": range(2000)}).to_iterable_dataset(num_shards=10)
        stream = stream.map(lambda row: reads.append(1) or row)
        stream = stream.shuffle(seed=0, buffer_size=100) if shuffled else stream
        return rts.setup_dataloader(DataLoader(stream, 10, collate_fn=list), seed=0)

    rest, loader = resumed(make, 180)
    reads.clear()
    assert list(loader) == rest
    assert len(reads) <= 200 + 200 or shuffled
    assert len(flat(loader)) == 2000


def test_a_state_that_is_one_sample_off_falls_back_to_a_replay(caplog):
    class Late(Stateful):
        def state_dict(self):
            return {"at": self.at - 1}

    rest, loader = resumed(lambda: rts.setup_dataloader(DataLoader(Late(50), 4, collate_fn=list), seed=0), 6)
    assert list(loader) == rest and "read again up to the saved position" in caplog.text


@pytest.mark.parametrize("dataset", [lambda: range(40), lambda: Stateful(40)])
def test_a_stateful_dataloader_is_taken_as_a_plain_one(dataset):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make(kind=StatefulDataLoader):
        data = dataset()
        return rts.setup_dataloader(
            kind(data, 3, shuffle=isinstance(data, range) or None, collate_fn=list), seed=0
        )

    rest, loader = resumed(make, 5)
    assert list(loader) == rest == list(make(DataLoader))[5:]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    pq.write_table(
        pa.table({"n": range(203)}), path := tmp_path_factory.mktemp("rows") / "a.parquet", row_group_size=10
    )
    return path


def parquet_loader(path, size, workers=0, **options):
    dataset = rts.ParquetDataset(path, transform=lambda row: row["n"], **options)
    return rts.setup_dataloader(DataLoader(dataset, size, num_workers=workers, collate_fn=list), seed=0)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 9), st.integers(2, 9)),
        min_size=2,
        max_size=4,
    ),
    st.booleans(),
)
def test_parquet_resumes_on_any_ranks_workers_and_batch_size_with_each_row_once(rows, runs, shuffle):
    seen, state = [], None
    for number, (ranks, workers, size, steps) in enumerate(runs, 1):

        def run():
            loader = parquet_loader(rows, size, shuffle=shuffle)  # noqa: B023
            loader._now.source._workers = workers  # noqa: B023 (their lanes, without their processes)
            if state:  # noqa: B023
                loader.load_state_dict(state)  # noqa: B023
            is_near_the_end = len(seen) + (steps + 2) * ranks * size > 203 or number == len(runs)  # noqa: B023
            return flat(islice(loader, None if is_near_the_end else steps)), loader.state_dict()  # noqa: B023

        parts, (state, *_) = zip(*on_ranks(ranks, run), strict=True)
        seen += flat(parts)
        if state["epoch"]:
            break
    assert sorted(seen) == list(range(203))


@pytest.mark.parametrize("workers", [0, 2])
def test_parquet_resumes_bit_for_bit_and_reads_no_finished_row_group(workers, rows, monkeypatch):
    rest, loader = resumed(lambda: parquet_loader(rows, 5, workers, shuffle=True), 17)
    assert list(loader) == rest
    rest, loader = resumed(lambda: parquet_loader(rows, 5, workers), 37)
    read, reads = Part.read, Value("i", 0)

    def counted(*given):
        with reads.get_lock():
            reads.value += 1
        return read(*given)

    monkeypatch.setattr(Part, "read", counted)
    assert list(loader) == rest and reads.value <= len({n // 10 for n in flat(rest)})


def test_parquet_takes_a_list_a_pattern_and_a_transform_that_draws(tmp_path):
    for name, start in ("a/x=1/0.parquet", 0), ("b/1.parquet", 4), ("b/2.parquet", 8):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"n": range(start, start + 4)}), tmp_path / name)
    paths = [tmp_path / "b/[2]*", tmp_path / "a"]
    assert [(row["n"], row["x"]) for row in rts.ParquetDataset(paths)][3:5] == [(11, None), (0, 1)]
    dataset = rts.ParquetDataset(paths, transform=lambda row: (row["n"], torch.rand(()).item()))
    one, two = (
        sorted(flat(rts.setup_dataloader(DataLoader(dataset, 2, num_workers=n, collate_fn=list), seed=0)))
        for n in (0, 2)
    )
    assert one == two and len({draw for _, draw in one}) == 8
    with pytest.raises(ValueError, match="named twice"):
        rts.ParquetDataset([tmp_path / "b", tmp_path / "b/1.parquet"])
