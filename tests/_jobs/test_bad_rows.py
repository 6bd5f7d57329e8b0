"""A bad row is a bad row at every stage, and an error of the call itself is no row's."""

import threading

import pandas as pd
import pytest
import torch
from torch import nn

import ray_torchsource as rts
from devtools.models import MINILM
from tests._jobs.data import Logged, Numbers, Stream, column, contents, linear, predict

TRIPLED = {n: [3.0 * n] for n in range(50)}


def refuse(x, *numbers):
    if any((x == number).any() for number in numbers):
        raise ArithmeticError("no good")


class Picky(nn.Module):
    """It writes to its input before it fails."""

    def forward(self, x):
        refuse(x.mul_(3), 3 * 17, 3 * 40)
        return x[:, :1]


def picky_collate(samples):
    refuse(x := torch.stack([x for x, _ in samples]), 17, 40)
    return x


def picky_postprocess(output, batch):
    refuse(batch[0], 17, 40)
    return output


def unstorable_outputs(output, batch):
    notes = [threading.Lock() if x[0] in (17, 40) else "fine" for x in batch[0]]
    return {"predictions": output, "note": notes}


def picky_checkpoint():
    def check(batch):
        refuse(batch["item_0"], 17, 40)
        return batch

    return rts.TorchCheckpoint.from_model(linear(), preprocessor=rts.BatchMapper(check))


STAGES = {
    "collated": lambda: (linear(), {"collate_fn": picky_collate}),
    "scored": lambda: (Picky(), {}),
    "scored ": lambda: (Picky(), {"collate_fn": lambda samples: torch.stack([x for x, _ in samples])}),
    "scored  ": lambda: (linear(), {"postprocess": picky_postprocess}),
    "stored": lambda: (linear(), {"postprocess": unstorable_outputs}),
    "preprocessed": lambda: (picky_checkpoint(), {}),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_bad_row_is_named_by_its_key_and_counts_in_max_errors(stage, engine, tmp_path):
    model, options = STAGES[stage]()
    options |= {"key": lambda _, index: f"n{index}", "engine": engine}
    with pytest.raises(rts.SampleError, match=f"the key 'n17', could not be {stage.strip()}"):
        predict(model, Numbers(), **options)
    result = predict(model, Numbers(), tmp_path / "out", max_errors=2, **options)
    assert list(result.failed) == ["n17", "n40"]
    assert list(column(result).items()) == [(f"n{n}", y) for n, y in TRIPLED.items() if n not in (17, 40)]
    if engine == "local":
        again = predict(model, Numbers(), tmp_path / "out", max_errors=2, **options)
        assert (again.rows, again.new_rows, list(again.failed)) == (48, 0, ["n17", "n40"])
        with pytest.raises(rts.SampleError, match=r"(?s)'n40'.*already skipped max_errors=1"):
            predict(model, Numbers(), max_errors=1, **options)


@pytest.mark.parametrize("key", ["id", None])
def test_a_bad_row_of_a_stream_does_not_end_it(key, engine):
    result = predict(Picky(), Stream(range(50)), key=key, max_errors=2, engine=engine)
    assert list(result.failed) == (["r17", "r40"] if key else [17, 40])
    assert list(column(result).values()) == [y for n, y in TRIPLED.items() if n not in (17, 40)]


def test_a_sample_that_cannot_be_stored_is_a_bad_row_of_an_export(engine, tmp_path):
    class Odd(Numbers):
        def __getitem__(self, index):
            return {"n": index, "note": threading.Lock() if index == 7 else "fine"}

    result = rts.export(Odd(), tmp_path / "out", max_errors=1, engine=engine)
    assert (list(result.failed), list(column(result, "n"))) == ([7], [n for n in range(50) if n != 7])


@pytest.mark.model(MINILM)
@pytest.mark.parametrize("bad", [None, "word " * 600], ids=["none", "too long"])
def test_one_text_that_bert_cannot_take(bad, tmp_path):
    from transformers import AutoTokenizer, BertConfig, BertModel

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    config = BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    model = BertModel(config).eval()
    data = [{"id": f"t{n}", "text": bad if n == 400 else "a b " * (n % 13) + f"{n}"} for n in range(900)]

    def collate(samples):
        return tokenizer([sample["text"] for sample in samples], padding=True, return_tensors="pt")

    options = {"collate_fn": collate, "key": "id", "postprocess": lambda output, _: output.pooler_output}
    with pytest.raises(rts.SampleError, match="the key 't400'"):
        predict(model, data, tmp_path / "out", **options)
    result = predict(model, data, tmp_path / "out", max_errors=5, **options)
    assert (result.rows, list(result.failed)) == (899, ["t400"])
    found = column(result)
    for sample in data[390:400] + data[401:410]:
        expected = model(**collate([sample])).pooler_output[0]
        torch.testing.assert_close(torch.tensor(found[sample["id"]]), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize("missing", [0, 400])
def test_a_nan_among_texts_is_a_null(missing, size, tmp_path):
    notes = pd.Series([None if n == missing else f"note {n}" for n in range(450)], dtype="str")
    data = [{"x": torch.full((2,), float(n)), "note": note} for n, note in enumerate(notes)]
    expected = {n: None if n == missing else f"note {n}" for n in range(450)}
    assert column(predict(linear(), data, tmp_path / "scores", batch_size=size), "note") == expected
    assert column(rts.export(data, tmp_path / "copy", engine="local"), "note") == expected


def test_a_missing_text_that_is_added_later_or_first_is_a_null_but_a_number_is_not(tmp_path):
    def export(*notes):
        data = [{"id": n, "note": note} for n, note in enumerate(notes)]
        return rts.export(data, tmp_path / "out", key="id", engine="local")

    export(float("nan"))
    export(float("nan"), "text")
    assert column(export(float("nan"), "text", float("nan")), "note") == {0: None, 1: "text", 2: None}
    with pytest.raises(ValueError, match=r"'note' is double in some rows and string.*keys \[3\]"):
        export(float("nan"), "text", float("nan"), 1.5)


@pytest.mark.parametrize("kind", ["parquet", "hugging face"])
@pytest.mark.release_on_ray
def test_a_transform_that_raises_on_a_tables_row_has_that_rows_key_named(kind, engine, tmp_path):
    def transform(row):
        if row["n"] in (2, [2]) or (isinstance(row["n"], list) and 2 in row["n"]):
            raise ValueError("no good")
        return {
            "id": row["id"],
            "x": torch.tensor(row["n"], dtype=torch.float32)[..., None].repeat_interleave(2, -1),
        }

    frame = pd.DataFrame({"id": [f"r{n}" for n in range(9)], "n": range(9)})
    frame.to_parquet(tmp_path / "in.parquet")
    data = rts.ParquetDataset(tmp_path / "in.parquet", transform=transform)
    if kind == "hugging face":
        import datasets

        data = datasets.Dataset.from_pandas(frame).with_transform(transform)
    result = predict(linear(), data, key="id", max_errors=1, engine=engine)
    assert (list(result.failed), column(result)) == (["r2"], {f"r{n}": [3.0 * n] for n in range(9) if n != 2})


@pytest.mark.release_on_ray
def test_photos_of_several_sizes_each_get_their_own_output(engine):
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    photos = [{"image": torch.rand(3, side, side), "label": side} for side in (8, 8, 12, 10, 8)]
    found = torch.tensor(list(column(predict(model, photos, engine=engine)).values()))
    torch.testing.assert_close(found, torch.cat([model(photo["image"][None]) for photo in photos]))


class Broken(Logged, nn.Module):
    def __init__(self, log, below):
        super().__init__()
        self.log, self.below = log, below

    def forward(self, x):
        self.note(len(x))
        if x.min() < self.below:
            raise RuntimeError(f"shapes {x.min()} cannot be multiplied")
        return x[:, :1] * 3


@pytest.mark.release_on_ray
def test_a_call_that_fails_on_rows_from_across_the_data_ends_early(engine, tmp_path):
    model = Broken(tmp_path / "log", below=10**9)
    with pytest.raises(rts.SampleError, match=r"(?s)cannot be multiplied.*from across the data"):
        predict(model, Numbers(10**6), tmp_path / "out", max_errors=10**6, engine=engine)
    assert len(model.fetched()) < (1000 if engine == "local" else 200_000)  # Ray's workers run ahead.
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("bad", [0, 1, 17])
def test_a_bad_samples_error_keeps_the_line_that_raised_it(engine, bad):
    with pytest.raises(rts.SampleError) as raised:
        predict(linear(), Numbers(30, bad=[bad]), engine=engine)
    assert "in __getitem__\n    raise" in str(raised.value.__cause__)


def test_a_bad_beginning_is_no_error_of_the_call(engine, tmp_path):
    result = predict(Broken(None, below=150), Numbers(400), tmp_path / "out", max_errors=150, engine=engine)
    assert list(column(result).items()) == [(n, [3.0 * n]) for n in range(150, 400)]
    assert list(result.failed) == list(range(150))


@pytest.mark.release_on_ray
def test_a_job_that_would_leave_only_failures_is_an_error(engine, tmp_path):
    with pytest.raises(rts.SampleError, match=r"(?s)cannot open 0.jpg.*all 5 samples have failed"):
        predict(linear(), Numbers(5, bad=range(5)), tmp_path / "out", max_errors=9, engine=engine)
    assert not (tmp_path / "out").exists()
    predict(linear(), Numbers(5), tmp_path / "out")
    before = contents(tmp_path / "out")
    with pytest.raises(rts.SampleError, match="all 5 samples have failed"):
        predict(linear(), Numbers(5, bad=range(5)), tmp_path / "out", max_errors=9, engine=engine)
    assert contents(tmp_path / "out") == before


def test_a_column_that_changes_its_rank_is_fatal_and_names_the_batchs_keys(engine):
    def flattening(output, batch):
        return output[:, 0] if output[0] >= 60 else output

    with pytest.raises(ValueError, match=r"'predictions' is .* in some rows.*keys \[20, 21, 22"):
        predict(linear(), Numbers(), postprocess=flattening, batch_size=10, max_errors=50, engine=engine)


def test_a_device_that_can_no_longer_be_used_is_fatal_and_names_the_batchs_keys(tmp_path):
    def asserting(output, batch):
        if 36 in output:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return output

    with pytest.raises(
        RuntimeError, match=r"no longer be used, after the batch with the keys \[12, 13, 14, 15\]"
    ):
        predict(linear(), Numbers(), tmp_path / "out", postprocess=asserting, batch_size=4, max_errors=50)
    assert list(pd.read_parquet(tmp_path / "out")["key"]) == list(range(12))


def test_a_row_that_is_too_large_even_alone_is_a_bad_row_and_costs_the_others_nothing():
    def hungry(output, batch):
        if 9 in output:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return {"y": output, "rows": [len(output)] * len(output)}

    result = predict(linear(), Numbers(), postprocess=hungry, batch_size=10, max_errors=1)
    assert (list(result.failed), column(result, "rows")[49]) == ([3], 10)


@pytest.mark.parametrize(
    ("odd", "key"),
    [
        (lambda x: (x.double(), 0), None),
        (lambda x: (x,), None),
        (lambda x: {"x": x, "id": None}, "id"),
        (lambda x: {"x": x, "id": float("nan")}, "id"),
    ],
    ids=["float64", "a field too few", "no key", "NaN as key"],
)
@pytest.mark.parametrize("at", [0, 5])
def test_one_sample_of_another_form_costs_no_other_row(odd, key, at):
    data = [{"x": x, "id": n} if key else (x, 0) for n, (x, _) in zip(range(8), Numbers(), strict=False)]
    data[at] = odd(torch.ones(2))
    result = predict(linear(), data, key=key, max_errors=1)
    assert column(result) == {n: TRIPLED[n] for n in range(8) if n != at} and len(result.failed) == 1


def test_a_sample_that_fails_every_retry_is_skipped_in_a_large_batch_too(tmp_path):
    class Large(Numbers):
        def __getitem__(self, index):
            return super().__getitem__(index)[0].repeat(100_000)

    data = Large(40, bad=[5], log=tmp_path / "log")
    result = predict(nn.AdaptiveAvgPool1d(1), data, batch_size=32, retries=1, max_errors=1)
    assert (result.rows, data.fetched().count("5")) == (39, 2)


def test_a_finished_row_goes_when_its_sample_fails_and_the_summary_says_so(tmp_path, capsys):
    predict(linear(), Numbers(), tmp_path / "out")
    assert predict(linear(), Numbers(bad=[3, 4]), tmp_path / "out", max_errors=2).rows == 48
    assert "2 finished rows were removed" in capsys.readouterr().err
    assert column(predict(linear(), Numbers(), tmp_path / "out")) == TRIPLED
