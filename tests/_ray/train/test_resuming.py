"""Runs that lose a worker or their driver in epoch 1."""

import json
import os
import tempfile
from itertools import islice
from pathlib import Path

import pytest
import ray
from ray.train import Checkpoint, DataConfig, FailureConfig, RunConfig, ScalingConfig

import ray_torchsource as rts
from ray_torchsource._ray import compat
from ray_torchsource._ray.train.resuming import DataPositions
from tests._ray.read.datasets import first_time

ROWS = 240


def make_loop(folder, *, by_row_ids):
    """It skips the batches that it has trained on, unless Ray's data checkpoint leaves them out."""

    def loop():
        import ray.train.collective

        rank, last = ray.train.get_context().get_world_rank(), ray.train.get_checkpoint()
        state = json.loads(Path(last.path, "state.json").read_text()) if last else {"epoch": 0, "step": 0}
        shard = ray.train.get_dataset_shard(
            "train", **{"state_dict": state.get("data")} if by_row_ids else {}
        )
        for epoch in range(state["epoch"], 2):
            done = state["step"] if epoch == state["epoch"] and not by_row_ids else 0
            for step, batch in islice(enumerate(rts.iter_torch_batches(shard, batch_size=20), 1), done, None):
                with open(folder / f"seen-{epoch}-{rank}", "a") as log:
                    print(*batch["id"].tolist(), file=log)
                if (epoch, step) == (1, 3) and not last:
                    now = {"epoch": epoch, "step": step, "data": shard.state_dict() if by_row_ids else None}
                    with tempfile.TemporaryDirectory() as staged:
                        Path(staged, "state.json").write_text(json.dumps(now))
                        ray.train.report({}, checkpoint=Checkpoint.from_directory(staged))
                    ray.train.get_all_reported_checkpoints()
                    ray.train.collective.barrier()
                    first_time(folder / "died")
                    os._exit(1)

    return loop


def fit(folder, *, failures, workers=1, cpus=1, config=None):
    return rts.TorchTrainer(
        make_loop(folder, by_row_ids=config is not None),
        datasets={"train": rts.from_torch(lambda: [{"id": i} for i in range(ROWS)], shuffle=True)},
        dataset_config=config,
        scaling_config=ScalingConfig(num_workers=workers, resources_per_worker={"CPU": cpus}),
        run_config=RunConfig("run", str(folder), failure_config=FailureConfig(max_failures=failures)),
    ).fit()


def assert_both_epochs_are_whole(folder):
    first, second = (
        [int(n) for log in sorted(folder.glob(f"seen-{epoch}-*")) for n in log.read_text().split()]
        for epoch in range(2)
    )
    assert (folder / "died").exists()
    assert sorted(first) == sorted(second) == list(range(ROWS))
    assert first != second


def test_a_restart_reads_the_epoch_and_the_order_that_the_checkpoint_names(cluster, tmp_path, monkeypatch):
    def unseeded():
        return rts.from_torch(range(ROWS), shuffle=True)

    def start(data, checkpoint):
        positions, hooks = DataPositions({"train": data}, has_preprocessor=False), []
        monkeypatch.setattr(compat, "watch_train_worker", lambda *given: hooks.extend(given))
        monkeypatch.setattr(ray.train, "get_checkpoint", lambda: checkpoint)
        positions.around(lambda: None)()
        return positions.before(lambda datasets: datasets["train"])({"train": data}), *hooks

    data, on_report, after_pass = start(unseeded(), None)
    first = data.take_all()
    after_pass("train")
    on_report(checkpoint := Checkpoint.from_directory(tmp_path))
    assert start(unseeded(), checkpoint)[0].take_all() == data.take_all() != first


@pytest.mark.release
def test_the_epoch_goes_on_after_a_worker_that_holds_every_cpu_dies(cluster, tmp_path):
    fit(tmp_path, failures=1, cpus=4)
    assert_both_epochs_are_whole(tmp_path)


@pytest.mark.release
@pytest.mark.parametrize("workers", [1, 2])
def test_a_new_driver_goes_on_in_the_order_of_an_unseeded_read(cluster, tmp_path, workers):
    with pytest.raises(ray.train.TrainingFailedError):
        fit(tmp_path, failures=0, workers=workers)
    fit(tmp_path, failures=0, workers=workers)
    assert_both_epochs_are_whole(tmp_path)


@pytest.mark.release
@pytest.mark.skipif(not hasattr(ray.train, "DatasetCheckpointConfig"), reason="needs Ray 2.61")
def test_rays_data_checkpoints_leave_out_the_rows_that_were_seen(cluster, tmp_path):
    by_id = {"train": ray.train.DatasetCheckpointConfig(id_column="id")}
    fit(tmp_path, failures=1, workers=2, config=DataConfig(dataset_checkpoint_configs=by_id))
    assert_both_epochs_are_whole(tmp_path)
