"""Runs of Ray Train that lose a worker or their driver in mid-epoch."""

import json
import os
import tempfile
from itertools import islice
from pathlib import Path

import pytest
import ray
import torch
from ray.train import Checkpoint, DataConfig, FailureConfig, RunConfig, ScalingConfig

import ray_torchsource as rts

ROWS = 400
EPOCHS = 2


def make_loop(folder, deaths, *, consumer, by_row_ids, looks, skips):
    """At each (epoch, step) of `deaths` it reports a checkpoint, takes one more batch, and dies.

    Steps count from the start of the attempt, unless it `skips` those that the checkpoint had trained.
    A row is logged as trained once a checkpoint holds its step.
    """

    def batches_of(shard):
        if consumer == "ours":
            return rts.iter_torch_batches(shard, batch_size=20)
        return getattr(shard, consumer)(batch_size=20, prefetch_batches=3)

    def report(state, rank):
        with tempfile.TemporaryDirectory() as staged:
            Path(staged, "state.json").write_text(json.dumps(state))
            ray.train.report({}, checkpoint=Checkpoint.from_directory(staged) if rank == 0 else None)
        ray.train.get_all_reported_checkpoints()

    def loop():
        import ray.train.collective

        rank, last = ray.train.get_context().get_world_rank(), ray.train.get_checkpoint()
        state = json.loads(Path(last.path, "state.json").read_text()) if last else {"epoch": 0, "deaths": 0}
        options = {"state_dict": state.get("data")} if by_row_ids else {}
        shard = ray.train.get_dataset_shard("train", **options)
        if looks:
            assert shard.schema().names == list(next(iter(batches_of(shard)))) == ["id", "x"]
        for epoch in range(state["epoch"], EPOCHS):
            trained = []
            batches = iter(batches_of(shard))
            done = state.get("step", 0) if skips and epoch == state["epoch"] else 0
            for step, batch in islice(enumerate(batches, 1), done, None):
                if skips:
                    (torch.ones(1, requires_grad=True) * batch["x"]).sum().backward()
                assert list(batch) == ["id", "x"]
                trained += batch["id"].tolist()
                if (epoch, step) in deaths[state["deaths"] :][:1]:
                    data = shard.state_dict() if by_row_ids else None
                    report({"epoch": epoch, "step": step, "deaths": state["deaths"] + 1, "data": data}, rank)
                    log(epoch, rank, trained)
                    next(batches, None)
                    ray.train.collective.barrier()
                    os._exit(1)
            log(epoch, rank, trained)
        (folder / "deaths").write_text(str(state["deaths"]))

    def log(epoch, rank, rows):
        with open(folder / f"trained-{epoch}-{rank}", "a") as file:
            print(*rows, file=file)

    return loop


def fit(
    folder, deaths, *, failures=None, workers=1, cpus=1, consumer="ours", shuffle=True, looks=False, **options
):
    skips = options.pop("skips", False)
    failure_config = FailureConfig(max_failures=len(deaths) if failures is None else failures)
    by_row_ids = bool(getattr(options.get("dataset_config"), "dataset_checkpoint_configs", None))
    data = rts.from_torch(lambda: [{"id": i, "x": float(i)} for i in range(ROWS)], shuffle=shuffle)
    rts.TorchTrainer(
        make_loop(folder, deaths, consumer=consumer, by_row_ids=by_row_ids, looks=looks, skips=skips),
        datasets={"train": data},
        scaling_config=ScalingConfig(num_workers=workers, resources_per_worker={"CPU": cpus}),
        run_config=RunConfig("run", str(folder), failure_config=failure_config),
        **options,
    ).fit()
    assert int((folder / "deaths").read_text()) == len(deaths)


def trained(folder, epoch, rank="*"):
    logs = sorted(folder.glob(f"trained-{epoch}-{rank}"))
    return [int(number) for log in logs for number in log.read_text().split()]


def assert_each_row_once_per_epoch(folder, rank="*"):
    for epoch in range(EPOCHS):
        assert sorted(trained(folder, epoch, rank)) == list(range(ROWS))


def centre():
    class Centre(rts.Preprocessor):
        def _fit(self, ds):
            self.mean = sum(row["x"] for row in ds.take_all()) / ROWS
            return self

        def _transform_numpy(self, batch):
            return {"id": batch["id"], "x": batch["x"] - self.mean}

    return Centre(transform_batch_size=16)


@pytest.mark.release
@pytest.mark.parametrize("looks", [False, True])
def test_two_workers_train_each_row_once_through_a_failure(cluster, tmp_path, looks):
    fit(tmp_path, [(1, 3)], workers=2, preprocessor=centre(), looks=looks)
    assert_each_row_once_per_epoch(tmp_path)
    assert trained(tmp_path, 0) != trained(tmp_path, 1)


@pytest.mark.release
@pytest.mark.parametrize(
    "options",
    [
        {"workers": 2, "consumer": "iter_torch_batches"},
        {"workers": 1, "consumer": "iter_batches", "shuffle": False, "cpus": 4},
    ],
)
def test_two_failures_in_one_epoch(cluster, tmp_path, options):
    fit(tmp_path, [(0, 3), (0, 4)], **options)
    assert_each_row_once_per_epoch(tmp_path)


@pytest.mark.release
def test_two_workers_that_skip_batches_themselves_train_each_row_once(cluster, tmp_path):
    fit(tmp_path, [(1, 7)], workers=2, preprocessor=centre(), skips=True)
    assert_each_row_once_per_epoch(tmp_path)


@pytest.mark.release
def test_a_checkpoint_at_an_epochs_last_batch_leaves_nothing_of_it(cluster, tmp_path):
    fit(tmp_path, [(0, 10)], workers=2, preprocessor=centre())
    assert_each_row_once_per_epoch(tmp_path)


@pytest.mark.release
def test_without_a_split_each_worker_goes_on_from_its_own_rows(cluster, tmp_path):
    fit(tmp_path, [(1, 3)], workers=2, dataset_config={"train": rts.DatasetConfig(split=False)})
    for rank in range(2):
        assert_each_row_once_per_epoch(tmp_path, rank)


@pytest.mark.release
@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 1)])
def test_a_new_driver_goes_on_with_an_unseeded_read_on_any_workers(cluster, tmp_path, before, after):
    with pytest.raises(ray.train.TrainingFailedError):
        fit(tmp_path, [(1, 3)], failures=0, workers=before)
    fit(tmp_path, [(1, 3)], failures=0, workers=after)
    assert_each_row_once_per_epoch(tmp_path)


@pytest.mark.release
def test_a_data_config_that_deals_rows_itself_gets_no_hidden_column(cluster, tmp_path):
    class Dealing(DataConfig):
        def configure(self, datasets, *args, **kwargs):
            assert list(datasets["train"].take(1)[0]) == ["id", "x"]
            return super().configure(datasets, *args, **kwargs)

    fit(tmp_path, [(0, 3)], dataset_config=Dealing())
    assert sorted(trained(tmp_path, 0)[60:]) == list(range(ROWS))


@pytest.mark.release
@pytest.mark.skipif(not hasattr(ray.train, "DatasetCheckpointConfig"), reason="needs Ray 2.61")
def test_rays_data_checkpoints_leave_out_the_rows_that_were_seen(cluster, tmp_path):
    by_id = {"train": ray.train.DatasetCheckpointConfig(id_column="id")}
    fit(tmp_path, [(1, 3)], workers=2, dataset_config=DataConfig(dataset_checkpoint_configs=by_id))
    assert_each_row_once_per_epoch(tmp_path)
