import logging
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from ray.data.preprocessor import Preprocessor as RayPreprocessor

import ray_torchsource as rts
from tests._ray.predict.models import Calling

X = np.arange(6, dtype=np.float32).reshape(3, 2)


class Weighted(torch.nn.Module):
    def forward(self, weight, value, bias=0):
        return value * 10 + weight + bias


class Sums(rts.Predictor):
    def _predict_pandas(self, data, scale=1):
        return pd.DataFrame({"sum": data.sum(axis=1) * scale})


def test_one_column_is_a_tensor_and_the_answer_follows_the_input():
    predictor = rts.TorchPredictor(Calling(lambda x: x + 1))
    for batch in (X, torch.from_numpy(X), {"any": X}):
        np.testing.assert_array_equal(predictor.predict(batch)["predictions"], X + 1, strict=True)
    answer = predictor.predict(pd.DataFrame({"a": [1, 2]}))
    pd.testing.assert_frame_equal(answer, pd.DataFrame({"predictions": [2, 3]}))


def test_several_columns_go_by_keyword_where_forward_names_them_and_else_as_a_dict():
    batch = {"value": np.array([1, 2]), "weight": np.array([3, 4])}
    assert rts.TorchPredictor(Weighted()).predict(batch)["predictions"].tolist() == [13, 24]
    by_dict = rts.TorchPredictor(Calling(lambda x: x["value"] - x["weight"]))
    assert by_dict.predict(batch)["predictions"].tolist() == [-2, -2]
    with pytest.raises(TypeError, match=r"(?s)'label': int64\[2\].*feature_columns"):
        rts.TorchPredictor(Weighted()).predict(batch | {"label": np.array([0, 1])})


def test_dtype_casts_every_column_or_the_named_ones():
    predictor, batch = rts.TorchPredictor(Calling(dict)), {"a": X, "b": X}
    assert {c.dtype.name for c in predictor.predict(batch, torch.float64).values()} == {"float64"}
    assert [c.dtype.name for c in predictor.predict(batch, {"b": torch.int8}).values()] == ["float32", "int8"]
    with pytest.raises(ValueError, match=r"dtype names \['c'\]"):
        predictor.predict(batch, {"c": torch.int8})
    with pytest.raises(TypeError, match="but got 'float32'"):
        predictor.predict(batch, "float32")


def test_the_model_runs_in_eval_mode_and_cannot_alter_the_callers_batch():
    model, batch = torch.nn.Sequential(torch.nn.Dropout(0.9), Calling(lambda x: x.add_(1))), X.copy()
    np.testing.assert_array_equal(rts.TorchPredictor(model).predict(batch)["predictions"], X + 1)
    np.testing.assert_array_equal(batch, X)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([np.ones((1, 4)), np.ones((2, 4))], r"ragged rows, of shapes such as \(1, 4\) and \(2, 4\)"),
        ([[1], [1, 2]], "ragged"),
        (["a", "b"], "values of type str"),
        ([1, None], "nulls"),
    ],
)
def test_a_feature_that_cannot_be_stacked_asks_for_collate_fn(column, cause):
    with pytest.raises(ValueError, match=rf"'x'.*{cause}.*collate_fn"):
        rts.TorchPredictor(torch.nn.Identity()).predict({"x": column})


def test_lists_of_one_length_are_stacked():
    answer = rts.TorchPredictor(torch.nn.Identity()).predict({"x": [[1, 2], [3, 4]]})
    assert answer["predictions"].tolist() == [[1, 2], [3, 4]]


def test_collate_fn_gives_a_tensor_a_mapping_or_a_tuple():
    def pad(batch):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, batch["x"])), batch_first=True)

    def predict(model, collate_fn):
        batch = {"x": [np.array([1]), np.array([2, 3])]}
        return rts.TorchPredictor(model, collate_fn=collate_fn).predict(batch)["predictions"].tolist()

    assert predict(torch.nn.Identity(), lambda b: np.array([row.sum() for row in b["x"]])) == [1, 5]
    assert predict(torch.nn.Identity(), pad) == [[1, 0], [2, 3]]
    assert predict(torch.nn.Identity(), lambda b: {"padded": pad(b)}) == [[1, 0], [2, 3]]
    assert predict(Weighted(), lambda b: {"value": pad(b), "weight": 1}) == [[11, 1], [21, 31]]
    assert predict(Weighted(), lambda b: (pad(b), 1)) == [[11, 10], [12, 13]]


def test_call_model_adapts_the_output():
    class Classifier(rts.TorchPredictor):
        def call_model(self, inputs):
            return {"label": super().call_model(inputs).argmax(1)}

    assert Classifier(torch.nn.Identity()).predict(X)["label"].tolist() == [1, 1, 1]


def test_from_checkpoint_loads_a_state_dict_and_shares_the_preprocessor():
    trained = torch.nn.Linear(2, 1)
    halve = rts.BatchMapper(lambda batch: {name: column / 2 for name, column in batch.items()})
    checkpoint = rts.TorchCheckpoint.from_state_dict(trained.state_dict(), preprocessor=halve)
    predictor = rts.TorchPredictor.from_checkpoint(checkpoint, model=lambda: torch.nn.Linear(2, 1))
    assert predictor.get_preprocessor() is checkpoint.get_preprocessor()
    expected = trained(torch.from_numpy(X / 2)).detach()
    np.testing.assert_allclose(predictor.predict({"x": X})["predictions"], expected, atol=1e-6)


class RaysHalve(RayPreprocessor):
    _is_fittable = False

    def _transform_numpy(self, array):
        return array / 2


class OnlyTransformBatch:
    def transform_batch(self, array):
        return array / 2


class OwnTransformBatch(OnlyTransformBatch, rts.Preprocessor):
    pass


class Echo(rts.Predictor):
    def _predict_numpy(self, data):
        return data


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize(
    "halve",
    [
        rts.BatchMapper(lambda array: array / 2),
        rts.BatchMapper(lambda frame: frame / 2, "pandas"),
        rts.Chain(RaysHalve()),
        RaysHalve(),
        OnlyTransformBatch(),
        OwnTransformBatch(),
    ],
)
def test_a_preprocessor_gets_the_bare_array_that_predict_was_given(halve, make):
    array = make([2.0, 4.0])
    assert Echo(halve).predict(array).tolist() == [1, 2]
    assert Sums(halve).predict(array)["sum"].tolist() == [1, 2]
    assert rts.TorchPredictor(torch.nn.Identity(), halve).predict(array)["predictions"].tolist() == [1, 2]


def test_a_gpu_request_without_cuda_warns_and_scores_on_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with caplog.at_level(logging.WARNING):
        predictor = rts.TorchPredictor(torch.nn.Identity(), use_gpu=True)
    assert "this process has none" in caplog.text
    np.testing.assert_array_equal(predictor.predict(X)["predictions"], X)


def test_a_pandas_subclass_takes_any_batch_and_its_own_arguments():
    batch = {"a": np.array([1, 2]), "b": np.array([10, 20])}
    assert Sums().predict(batch, scale=2)["sum"].tolist() == [22, 44]
    assert Sums().predict(pd.DataFrame(batch)).equals(pd.DataFrame({"sum": [11, 22]}))
    assert rts.Predictor.from_pandas_udf(lambda df: df[["b"]] + 1).predict(batch)["b"].tolist() == [11, 21]


def test_the_preferred_format_decides_between_two_methods():
    class Both(Sums):
        def _predict_numpy(self, data):
            return {"numpy": data["a"]}

    class PrefersNumpy(Both):
        preferred_batch_format = classmethod(lambda cls: "numpy")

    assert [list(cls().predict({"a": np.ones(1)})) for cls in (Both, PrefersNumpy)] == [["sum"], ["numpy"]]


def test_misuse_names_the_fix():
    with pytest.raises(NotImplementedError, match="_predict_numpy or _predict_pandas"):
        rts.Predictor().predict(X)
    with pytest.raises(TypeError, match="but got a list"):
        Sums().predict([1, 2])
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(Sums())
    with pytest.raises(TypeError, match=r"torch\.nn\.Module.*TorchCheckpoint"):
        rts.TorchPredictor({})
    with pytest.raises(ValueError, match=r"autocast must be.*'half'"):
        rts.TorchPredictor(torch.nn.Identity(), autocast="half")
