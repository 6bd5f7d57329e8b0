"""One worker that stops in mid-epoch and goes on, without the cost of starting Ray Train."""

import json
from itertools import islice

import numpy as np
import pytest
import ray
import torch
from ray.data.preprocessors import Concatenator
from torch.utils.data import Subset

import ray_torchsource as rts
from ray_torchsource._core.device import one_ahead
from ray_torchsource._ray import batches, compat
from ray_torchsource._ray.checkpoint.files import Folder
from ray_torchsource._ray.checkpoint.layout import read_run_record
from ray_torchsource._ray.train.progress import Progress, position_of
from tests import SAMPLES
from tests._ray.read.datasets import Calls, Stream

ROWS = 100
ALL = list(range(ROWS))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.release)


def samples(function=lambda i: {"id": i, "x": float(i)}, rows=ROWS, **options):
    return rts.from_torch(Calls(rows, function), **{"shuffle": True, "seed": 7, **options})


class Worker:
    """What the trainer does in one worker, given the dataset's entry in the last checkpoint."""

    def __init__(self, data, saved=None, preprocessor=None, **config):
        trainer = rts.TorchTrainer(
            print,
            datasets={"train": data},
            preprocessor=preprocessor,
            dataset_config={"train": rts.DatasetConfig(**config)},
        )
        self.course = trainer._resumption.courses["train"]
        start = self.course.start("train", saved, rank=0)
        data = trainer._prepared(data, trainer._configs["train"])
        self.course.move(data.context, start)
        self.progress = Progress(start)
        self.shard = self.progress.watch(data.iterator())

    def saved(self):
        entry = self.course.entry(self.course.seeds, [position_of([self.progress.snapshot()])])
        return json.loads(json.dumps(entry))


def ours(shard):
    return rts.iter_torch_batches(shard, batch_size=8)


def ids(batches):
    return [int(number) for batch in batches for number in np.ravel(batch["id"])]


def around_a_failure(data, consume=ours, steps=3, **options):
    """The ids before a checkpoint, and those of the pass that follows from it."""
    worker = Worker(data, **options)
    running = iter(consume(worker.shard))
    before = ids(islice(running, steps))
    saved = worker.saved()
    running.close()
    return before, ids(consume(Worker(data, saved, **options).shard))


CONSUMERS = {
    "ours": ours,
    "whole blocks": lambda shard: rts.iter_torch_batches(shard, batch_size=None),
    "iter_batches": lambda shard: shard.iter_batches(batch_size=8, prefetch_batches=4),
    "pandas": lambda shard: shard.iter_batches(batch_size=8, batch_format="pandas"),
    "iter_torch_batches": lambda shard: shard.iter_torch_batches(batch_size=8, prefetch_batches=4),
    "local shuffle": lambda shard: shard.iter_batches(batch_size=8, local_shuffle_buffer_size=40),
    "iter_rows": lambda shard: shard.iter_rows(),
}


@pytest.mark.parametrize(
    "name",
    [
        "ours",
        "iter_torch_batches",
        *map(slow, ["iter_batches", "whole blocks", "pandas", "local shuffle", "iter_rows"]),
    ],
)
def test_each_row_comes_once_and_without_a_hidden_column(cluster, name):
    def consume(shard):
        for batch in CONSUMERS[name](shard):
            assert list(batch) == ["id", "x"]
            yield batch

    before, after = around_a_failure(samples(), consume)
    assert before and after
    assert sorted(before + after) == ALL


@pytest.mark.parametrize("shuffle", [slow(False), True])
def test_the_epoch_keeps_its_order_and_the_next_is_whole(cluster, shuffle):
    data = samples(shuffle=shuffle)
    uninterrupted = compat.with_own_context(data)
    epochs = [ids(ours(uninterrupted)) for _ in range(3)]
    worker = Worker(data)
    seen = ids(ours(worker.shard))
    for _ in range(2):
        running = iter(ours(worker.shard))
        seen += ids(islice(running, 3))
        worker = Worker(data, worker.saved())
    worker = Worker(data, worker.saved())  # A checkpoint before the first batch changes nothing.
    assert seen + ids(ours(worker.shard)) + ids(ours(worker.shard)) == epochs[0] + epochs[1] + epochs[2]


@pytest.mark.parametrize(("steps", "left"), [(12, 4), slow(13, 0)])
def test_a_batch_that_is_on_its_way_to_the_device_is_unseen(cluster, monkeypatch, steps, left):
    monkeypatch.setattr(batches, "resolve_device", lambda device: torch.device("meta"))
    monkeypatch.setattr(batches, "prefetch_to_device", lambda on_cpu, device: one_ahead(on_cpu))
    before, after = around_a_failure(samples(), steps=steps)
    assert len(after) == left
    assert sorted(before + after) == ALL


@pytest.mark.release
def test_bad_samples_do_not_shift_the_rows_around_them(cluster):
    data = samples(lambda i: None if i % 7 == 3 else {"id": i}, max_errors=ROWS)
    before, after = around_a_failure(data)
    assert sorted(before + after) == [i for i in ALL if i % 7 != 3]


def mapper(function):
    return rts.BatchMapper(function, batch_size=5)


def with_own_columns(batch):
    assert list(batch) == ["id", "x"]
    return {"id": batch["id"].astype("int32"), "x": batch["x"] + np.random.random(len(batch["x"]))}


@pytest.mark.parametrize(
    ("data", "options"),
    [
        slow(samples, {"preprocessor": mapper(with_own_columns)}),
        slow(
            samples, {"preprocessor": mapper(lambda batch: {"id": batch["id"]}), "transform_batch_size": 30}
        ),
        slow(samples, {"preprocessor": Concatenator(["id"], "id")}),
        slow(samples, {"randomize_block_order": True}),
        slow(lambda: samples(preserve_order=False), {}),
        slow(lambda: samples().select_columns(["id"]), {}),
    ],
)
def test_stages_that_keep_the_rows_go_on_too(cluster, data, options):
    before, after = around_a_failure(data(), **options)
    assert sorted(before + after) == ALL


def reverse(batch):
    return {name: values[::-1] for name, values in batch.items()}


@pytest.mark.parametrize(
    ("data", "options", "reason"),
    [
        (samples, {"preprocessor": mapper(reverse)}, "could not be traced"),
        slow(lambda: samples().map_batches(reverse), {}, "MapBatches(reverse) follows the read"),
        slow(samples, {"global_shuffle": True}, "global_shuffle is on"),
        slow(samples, {"use_stream_api": False}, "use_stream_api is off"),
        slow(lambda: rts.from_torch(Stream(lambda: ({"id": i} for i in ALL))), {}, "it is a stream"),
        slow(lambda: ray.data.range(ROWS), {}, "not read by from_torch"),
    ],
)
def test_where_rows_cannot_be_told_the_epoch_starts_again_and_says_so(cluster, caplog, data, options, reason):
    _, after = around_a_failure(data(), steps=2, **options)
    assert sorted(after) == ALL
    (line,) = [line for line in caplog.messages if "starts again" in line]
    assert line.startswith("Epoch 0 of 'train' starts again from its first row")
    assert reason in line


@pytest.mark.release
def test_a_loop_that_skips_batches_itself_can_have_the_whole_epoch(cluster, caplog):
    before, after = around_a_failure(samples(), skip_seen_rows=False)
    assert after[: len(before)] == before
    assert sorted(after) == ALL
    assert "starts again" not in caplog.text


@pytest.mark.release
def test_a_look_at_the_schema_and_at_a_batch_leaves_the_rest_of_the_epoch(cluster):
    def consume(shard):
        assert shard.schema().names == ["id", "x"]
        assert len(next(iter(ours(shard)))["id"]) == 8
        return ours(shard)

    before, after = around_a_failure(samples(), consume, preprocessor=mapper(with_own_columns))
    assert sorted(before + after) == ALL


@pytest.mark.release
def test_a_materialized_shard_has_no_hidden_column(cluster):
    rows = Worker(samples(shuffle=False)).shard.materialize().take_all()
    assert sorted(rows, key=lambda row: row["id"]) == [{"id": i, "x": i} for i in ALL]


def stored(version):
    return read_run_record(Folder.at(SAMPLES / f"run-record-v{version}"))["datasets"]["train"]


def test_a_record_of_version_1_starts_its_epoch_again(cluster, caplog):
    assert ids(ours(Worker(samples(), stored(1)).shard)) == ids(ours(samples(epoch=1)))
    assert "Epoch 1 of 'train' starts again" in caplog.text


def test_a_record_of_version_2_goes_on_from_its_rows(cluster, caplog):
    epoch = ids(ours(samples(epoch=1)))
    assert ids(ours(Worker(samples(), stored(2)).shard)) == epoch[20:50] + epoch[70:]
    # Its loop showed no training, so the log has to warn one that skips batches.
    assert "goes on without the 40 rows" in caplog.text
    assert "skip_seen_rows=False" in caplog.text


@pytest.mark.parametrize("change", [{"rows": 90}, slow({"seed": 8}), slow({"shuffle": False})])
def test_rows_of_another_order_are_not_left_out(cluster, caplog, change):
    after = ids(ours(Worker(samples(**change), stored(2)).shard))
    assert sorted(after) == ALL[: change.get("rows")]
    assert "has changed" in caplog.text


@pytest.mark.release
def test_a_dataset_that_lists_its_samples_in_another_order_starts_again(cluster, caplog):
    def listed(names):
        return rts.from_torch(Subset(Calls(ROWS, lambda i: {"id": i}), names))

    worker = Worker(listed(ALL))
    running = iter(ours(worker.shard))
    next(running)
    next(running)
    assert ids(ours(Worker(listed(ALL[::-1]), worker.saved()).shard)) == ALL[::-1]
    assert "its list dataset.indices has changed" in caplog.text
