"""What real models return, and what predictors of one's own do."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from ray.data.util.data_batch_conversion import BatchFormat

import ray_torchsource as rts
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._ray.predict.blocks import BlockPredictor, Scoring
from tests._ray.predict.models import Calling, Witness


def scored(model, rows, batch_size):
    table = pa.table({"x": np.arange(rows, dtype="float32")})
    scores, _ = BlockPredictor(rts.TorchPredictor(model), Scoring(batch_size))(iter([table]), Stopwatch())
    return {name: [np.asarray(v).tolist() for v in scores[name].to_pylist()] for name in scores.column_names}


@pytest.mark.filterwarnings("ignore:The output")
@pytest.mark.parametrize(("rows", "batch_size"), [(5, 4), (1, 4), (2, 1)])
def test_a_squeeze_keeps_a_last_batch_of_one_row(rows, batch_size):
    def heads(x):
        return {"one": x[:, None].squeeze(), "three": x[:, None].expand(-1, 3).squeeze(), "loss": x.sum()}

    numbers = list(range(rows))
    assert scored(Calling(heads), rows, batch_size) == {"one": numbers, "three": [[n] * 3 for n in numbers]}
    assert scored(Calling(lambda x: x[:, None].squeeze()), rows, batch_size) == {"predictions": numbers}


def test_a_causal_language_model_gives_its_logits_and_one_line_about_its_cache(caplog):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1)).eval()
    ids = torch.arange(6).reshape(2, 3)
    answers = [rts.TorchPredictor(model).predict({"input_ids": ids}) for _ in range(2)]
    assert list(answers[0]) == ["logits"]
    np.testing.assert_allclose(answers[0]["logits"], model(ids).logits.detach(), atol=1e-6)
    assert caplog.text.count("Cache, which cannot become a column, so it is left out") == 1


def test_stop_iteration_from_a_model_is_an_error():
    with pytest.raises(RuntimeError, match="StopIteration"):
        scored(Calling(lambda x: next(iter([])) if 5 in x else x), 10, 2)


class Hundredfold(rts.Predictor):
    @classmethod
    def from_checkpoint(cls, checkpoint):
        return cls(rts.BatchMapper(lambda batch: {"x": batch["id"] * 100}, BatchFormat.NUMPY))

    @classmethod
    def preferred_batch_format(cls):
        return BatchFormat.NUMPY

    def _predict_numpy(self, data):
        return {"y": data["x"]}

    def _predict_pandas(self, data):
        raise AssertionError


def test_a_predictors_own_preprocessor_runs_on_ray_as_it_does_here(cluster):
    assert Hundredfold.from_checkpoint(None).predict({"id": np.arange(3)})["y"].tolist() == [0, 100, 200]
    scores = rts.BatchPredictor(None, Hundredfold).predict(ray.data.range(3), feature_columns=["x"])
    assert sorted(row["y"] for row in scores.take_all()) == [0, 100, 200]


def stages_of(scores, folder):
    scores.write_parquet(str(folder))
    return [line for line in scores.stats().splitlines() if line.startswith("Operator ")]


def test_by_default_one_task_reads_scores_and_writes_and_each_worker_builds_once(cluster, tmp_path):
    def build():
        with open(tmp_path / "builds", "a") as log:
            print(os.getpid(), file=log)
        return Witness()

    predictor = rts.BatchPredictor(rts.TorchCheckpoint.from_model(build))
    (stage,) = stages_of(predictor.predict(rts.from_torch(range(400))), tmp_path / "out")
    assert "ReadTorch->MapBatches(Predict, batch_size=256)->Write" in stage
    builders = (tmp_path / "builds").read_text().split()
    assert len(builders) == len(set(builders))


def test_a_new_pass_scores_with_the_models_files_as_they_are_then(cluster, tmp_path):
    def build():
        factor = int((tmp_path / "factor").read_text())
        return Calling(lambda x: x * factor)

    scores = rts.BatchPredictor(rts.TorchCheckpoint.from_model(build)).predict(rts.from_torch(range(400)))
    for factor in 2, 3:
        (tmp_path / "factor").write_text(str(factor))
        rows = scores.materialize().take_all()
        assert [row["predictions"] for row in rows] == [factor * number for number in range(400)]


def test_a_write_behind_scoring_gets_short_tasks_since_it_holds_all_of_each(cluster, tmp_path):
    predictor = rts.BatchPredictor(rts.TorchCheckpoint.from_model(torch.nn.Identity()))
    data = rts.from_torch(range(40_000))
    predictor.predict(data, batch_size=4096).write_parquet(tmp_path)
    files = [pq.read_table(file)["predictions"].to_pylist() for file in sorted(tmp_path.iterdir())]
    assert max(map(len, files)) <= 4096 and np.concatenate(files).tolist() == list(range(40_000))
    assert "ReadTorch: 8 tasks" in data.materialize().stats()


def test_one_scoring_worker_leaves_the_read_in_tasks_of_its_own(cluster, tmp_path):
    predictor = rts.BatchPredictor(rts.TorchCheckpoint.from_model(Witness()))
    stages = stages_of(predictor.predict(rts.from_torch(range(400)), max_scoring_workers=1), tmp_path)
    assert "ReadTorch: 8 tasks" in stages[0]


@pytest.mark.release
@pytest.mark.parametrize("least", [None, 1], ids=["tasks", "actors"])
def test_a_model_that_ends_its_process_fails_the_job_and_names_the_batch_sizes(cluster, least):
    model = Calling(lambda x: os._exit(1) if 33 in x else x)
    checkpoint = rts.TorchCheckpoint.from_model(
        model, preprocessor=rts.BatchMapper(lambda batch: batch, batch_size=2)
    )
    scores = rts.BatchPredictor(checkpoint).predict(
        ray.data.range(60, override_num_blocks=1), batch_size=4, min_scoring_workers=least
    )
    with pytest.raises(
        RuntimeError, match=r"Predict, batch_size=4, preprocess_batch_size=2.* ended its process"
    ):
        scores.take_all()
