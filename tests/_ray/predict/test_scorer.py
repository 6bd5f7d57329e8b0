"""What a scoring actor does with a block, run in this process."""

import datetime
import decimal
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ray_torchsource as rts
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.importing import from_batch
from ray_torchsource._ray.predict.blocks import BlockPredictor, Scoring
from ray_torchsource._ray.predict.calls import on_cpus
from ray_torchsource._ray.preprocess.stages import plan_stages
from tests._ray.predict.models import Calling, Witness, add_feature


def ids(rows):
    return pa.table({"id": np.arange(rows)})


def score(model, block, batch_size=8, *, preprocessor=None, size=None, **options):
    predictor = model if isinstance(model, rts.Predictor) else rts.TorchPredictor(model)
    stages = plan_stages(preprocessor, caller_size=size, fallback_size=batch_size)
    predict = BlockPredictor(predictor, Scoring(batch_size, stages=stages, **options))
    return next(predict(iter([block]), Stopwatch()))


def batch_sizes(rows, size):
    """For each row, the size of the batch that it falls in."""
    return [min(size, rows - row // size * size) for row in range(rows)]


@given(rows=st.integers(1, 40), size=st.integers(1, 50), batch_size=st.integers(1, 50))
def test_neither_batch_size_forces_the_other(rows, size, batch_size):
    options = {"feature_columns": ["x"], "keep_columns": ["id", "prepared"]}
    mapper = rts.BatchMapper(add_feature)
    scores = score(Witness(), ids(rows), batch_size, preprocessor=mapper, size=size, **options).to_pydict()
    assert scores["id"] == list(range(rows))
    assert scores["double"] == [2 * (n + 100) for n in range(rows)]
    assert scores["prepared"] == batch_sizes(rows, size)
    assert scores["batch"] == batch_sizes(rows, batch_size)


def test_kept_columns_follow_the_rows_that_a_preprocessor_keeps():
    odd = rts.BatchMapper(lambda batch: {"id": batch["id"][batch["id"] % 2 == 1]})
    scores = score(Witness(), ids(9), 3, preprocessor=odd, size=1, keep_columns=["id"])
    assert (scores["id"].to_pylist(), scores["double"].to_pylist()) == ([1, 3, 5, 7], [2, 6, 10, 14])
    assert score(Witness(), ids(1), preprocessor=odd) is None


def test_kept_columns_are_not_converted():
    kept = pa.table(
        {
            "big": [2**62 + 1, None, 3],
            "price": [decimal.Decimal("1.10")] * 3,
            "at": pa.array([datetime.datetime(2020, 1, 1)] * 3, pa.timestamp("ns", "Asia/Tokyo")),
            "raw": [b"a\0", b"", None],
            "nested": [{"n": [1, None]}] * 3,
        }
    )
    block = kept.append_column("x", pa.array([1, 2, 3]))
    scores = score(Witness(), block, 2, feature_columns=["x"], keep_columns=kept.column_names)
    assert scores.select(kept.column_names).equals(kept)


def test_outputs_of_different_shapes_become_one_ragged_column():
    model = Calling(lambda x: torch.full((1, int(x) + 1, 4), float(x)))
    rows = to_batch(score(model, ids(2), 1), "numpy")["predictions"]
    assert [row.tolist() for row in rows] == [[[0] * 4], [[1] * 4] * 2]


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_a_mapping_per_row_becomes_ragged_columns(batch_size):
    model = Calling(lambda x: [{"boxes": torch.ones(int(n) // 2, 4), "count": n // 2} for n in x])
    scores = to_batch(score(model, ids(5), batch_size), "numpy")
    assert [row.shape for row in scores["pred_boxes"]] == [(0, 4), (0, 4), (1, 4), (1, 4), (2, 4)]
    assert scores["pred_count"].tolist() == [0, 0, 1, 1, 2]


def test_detections_have_one_type_whatever_their_counts():
    model = Calling(lambda x: [{"boxes": torch.ones(int(n), 4)} for n in x])
    blocks = [pa.table({"count": counts}) for counts in ([0, 0], [2, 2], [1, 3])]
    assert len({str(score(model, block).schema) for block in blocks}) == 1


def test_a_subclass_that_overrides_predict_is_called():
    class Shifted(rts.TorchPredictor):
        def predict(self, data, by=0):
            return {"shifted": super().predict(data)["predictions"] + by}

    scores = score(Shifted(torch.nn.Identity()), ids(3), 2, predict_kwargs={"by": 10})
    assert scores.to_pydict() == {"shifted": [10, 11, 12]}


def test_other_predictors_may_answer_with_a_frame_or_a_reused_array():
    class Reusing(rts.Predictor):
        buffer = np.zeros(2, np.int64)

        def _predict_numpy(self, data):
            return np.negative(data["id"], out=self.buffer)

    assert score(Reusing(), ids(4), 2).to_pydict() == {"predictions": [0, -1, -2, -3]}
    named = rts.Predictor.from_pandas_udf(lambda df: pd.DataFrame({"name": df["id"].map("#{}".format)}))
    scores = score(named, ids(3), 2, keep_columns=["id"])
    assert scores.to_pydict() == {"name": ["#0", "#1", "#2"], "id": [0, 1, 2]}


def test_every_phase_is_timed():
    watch = Stopwatch()
    list(BlockPredictor(rts.TorchPredictor(Witness()), Scoring(2))(iter([ids(3)]), watch))
    assert set(watch.seconds) == {"preprocessing", "conversion", "copies", "model"}


@pytest.mark.parametrize(
    ("fn", "options", "cause"),
    [
        (abs, {"feature_columns": ["image"]}, r"feature_columns names \['image'\].*are \['id'\]"),
        (abs, {"keep_columns": ["label"]}, r"keep_columns names \['label'\].*are \['id'\]"),
        (lambda x: {"id": x}, {"keep_columns": ["id"]}, r"\['id'\], which the model's output has too"),
        (lambda x: x[1:], {}, "returned 7 rows in 'predictions' for a batch of 8"),
        (lambda x: {"a": x, "b": x.repeat(2)}, {}, "returned 16 rows in 'b' for a batch of 8"),
        (lambda x: {f"n{len(x)}": x}, {}, r"\['n8'\] for one batch and \['n2'\]"),
    ],
)
def test_a_wrong_column_or_row_count_is_named(fn, options, cause):
    with pytest.raises(ValueError, match=cause):
        score(Calling(fn), ids(10), **options)


def too_much(library, _):
    return library.empty(2**60, dtype=library.uint8)


@pytest.mark.parametrize("library", [np, torch])
def test_running_out_of_memory_names_the_stage_and_the_argument(library):
    with pytest.raises(MemoryError, match=r"Scoring ran out of memory\. Lower batch_size \(now 8\)"):
        score(rts.Predictor.from_pandas_udf(partial(too_much, library)), ids(3))
    with pytest.raises(MemoryError, match=r"Scoring ran out of memory\. Even a single row"):
        score(Calling(partial(too_much, library)), ids(3))
    with pytest.raises(MemoryError, match="preprocess_batch_size") as caught:
        score(Witness(), ids(3), preprocessor=rts.BatchMapper(partial(too_much, library)))
    assert "Scoring" not in str(caught.value)


def test_a_batch_that_runs_out_of_memory_is_halved_and_that_is_said_once(caplog):
    sizes = []

    def fits_three(x):
        sizes.append(len(x))
        if len(x) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x * 2

    scores = score(Calling(fits_three), ids(36), 12, keep_columns=["id"])
    assert scores.to_pydict() == {"predictions": list(range(0, 72, 2)), "id": list(range(36))}
    assert sizes == [12, 6] + [3] * 12
    assert caplog.text.count("ran out of memory") == 1
    answer = rts.TorchPredictor(Calling(fits_three)).predict(np.arange(7))
    assert answer["predictions"].tolist() == list(range(0, 14, 2))


@pytest.mark.parametrize(("row_bytes", "size"), [(8, 8), (2**20 - 64, 6), (2**22, 4)])
def test_a_default_batch_on_a_cpu_is_smaller_where_rows_are_large(row_bytes, size):
    block = from_batch({"x": np.zeros((10, row_bytes), np.uint8)})
    scores = score(Calling(lambda x: torch.full((len(x),), len(x))), block, 8, limit=on_cpus(4))
    assert scores["predictions"].to_pylist() == batch_sizes(10, size)


def convolutions():
    return torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 3) for _ in range(4)), torch.nn.Flatten())


@pytest.mark.skipif(not onednn.is_usable(), reason="needs an x86 CPU with AVX2")
def test_a_worker_scores_a_convolutional_network_on_fused_kernels():
    model = convolutions()
    images = torch.rand(5, 3, 12, 12)
    predictor = rts.TorchPredictor(model)
    scores = to_batch(score(predictor, from_batch({"image": images})), "torch")
    torch.testing.assert_close(scores["predictions"], model(images))
    assert "fused convolutions" in predictor._scorer.adapter.backend.name


def test_a_predictor_in_the_users_hands_follows_weights_that_change_between_calls():
    model = convolutions()
    images = torch.rand(5, 3, 12, 12)
    predictor = rts.TorchPredictor(model)
    predictor.predict(images.numpy())
    model[0].weight.data.mul_(2)
    scores = predictor.predict(images.numpy())
    torch.testing.assert_close(torch.from_numpy(scores["predictions"]), model(images))
