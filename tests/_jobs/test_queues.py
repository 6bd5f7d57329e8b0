"""A job loses no sample of a stream that gives each only once."""

import multiprocessing
import random

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import ray_torchsource as rts
from tests._jobs.data import linear
from tests._ray.read import queues
from tests._ray.read.datasets import die_once
from tests._ray.read.queues import ITEMS, READERS

ENGINES_AND_READERS = [
    *(("local", reader) for reader in READERS),
    ("ray", queues.as_a_list),
    *(pytest.param("ray", READERS[at], marks=pytest.mark.release) for at in (0, 2, 3)),
]


@pytest.mark.parametrize(("engine", "reader"), ENGINES_AND_READERS, indirect=["engine"])
def test_every_item_of_a_queue_is_stored(tmp_path, engine, reader):
    factory, options = reader(queues.from_a_database(tmp_path))
    result = rts.export(factory, tmp_path / "out", engine=engine, **options)
    assert sorted(result.to_pandas()["n"]) == list(range(ITEMS))


def test_workers_that_share_a_queue_score_every_item():
    items = multiprocessing.Queue()
    for n in [*range(ITEMS), None]:
        items.put(n)

    def shard(shard_index, num_shards):
        yield from ({"n": n, "x": torch.full((2,), float(n))} for n in iter(items.get, None))
        items.put(None)

    rows = rts.predict(linear(), shard, engine="local", num_workers=2).to_arrow().to_pylist()
    assert {row["n"]: row["predictions"] for row in rows} == {n: [3.0 * n] for n in range(ITEMS)}
    assert len(rows) == ITEMS


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_around_an_open_file_is_read_to_its_end(tmp_path, workers):
    class Lines(IterableDataset):
        def __init__(self, file):
            self.file = file

        def __iter__(self):
            worker = get_worker_info()
            index, count = (worker.id, worker.num_workers) if worker else (0, 1)
            return ({"n": int(line)} for n, line in enumerate(self.file) if n % count == index)

    (tmp_path / "lines").write_text("".join(f"{n}\n" for n in range(ITEMS)))
    with open(tmp_path / "lines") as file:
        result = rts.export(
            Lines(file), tmp_path / "out", engine="local", sharding="worker_info", num_workers=workers
        )
    assert sorted(result.to_pandas()["n"]) == list(range(ITEMS))


def test_copies_that_no_look_has_compared_are_refused(tmp_path):
    def shard(shard_index, num_shards):
        return ({"n": 100 * (shard_index % 5) + n} for n in range(100))

    with pytest.raises(ValueError, match="begin with the same samples"):
        rts.export(shard, tmp_path / "out", engine="local")


@pytest.mark.parametrize("fatal", [0, 150])
def test_a_worker_that_dies_with_items_of_a_queue_fails_the_job(tmp_path, fatal):
    items = queues.from_a_database(tmp_path)

    def stream():
        return ({"n": n} for n in items() if n != fatal or not die_once(tmp_path / "died"))

    with pytest.raises(RuntimeError, match="rows would be lost"):
        rts.export(stream, tmp_path / "out", engine="local", num_workers=1)


def test_a_worker_that_dies_in_an_order_that_does_not_repeat_fails_the_job(tmp_path):
    def stream():
        for place, n in enumerate(random.SystemRandom().sample(range(20_000), 20_000)):
            if place == 19_000:
                die_once(tmp_path / "died")
            yield {"n": n, "padding": bytes(5000)}

    with pytest.raises(RuntimeError, match="rows would be lost"):
        rts.export(stream, tmp_path / "out", engine="local", num_workers=1)
