"""Categorical columns keep their categories through steps, stages, predictors and checkpoints."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import torch
from ray.data import preprocessors as rays
from ray.data.preprocessors import Categorizer

import ray_torchsource as rts
from tests._ray.checkpoint import trusted

FORMATS = ["numpy", "torch", "pandas", "pyarrow"]
DAYS = pd.date_range("2020-01-01", periods=3)
# Each is in no sorted order, so that categories which are inferred again would show.
CATEGORIES = {
    "text": ["small", "medium", "large"],
    "integers": [30, 2**62 + 1, 10],
    "narrow integers": np.array([3, 1, 2], "int16"),
    "floats": [0.5, 0.1, 0.3],
    "times": DAYS[::-1],
    "zoned times": DAYS.tz_localize("Asia/Tokyo")[::-1],
    "periods": DAYS.to_period("D")[::-1],
    "intervals": pd.interval_range(0, 3)[::-1],
    "tuples": pd.Index([(3, "a"), (1, "b"), (2, "c")], tupleize_cols=False),
    "many": [f"word {number}" for number in range(300)],
}


def same(batch):
    return batch


def with_codes(frame):
    return frame.assign(code=frame["c"].cat.codes)


def without_first_row(batch):
    return {name: column[1:] for name, column in batch.items()}


def frame_of(codes, categories, ordered=False):
    return pd.DataFrame({"c": pd.Categorical.from_codes(codes, categories, ordered=ordered)})


def assert_categorical(column, codes, categories, ordered):
    assert column.cat.codes.tolist() == codes
    assert column.cat.categories.tolist() == pd.Index(categories).tolist()
    assert column.cat.ordered == ordered


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("batch_format", FORMATS)
@pytest.mark.parametrize("kind", CATEGORIES)
def test_categories_survive_a_step_of_any_format(kind, batch_format, ordered):
    codes = [2, 1, -1, -1, 1, -1, 2]
    frame = frame_of(codes, CATEGORIES[kind], ordered)
    chain = rts.Chain(rts.BatchMapper(same, batch_format, 2), rts.BatchMapper(with_codes, "pandas", 3))
    result = chain.transform_batch(frame)
    assert result["code"].tolist() == codes
    assert_categorical(result["c"], codes, CATEGORIES[kind], ordered)


@pytest.mark.parametrize("batch_format", ["numpy", "torch"])
@pytest.mark.parametrize("kind", CATEGORIES)
def test_categories_survive_an_array_function_that_drops_rows(kind, batch_format):
    frame = frame_of([0, 2, 1, 0, -1, 2], CATEGORIES[kind], ordered=True)
    result = rts.BatchMapper(without_first_row, batch_format, 3).transform_batch(frame)
    assert_categorical(result["c"], [2, 1, -1, 2], CATEGORIES[kind], ordered=True)


def test_a_value_that_an_array_function_adds_becomes_a_last_category():
    mapper = rts.BatchMapper(
        lambda batch: {"c": np.where(batch["c"] == "y", "new", batch["c"])}, batch_size=1
    )
    result = mapper.transform_batch(frame_of([2, 1, 0], ["x", "y", "z"]))
    assert_categorical(result["c"], [2, 3, 0], ["x", "y", "z", "new"], ordered=False)


def test_new_categories_may_outgrow_the_type_of_the_codes():
    mapper = rts.BatchMapper(lambda batch: {"c": np.arange(200)})
    assert mapper.transform_batch(frame_of([0], [7]))["c"].tolist() == list(range(200))


@pytest.mark.parametrize(
    ("function", "batch_format", "expected"),
    [
        (lambda frame: frame.astype("int64"), "pandas", [20, 10]),
        (lambda frame: {"c": frame["c"].cat.codes.to_numpy("int64")}, "pandas", [1, 0]),
        (lambda batch: {"c": batch["c"] / 4}, "numpy", [5, 2.5]),
    ],
)
def test_a_function_may_make_the_column_an_ordinary_one(function, batch_format, expected):
    result = rts.BatchMapper(function, batch_format).transform_batch(frame_of([1, 0], [10, 20]))
    pd.testing.assert_series_equal(result["c"], pd.Series(expected, name="c"))


def test_an_array_function_may_return_a_categorical():
    bins = rts.BatchMapper(lambda batch: {"c": pd.cut(batch["x"], [0, 2, 6, 9])})
    result = rts.Chain(bins, rts.BatchMapper(with_codes, "pandas")).transform_batch({"x": np.array([7, 1])})
    assert result["code"].tolist() == [2, 0]
    assert result["c"].tolist() == [pd.Interval(6, 9), pd.Interval(0, 2)]


@pytest.mark.parametrize("ordered", [False, True])
def test_batches_with_categories_of_their_own_are_joined_with_no_order_made_up(ordered):
    mapper = rts.BatchMapper(lambda frame: frame.astype(pd.CategoricalDtype(ordered=ordered)), "pandas", 2)
    result = mapper.transform_batch(pd.DataFrame({"c": ["b", "c", None, None, "a", "b"]}))
    assert_categorical(result["c"], [0, 1, -1, -1, 2, 0], ["b", "c", "a"], ordered=False)


def test_a_function_cannot_alter_the_callers_codes():
    def overwrite(frame):
        frame.loc[0, "c"] = "y"
        return frame

    frame = frame_of([0, 1], ["x", "y"])
    assert rts.BatchMapper(overwrite, "pandas").transform_batch(frame)["c"].tolist() == ["y", "y"]
    assert frame["c"].tolist() == ["x", "y"]


def test_an_arrow_dictionary_may_hold_nulls_and_repeats_and_differ_between_chunks():
    chunks = [
        pa.DictionaryArray.from_arrays([0, 1, 2, None], ["a", None, "a"]),
        pa.DictionaryArray.from_arrays([1, 0], ["a", "b"]),
    ]
    result = rts.BatchMapper(with_codes, "pandas").transform_batch(pa.table({"c": pa.chunked_array(chunks)}))
    assert result.to_pydict() == {"c": ["a", None, "a", None, "b", "a"], "code": [0, -1, 0, -1, 1, 0]}


def test_a_torch_model_gets_the_values_of_integer_categories():
    answer = rts.TorchPredictor(torch.nn.Identity()).predict(frame_of([1, 0], [10, 20]))
    assert answer["predictions"].tolist() == [20, 10]


@pytest.mark.parametrize(
    "data", [pd.DataFrame({"c": ["z", "y"]}), {"c": np.array(["z", "y"])}, np.array(["z", "y"])]
)
def test_a_pandas_predictor_gets_its_preprocessors_categories_whatever_the_caller_gave(data):
    dtype = pd.CategoricalDtype(["x", "y", "z"])
    predictor = rts.Predictor.from_pandas_udf(with_codes)
    predictor.set_preprocessor(rts.BatchMapper(lambda frame: {"c": frame.iloc[:, 0].astype(dtype)}, "pandas"))
    assert predictor.predict(data)["code"].tolist() == [2, 1]


def letters(text):
    return ray.data.from_items([{"id": number, "c": letter} for number, letter in enumerate(text)])


def in_order(ds):
    return ds.to_pandas().sort_values("id")


def test_fitted_categories_reach_the_next_member_also_from_a_checkpoint(cluster, tmp_path):
    chain = rts.Chain(Categorizer(["c"]), rts.BatchMapper(with_codes, "pandas")).fit(letters("xyz"))
    rts.TorchCheckpoint.from_model(torch.nn.Identity(), preprocessor=chain).to_uri(tmp_path)
    checkpoint = trusted(tmp_path)
    for each in (chain, checkpoint.get_preprocessor()):
        assert each.transform_batch({"c": np.array(["z", "y"])})["code"].tolist() == [2, 1]
    assert in_order(chain.transform(letters("zy")))["code"].tolist() == [2, 1]
    predictor = rts.BatchPredictor.from_checkpoint(checkpoint, rts.TorchPredictor)
    scores = predictor.predict(
        letters("zy"), feature_columns=["code"], keep_columns=["id", "c"], batch_size=2
    )
    assert in_order(scores)["predictions"].tolist() == [2, 1]
    assert_categorical(in_order(scores)["c"], [2, 1], ["x", "y", "z"], ordered=False)


def test_rays_preprocessors_read_a_categorical_column_as_its_values(cluster):
    frame = frame_of([2, 1], ["x", "y", "z"])
    tokens = rts.Chain(rays.Tokenizer(["c"])).transform_batch(frame)
    assert tokens["c"].tolist() == [["z"], ["y"]]
    encoder = rays.OrdinalEncoder(["c"], output_columns=["number"]).fit(letters("yz"))
    encoded = rts.Chain(encoder).transform_batch(frame)
    assert encoded["number"].tolist() == [1, 0]
    assert_categorical(encoded["c"], [2, 1], ["x", "y", "z"], ordered=False)
    imputer = rays.SimpleImputer(["c"], "most_frequent").fit(letters("yyz"))
    imputed = rts.Chain(imputer).transform_batch(frame_of([2, -1], ["x", "y", "z"], ordered=True))
    assert_categorical(imputed["c"], [2, 1], ["x", "y", "z"], ordered=True)


def test_the_bins_of_pd_cut_reach_a_pandas_udf_from_a_stage_of_their_own(cluster):
    def cut(frame):
        return frame.assign(c=pd.cut(frame["id"], [-9, -1, 0, 9]))

    predictor = rts.BatchPredictor.from_pandas_udf(lambda frame: with_codes(frame)[["code"]])
    predictor.set_preprocessor(rts.BatchMapper(cut, "pandas", 1, concurrency=1))
    scores = in_order(predictor.predict(letters("ab"), keep_columns=["id", "c"], batch_size=2))
    assert scores["code"].tolist() == [1, 2]
    assert scores["c"].tolist() == [pd.Interval(-1, 0), pd.Interval(0, 9)]


def test_fitted_categories_reach_a_pandas_udf(cluster):
    predictor = rts.BatchPredictor.from_pandas_udf(lambda frame: pd.get_dummies(frame, dtype=int))
    predictor.set_preprocessor(Categorizer(["c"]).fit(letters("xyz")))
    scores = in_order(predictor.predict(letters("zy"), batch_size=1))
    assert scores.to_dict("list") == {"id": [0, 1], "c_x": [0, 0], "c_y": [0, 1], "c_z": [1, 0]}


@pytest.mark.parametrize("kind", ["text", "integers", "intervals", "periods", "tuples"])
def test_categories_survive_between_ray_stages(cluster, kind):
    categories = CATEGORIES[kind]

    def categorise(frame):
        codes = np.array([2, 1, -1, -1, 1, 2])[frame["id"]]
        return frame.assign(c=pd.Categorical.from_codes(codes, categories, ordered=True))

    def describe(frame):
        is_intact = frame["c"].cat.ordered and frame["c"].cat.categories.tolist() == list(categories)
        return {"id": frame["id"], "code": frame["c"].cat.codes, "is_intact": [is_intact] * len(frame)}

    first = rts.BatchMapper(categorise, "pandas").transform(ray.data.range(6, override_num_blocks=3))
    rest = rts.Chain(
        rts.BatchMapper(same, batch_size=4, num_cpus=0.5), rts.BatchMapper(describe, "pandas", 1)
    )
    result = in_order(rest.transform(first.materialize()))
    assert result["code"].tolist() == [2, 1, -1, -1, 1, 2]
    assert result["is_intact"].all()
