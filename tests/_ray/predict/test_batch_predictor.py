import os
import time
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import ray.data.preprocessors
import torch

import ray_torchsource as rts
from tests._ray.checkpoint import trusted
from tests._ray.predict.models import Calling, DiesOnce, Witness, add_feature


def ids(*block_sizes):
    ends = np.cumsum(block_sizes)
    blocks = [np.arange(end - size, end) for size, end in zip(block_sizes, ends, strict=True)]
    return ray.data.from_arrow([pa.table({"id": block}) for block in blocks])


def predictor_of(model, preprocessor=None):
    return rts.BatchPredictor.from_checkpoint(
        rts.TorchCheckpoint.from_model(model, preprocessor=preprocessor)
    )


def columns(scores):
    return pd.DataFrame(scores.take_all()).sort_values("id").to_dict("list")


def test_preprocessing_and_scoring_share_one_stage_and_both_sizes_hold(cluster, tmp_path):
    def build():
        with open(tmp_path / "builds", "a") as log:
            print(os.getpid(), file=log)
        return Witness()

    checkpoint = rts.TorchCheckpoint.from_model(
        build, preprocessor=rts.BatchMapper(add_feature, batch_size=5)
    )
    scores = rts.BatchPredictor.from_checkpoint(checkpoint).predict(
        ray.data.range(40, override_num_blocks=2),
        feature_columns=["x"],
        keep_columns=["id", "prepared", "by"],
        batch_size=8,
        preprocess_batch_size=3,
        max_scoring_workers=1,
        dtype=torch.float32,
    )
    assert not (tmp_path / "builds").exists()
    scores = scores.materialize()
    rows = columns(scores)
    assert rows["double"] == [2.0 * (n + 100) for n in range(40)]
    assert rows["prepared"] == ([3] * 18 + [2] * 2) * 2
    assert rows["batch"] == ([8] * 16 + [4] * 4) * 2
    (builder,) = (tmp_path / "builds").read_text().split()
    assert set(rows["pid"]) == set(rows["by"]) == {int(builder)} != {os.getpid()}
    assert set(rows["threads"]) == {1}
    assert " MapBatches(Predict, batch_size=8, preprocess_batch_size=3): 2 tasks" in scores.stats()


def test_a_saved_chain_keeps_its_sizes_and_threads_match_the_cpus(cluster, tmp_path):
    first = rts.BatchMapper(partial(add_feature, name="a"))
    second = rts.BatchMapper(partial(add_feature, name="b"), transform_batch_size=1024)
    rts.TorchCheckpoint.from_model(Witness(), preprocessor=rts.Chain(first, second)).to_uri(tmp_path)
    scores = rts.BatchPredictor.from_checkpoint(trusted(tmp_path)).predict(
        ids(2048),
        feature_columns="x",
        keep_columns=["id", "a", "b"],
        batch_size=512,
        max_scoring_workers=1,
        num_cpus_per_worker=2,
    )
    rows = columns(scores)
    assert rows["id"] == list(range(2048))
    assert [set(rows[name]) for name in ("a", "b", "batch", "threads")] == [{512}, {1024}, {512}, {2}]


@pytest.mark.parametrize("separate", [True, False])
def test_a_gpu_stage_joins_blocks_and_gives_the_same_rows_either_way(cluster, separate):
    checkpoint = rts.TorchCheckpoint.from_model(Witness(), preprocessor=rts.BatchMapper(add_feature))
    checkpoint.get_preprocessor().set_transform_batch_size(16)
    scores = rts.BatchPredictor.from_checkpoint(checkpoint).predict(
        ids(30, 30),
        feature_columns=["x"],
        keep_columns=["id", "prepared", "by"],
        batch_size=32,
        num_gpus_per_worker=1,
        max_scoring_workers=1,
        separate_gpu_stage=separate,
    )
    rows = columns(scores)
    assert rows["double"] == [2 * (n + 100) for n in range(60)]
    assert max(rows["prepared"]) == 16
    assert sorted(rows["batch"]) == [28] * 28 + [32] * 32
    assert set(rows["by"]).isdisjoint(rows["pid"]) == separate


def test_a_killed_actor_loses_and_repeats_no_row(cluster, tmp_path):
    monitor = rts.Monitor()
    data = rts.from_torch(lambda: list(range(60)), index_column="id", override_num_blocks=3)
    predictor_of(DiesOnce(tmp_path / "died", at=33)).predict(
        data,
        feature_columns=["item"],
        keep_columns=["id"],
        batch_size=4,
        max_scoring_workers=1,
        monitor=monitor,
    ).write_parquet(str(tmp_path / "scores"))
    rows = pq.read_table(tmp_path / "scores").sort_by("id").to_pydict()
    assert (tmp_path / "died").exists()
    assert (rows["id"], rows["double"]) == (list(range(60)), list(range(0, 120, 2)))
    report = monitor.report()
    assert report.rows_predicted == 60
    assert report.seconds["model"] > 0


def test_actors_that_ask_for_every_cpu_behind_an_unfused_read_finish(cluster, caplog):
    # Two CPUs for each actor keep the read out of their stage, and halve the processes to start.
    scores = predictor_of(Witness()).predict(
        ray.data.range(40, override_num_blocks=8),
        keep_columns=["id"],
        min_scoring_workers=2,
        max_scoring_workers=2,
        num_cpus_per_worker=2,
    )
    assert "the job's other stages" in caplog.text
    assert columns(scores)["double"] == list(range(0, 80, 2))


def test_a_task_that_is_just_ending_does_not_shrink_the_pool(cluster, caplog, monkeypatch, tmp_path):
    @ray.remote(num_cpus=4)
    def hold_every_cpu():
        (tmp_path / "held").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.01)

    monkeypatch.setattr("ray_torchsource._ray.pools._SETTLING_SECONDS", 30)
    predictor, data, holding = predictor_of(Witness()), ids(8), hold_every_cpu.remote()
    while not (tmp_path / "held").exists() or ray.available_resources().get("CPU"):
        time.sleep(0.01)

    def end_it_once_seen(available=ray.available_resources):
        free = available()
        (tmp_path / "done").touch()
        return free

    monkeypatch.setattr(ray, "available_resources", end_it_once_seen)
    predictor.predict(data, min_scoring_workers=4)
    assert (tmp_path / "done").exists()
    ray.get(holding)
    assert "is lowered" not in caplog.text


@pytest.mark.release
def test_as_many_actors_as_cpus_behind_an_unfused_read_finish(cluster):
    data = ray.data.range(400, override_num_blocks=40).map_batches(lambda batch: batch, batch_size=10)
    scores = predictor_of(Witness()).predict(data, keep_columns=["id"], min_scoring_workers=4)
    assert columns(scores)["double"] == list(range(0, 800, 2))


def test_a_pandas_function_scores_after_a_preprocessor_with_its_own_stage(cluster):
    def total(frame, plus):
        return pd.DataFrame({"total": frame["x"] + plus, "pid": os.getpid()})

    predictor = rts.BatchPredictor.from_pandas_udf(total)
    predictor.set_preprocessor(rts.BatchMapper(add_feature, batch_size=2, num_cpus=0.5))
    scores = predictor.predict(
        ray.data.from_pandas(pd.DataFrame({"id": range(5)})),
        keep_columns=["id", "by"],
        max_scoring_workers=1,
        ray_remote_args={"max_restarts": 0},
        plus=1,
    )
    rows = columns(scores)
    assert rows["total"] == [101, 102, 103, 104, 105]
    assert set(rows["by"]).isdisjoint(rows["pid"])


def test_an_error_on_an_actor_reaches_the_caller_with_its_cause(cluster):
    scores = predictor_of(Calling(lambda x: x[:1])).predict(ids(5), max_scoring_workers=1)
    with pytest.raises(Exception, match="returned 1 rows in 'predictions' for a batch of 5"):
        scores.take_all()


@pytest.mark.release
def test_a_model_that_cannot_be_built_fails_the_job_with_its_cause(cluster):
    checkpoint = rts.TorchCheckpoint.from_state_dict(torch.nn.Linear(1, 1).state_dict())
    with pytest.raises(Exception, match="holds only weights"):
        rts.BatchPredictor.from_checkpoint(checkpoint).predict(ids(5), max_scoring_workers=1).take_all()


@pytest.mark.release
def test_without_restarts_a_killed_actor_fails_the_job_and_names_the_batch_size(cluster, tmp_path):
    scores = predictor_of(DiesOnce(tmp_path / "died", at=0)).predict(
        ids(5), batch_size=4, max_scoring_workers=1, ray_remote_args={"max_restarts": 0}
    )
    with pytest.raises(ray.exceptions.RayActorError, match="Predict, batch_size=4"):
        scores.take_all()


def test_set_preprocessor_leaves_the_checkpoint_alone():
    mapper = rts.BatchMapper(add_feature)
    checkpoint = rts.TorchCheckpoint.from_model(Witness(), preprocessor=mapper)
    predictor = rts.BatchPredictor.from_checkpoint(checkpoint)
    assert predictor.get_preprocessor() is mapper
    predictor.set_preprocessor(None)
    assert predictor.get_preprocessor() is None
    assert checkpoint.get_preprocessor() is mapper


def test_use_gpu_is_passed_only_where_the_caller_left_it_out():
    checkpoint = rts.TorchCheckpoint.from_model(Witness())

    def sent(gpus, **kwargs):
        return rts.BatchPredictor(checkpoint, **kwargs)._predictor_parts(use_gpu=gpus > 0)[-1]

    assert [sent(1), sent(0), sent(1, use_gpu=False)] == [{"use_gpu": True}, {}, {"use_gpu": False}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"batch_size": 0}, "batch_size must be 1 or more, but got 0"),
        ({"preprocess_batch_size": 0}, "preprocess_batch_size"),
        ({"batchsize": 8}, "unexpected keyword argument 'batchsize'"),
        ({"dtype": "float32"}, "dtype must be a torch.dtype"),
        ({"feature_columns": []}, "feature_columns is empty"),
        ({"feature_columns": ["image"]}, r"feature_columns names \['image'\].*\['id'\]"),
        ({"keep_columns": ["id", "id"]}, "keep_columns names a column twice"),
        ({"keep_columns": 3}, "keep_columns must be a list of column names"),
        ({"min_scoring_workers": 3, "max_scoring_workers": 2}, "max_scoring_workers=2 is below"),
        ({"num_gpus_per_worker": -1}, "num_gpus_per_worker must be"),
        ({"num_gpus_per_worker": 3}, "need 3 GPUs, but the cluster has 2"),
        ({"num_cpus_per_worker": 64}, "No node has the 64 CPUs"),
        ({"monitor": True}, "monitor must be a Monitor"),
    ],
)
def test_a_bad_argument_fails_before_any_actor_starts(cluster, arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        predictor_of(Witness()).predict(ids(3), **arguments)


def test_a_bad_checkpoint_preprocessor_or_dataset_fails_before_any_actor_starts(cluster, tmp_path):
    checkpoint = rts.TorchCheckpoint.from_model(torch.nn.Linear(64, 64))
    with pytest.raises(TypeError, match="from_uri"):
        rts.BatchPredictor.from_checkpoint(str(tmp_path))
    with pytest.raises(TypeError, match="unexpected keyword argument 'collate'"):
        rts.BatchPredictor.from_checkpoint(checkpoint, collate=list)
    with pytest.raises(TypeError, match="subclass of Predictor"):
        rts.BatchPredictor.from_checkpoint(checkpoint, torch.nn.Linear)
    with pytest.raises(TypeError, match="from_torch"):
        rts.BatchPredictor.from_checkpoint(checkpoint).predict([1, 2])
    with pytest.raises(RuntimeError, match="StandardScaler has not been fitted"):
        predictor_of(Witness(), ray.data.preprocessors.StandardScaler(["id"])).predict(ids(3))

    checkpoint.to_uri(tmp_path)
    weights = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(ValueError, match=r"is damaged.*checksum"):
        rts.BatchPredictor.from_checkpoint(trusted(tmp_path)).predict(ids(3))
