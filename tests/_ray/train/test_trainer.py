"""One run with two workers, in which each dataset shows one field of DatasetConfig."""

import json
import logging
import uuid
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import numpy as np
import pytest
import ray
import torch
from ray.train import Checkpoint, CheckpointConfig, RunConfig, ScalingConfig
from torch import nn

from ray_torchsource import (
    BatchMapper,
    Chain,
    DatasetConfig,
    Preprocessor,
    TorchCheckpoint,
    TorchTrainer,
    from_torch,
)
from ray_torchsource._ray.checkpoint.files import Folder
from ray_torchsource._ray.checkpoint.layout import read_run_record
from tests._loader.data import assert_each_sample_once_per_epoch, two_epochs
from tests._ray.checkpoint import trusted

WINDOW_BLOCKS = 40


def preprocessor(marks):
    class Centre(Preprocessor):
        fits = 0

        def _fit(self, ds):
            self.fits += 1
            self.mean = float(np.mean([row["id"] for row in ds.take_all()]))
            return self

        def _transform_numpy(self, batch):
            return {**batch, "x": batch["id"] - self.mean}

    def stamp(batch):
        rows, call = len(batch["id"]), uuid.uuid4().hex
        if "mark" in batch:
            (marks / f"{batch['mark'][0]}-{call}").touch()
        return {**batch, "rows": np.full(rows, rows), "call": [call] * rows}

    return Chain(BatchMapper(stamp, batch_size=3), Centre())


def numbers(rows, blocks=1):
    ds = ray.data.range(rows, override_num_blocks=blocks)
    ds.context.execution_options.preserve_order = True
    return ds


def megabytes(mark):
    def widen(batch):
        return {**batch, "mark": [mark], "load": np.zeros((1, 2**20), np.uint8)}

    return numbers(WINDOW_BLOCKS, WINDOW_BLOCKS).map_batches(widen)


def make_loop(folder, names):
    def epoch(name):
        batches = list(ray.train.get_dataset_shard(name).iter_batches(batch_size=1000))
        return {key: np.concatenate([batch[key] for batch in batches]).tolist() for key in batches[0]}

    def read_ahead():
        """How many blocks a windowed stream made, for one taken, while a free stream made them all."""
        bounded = iter(
            ray.train.get_dataset_shard("windowed").iter_batches(batch_size=None, prefetch_batches=0)
        )
        first = next(bounded)
        for _ in ray.train.get_dataset_shard("free").iter_batches(batch_size=None):
            pass
        made = len(list((folder / "marks").glob("windowed-*")))
        return {"made": made, "rows": sum(len(batch["id"]) for batch in [first, *bounded])}

    def loop():
        rank = ray.train.get_context().get_world_rank()
        seen = {name: [epoch(name), epoch(name)] for name in names}
        seen["loader"] = two_epochs()
        model = ray.train.torch.prepare_model(nn.Linear(1, 1, bias=False))
        nn.init.constant_(model.module.weight, 1)
        (plain := folder / f"plain{rank}").mkdir()
        torch.save(model.state_dict(), plain / "model.pt")
        running = iter(ray.train.get_dataset_shard("resumable").iter_batches(batch_size=5))
        seen["before the checkpoint"] = []
        for _ in range(rank + 1):
            seen["before the checkpoint"] += next(running)["id"].tolist()
            model.module(torch.ones(1)).backward()
        ray.train.report({"epoch": 1}, checkpoint=Checkpoint.from_directory(plain) if rank == 0 else None)
        nn.init.constant_(model.module.weight, 2)
        ray.train.report({"epoch": 2}, checkpoint=TorchCheckpoint.from_model(model))
        if rank == 0:
            seen["window"] = read_ahead()
        (folder / f"seen{rank}.json").write_text(json.dumps(seen))

    return loop


@pytest.fixture(scope="module")
def run(_ray, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "marks").mkdir()
    datasets = {
        "train": numbers(21, 3),
        "valid": numbers(10),
        "raw": numbers(10),
        "kept": numbers(10),
        "shuffled": numbers(100, 2),
        "blocks": numbers(60, 20),
        "torch": from_torch(lambda: [{"id": i} for i in range(50)], shuffle=True, seed=1),
    }
    configs = {
        "train": DatasetConfig(required=True),
        "*": DatasetConfig(transform_batch_size=5),
        "raw": DatasetConfig(transform=False),
        "kept": DatasetConfig(use_stream_api=False),
        "shuffled": DatasetConfig(global_shuffle=True),
        "blocks": DatasetConfig(randomize_block_order=True, use_stream_api=False),
        "resumable": DatasetConfig(split=True),
        "windowed": DatasetConfig(stream_window_size=2 * 2**20),
    }
    partly_read = {
        "windowed": megabytes("windowed"),
        "free": megabytes("free"),
        "resumable": from_torch(lambda: [{"id": i} for i in range(50)]),
    }
    trainer = TorchTrainer(
        make_loop(folder, list(datasets)),
        datasets=datasets | partly_read,
        preprocessor=preprocessor(folder / "marks"),
        dataset_config=configs,
        # Between them the workers ask for every CPU.
        scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 2}),
        run_config=RunConfig(storage_path=str(folder), checkpoint_config=CheckpointConfig(num_to_keep=2)),
    )
    log, logger = BufferingHandler(100), logging.getLogger("ray_torchsource")
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    try:
        with pytest.warns(UserWarning, match="No batch size") as warned:
            result = trainer.fit()
    finally:
        logger.removeHandler(log)
        logger.setLevel(logging.NOTSET)
    return SimpleNamespace(
        result=result,
        preprocessor=trainer.preprocessor,
        workers=[json.loads((folder / f"seen{rank}.json").read_text()) for rank in range(2)],
        warnings=[str(warning.message) for warning in warned if "No batch size" in str(warning.message)],
        log=[record.getMessage() for record in log.buffer],
    )


def test_split_gives_equal_shares_and_says_that_it_can_drop_rows(run):
    for epoch in range(2):
        first, second = (worker["train"][epoch]["id"] for worker in run.workers)
        assert len(first) == len(second) == 10
        assert len({*first, *second}) == 20
    assert any(
        "'train', 'resumable', which can drop fewer rows than there are workers" in line for line in run.log
    )


def test_without_split_each_worker_gets_every_row_in_order(run):
    assert [worker["valid"][0]["id"] for worker in run.workers] == [list(range(10))] * 2


def test_the_preprocessor_is_fitted_once_on_the_fit_dataset(run):
    assert run.preprocessor.preprocessors[1].fits == 1
    assert run.workers[0]["valid"][0]["x"] == list(range(-10, 0))


def test_setup_dataloader_finds_the_ranks_of_ray_train(run):
    assert_each_sample_once_per_epoch([worker["loader"] for worker in run.workers])


def test_a_checkpoint_records_each_datasets_epoch(run):
    record = read_run_record(Folder.at(run.result.checkpoint.path))
    assert record["datasets"]["torch"]["seeds"] == [1]
    for name, expected in {"torch": [(2, [])] * 2, "train": [(2, [])], "windowed": [(0, [])] * 2}.items():
        assert [(at["epoch"], at["seen"]) for at in record["datasets"][name]["positions"]] == expected


def test_one_workers_checkpoint_records_the_rows_that_all_were_handed(run):
    (checkpoint, _), _ = run.result.best_checkpoints
    (position,) = read_run_record(Folder.at(checkpoint.path))["datasets"]["resumable"]["positions"]
    recorded = [row for start, stop in position["seen"] for row in range(start, stop)]
    assert len(recorded) == 15
    assert recorded == sorted(row for worker in run.workers for row in worker["before the checkpoint"])


def test_rays_own_data_config_decides_what_is_split_and_keeps_the_order(cluster):
    datasets = {"train": numbers(4), "valid": numbers(4)}
    trainer = TorchTrainer(print, datasets=datasets, dataset_config=ray.train.DataConfig(["valid"]))
    assert {name: config.split for name, config in trainer._configs.items()} == {
        "train": False,
        "valid": True,
    }
    (shards,) = trainer.data_config.configure({"train": datasets["train"]}, 1, None, None)
    assert shards["train"].get_context().execution_options.preserve_order


def test_transform_off_leaves_a_dataset_alone(run):
    assert run.workers[1]["raw"][0] == {"id": list(range(10))}


def test_transform_batch_size_wins_over_the_preprocessors_own(run):
    assert run.workers[0]["valid"][0]["rows"] == [5] * 10
    assert run.workers[0]["kept"][0]["rows"] == [3] * 9 + [1]
    (warning,) = run.warnings
    assert "for Centre, so" in warning


def test_a_stream_is_transformed_each_epoch_and_a_kept_dataset_once(run):
    streamed, kept = ([epoch["call"] for w in run.workers for epoch in w[name]] for name in ("valid", "kept"))
    assert not set(streamed[0]) & set(streamed[1])
    assert kept == [kept[0]] * 4


def test_stream_window_size_bounds_the_read_ahead(run):
    window = run.workers[0]["window"]
    assert window["made"] < WINDOW_BLOCKS / 2
    assert window["rows"] == WINDOW_BLOCKS


def test_global_shuffle_mixes_rows_across_blocks_anew_each_epoch(run):
    first, second = (epoch["id"] for epoch in run.workers[0]["shuffled"])
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second
    assert {row // 50 for row in first[:50]} == {0, 1}


def test_randomize_block_order_moves_whole_blocks_anew_each_epoch(run):
    first, second = (np.reshape(epoch["id"], (20, 3)).tolist() for epoch in run.workers[0]["blocks"])
    assert sorted(first) == sorted(second) == np.arange(60).reshape(20, 3).tolist()
    assert sorted(first) != first != second


def test_a_shuffled_read_moves_on_each_epoch_and_keeps_its_order(run):
    first, second = ([epoch["id"] for epoch in worker["torch"]] for worker in run.workers)
    assert first == second
    assert first[0] != first[1]
    assert sorted(first[1]) == list(range(50))


def test_every_checkpoint_of_the_run_holds_the_fitted_preprocessor(run, tmp_path):
    (plain, _), (whole, _) = run.result.best_checkpoints
    copied = trusted(run.result.checkpoint.to_uri(tmp_path))
    assert plain.get_model(nn.Linear(1, 1, bias=False)).weight.item() == 1
    assert whole.get_model().weight.item() == copied.get_model().weight.item() == 2
    for checkpoint in (plain, whole, copied):
        assert checkpoint.get_preprocessor().transform_batch({"id": np.array([12])})["x"].tolist() == [2]


@pytest.mark.release
def test_fit_and_split_can_move_to_another_dataset_and_checkpoints_to_s3(cluster, s3, tmp_path):
    def loop():
        rows = {name: len(list(ray.train.get_dataset_shard(name).iter_rows())) for name in ("train", "other")}
        ray.train.report(
            rows,
            checkpoint=TorchCheckpoint.from_model(nn.Linear(7, 1)),
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
        )

    result = TorchTrainer(
        loop,
        datasets={"train": numbers(10), "other": numbers(4, 2)},
        preprocessor=Chain(preprocessor(tmp_path), transform_batch_size=8),
        dataset_config={
            "train": DatasetConfig(fit=False, split=False),
            "other": DatasetConfig(fit=True, split=True, use_stream_api=False),
        },
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(name="run", storage_path=s3.uri("training")),
    ).fit()
    assert result.metrics == {"train": 10, "other": 2}
    assert result.checkpoint.get_model().in_features == 7
    assert result.checkpoint.get_preprocessor().transform_batch({"id": np.array([2])})["x"].tolist() == [0.5]


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        (
            {"test": DatasetConfig(required=True)},
            r"'test' is required, but datasets has only \['train', 'valid'\]",
        ),
        ({"valid": DatasetConfig(fit=True)}, r"fit is on for \['train', 'valid'\]"),
        ({"train": DatasetConfig(fit=False)}, "has not been fitted, and none of the datasets"),
        ({"train": DatasetConfig(transform=False)}, "'train' has fit on and transform off"),
        ({"train": {"split": False}}, "must map names to DatasetConfig"),
    ],
)
def test_a_configuration_that_cannot_work_is_refused_before_training(cluster, tmp_path, configs, message):
    datasets = {"train": numbers(1), "valid": numbers(1)}
    with pytest.raises((TypeError, ValueError), match=message):
        TorchTrainer(print, datasets=datasets, preprocessor=preprocessor(tmp_path), dataset_config=configs)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DatasetConfig(split="no"), "split must be True or False"),
        (lambda: DatasetConfig(transform_batch_size=0), "transform_batch_size must be 1 or more"),
        (lambda: DatasetConfig(stream_window_size=0.25), "stream_window_size must be a whole number"),
        (lambda: DatasetConfig(stream_window_size=1e9, use_stream_api=False), "Remove one of the two"),
        (lambda: TorchTrainer(print, datasets={"train": [1]}), r"datasets\['train'\] must be .* from_torch"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.release
def test_the_example_learns_real_digits(cluster, tmp_path):
    from examples.train_and_score import train_and_score

    assert train_and_score(str(tmp_path)) > 0.85
