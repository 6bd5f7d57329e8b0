"""`call=`, a function as the model, and the parameter `samples`."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ray_torchsource as rts
from tests._scoring import models

predict = partial(rts.predict, engine="local", device="cpu", num_workers=0)
SAMPLES = [{"x": torch.tensor([float(n)]), "id": n} for n in range(10)]
TEXTS = models.texts(32)


def column(result, name="predictions"):
    return result.to_arrow()[name].to_pylist()


@pytest.mark.parametrize(
    "value",
    [
        lambda n: "é" * n,
        lambda n: list(range(n)),
        lambda n: [{"word": "a", "start": at, "score": 0.5} for at in range(n // 5)],
    ],
    ids=["strings", "token ids", "lists of dicts"],
)
def test_what_call_returns_is_stored_as_it_is(value, tmp_path):
    def call(model, batch):
        return [value(n) for n in batch.tolist()]

    predict(object(), SAMPLES[:4], tmp_path, inputs="id", call=call, batch_size=4)
    result = predict(object(), SAMPLES, tmp_path, inputs="id", call=call, batch_size=4)
    assert column(result) == [value(n) for n in range(10)]


def test_call_is_part_of_the_identity(tmp_path):
    predict(nn.ReLU(), SAMPLES, tmp_path, call=lambda model, batch: model(batch["x"]))
    for other in [lambda model, batch: model(batch["x"] + 0), None]:
        with pytest.raises(ValueError, match="This differs: call"):
            predict(nn.ReLU(), SAMPLES, tmp_path, call=other)


@pytest.mark.parametrize(
    ("around", "inside"),
    [
        (lambda net: net, lambda model: model),
        (lambda net: lambda: net, lambda model: model),
        (lambda net: (net, "tokenizer"), lambda model: model[0]),
        (lambda net: SimpleNamespace(net=net), lambda model: model.net),
    ],
    ids=["module", "factory", "tuple", "object"],
)
def test_call_gets_its_modules_in_eval_mode_and_leaves_them_as_they_were(around, inside):
    net = nn.Dropout(0.9)
    result = predict(around(net), SAMPLES, call=lambda model, batch: inside(model)(batch["x"]))
    assert column(result) == [[n] for n in range(10)]
    assert net.training


def test_an_object_that_takes_any_arguments_is_no_factory_for_call():
    class Passing:
        def __call__(self, *arguments):
            return arguments[0]

    assert column(predict(Passing(), SAMPLES, call=lambda model, batch: model(batch["id"]))) == [*range(10)]


@pytest.mark.release_on_ray
@pytest.mark.parametrize("collates", [False, True])
@pytest.mark.parametrize("argument", ["call", "postprocess"])
def test_samples_come_in_the_batchs_order_also_when_it_is_split(argument, collates, engine, tmp_path):
    def backwards(samples):
        return {"x": torch.stack([sample["x"] for sample in reversed(samples)])}

    def ids(_, batch, samples):
        found = [sample.pop("id") for sample in samples]
        if 5 in found:
            raise ValueError("not five")
        return {"same": batch["x"][:, 0] == torch.tensor(found), "found": found}

    options = {argument: ids, "collate_fn": backwards if collates else None, "max_errors": 1}
    for count in 8, 10:
        result = rts.predict(nn.ReLU(), SAMPLES[:count], tmp_path, batch_size=4, engine=engine, **options)
    assert column(result, "found") == column(result, "key") == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert all(column(result, "same"))


def test_the_samples_of_an_expanding_job_are_its_chunks():
    def shout(model, batch, samples):
        return [sample.upper() for sample in samples]

    result = predict(object(), ["a b", "", "c"], expand=str.split, call=shout)
    assert column(result) == ["A", "B", "C"]


def build_by_name(name):
    return nn.Linear(name, 1)


@pytest.mark.parametrize(
    "model",
    [
        build_by_name,
        lambda name: nn.ReLU(),
        lambda batch=None: batch["x"],
        lambda *batches: len(batches),
        lambda first, second: first,
        nn.Linear,
    ],
)
def test_a_function_of_the_wrong_form_gets_both_forms(model):
    with pytest.raises((TypeError, rts.SampleError)) as raised:
        predict(model, SAMPLES)
    assert "predict(lambda: build" in str(raised.getrepr(style="native"))
    assert "predict(lambda batch: score" in str(raised.getrepr(style="native"))


@pytest.mark.parametrize("model", [torch.neg, lambda batch, by=-1: batch * by, lambda: lambda batch: -batch])
def test_a_function_of_one_batch_is_the_model(model):
    assert column(predict(model, SAMPLES, inputs="id")) == [-n for n in range(10)]


def test_a_wrong_call_or_an_unknown_object_is_named():
    with pytest.raises(TypeError, match=r"call must take \(model, batch\)"):
        predict(nn.ReLU(), SAMPLES, call=lambda batch: batch)
    with pytest.raises(TypeError, match=r"got a SimpleNamespace.* pass call="):
        predict(SimpleNamespace(), SAMPLES)


def generate(model, batch):
    return model.generate(**batch, max_new_tokens=3)


def test_clips_of_like_length_go_together_though_each_is_padded_to_one_length():
    class Listening(nn.Module):
        def forward(self, sound, attention_mask=None): ...

        def generate(self, sound, attention_mask=None):
            return [str(length) for length in sound.count_nonzero(1).tolist()]

    def padded(clips):
        sound = torch.stack([nn.functional.pad(clip, (0, 30 - len(clip))) for clip in clips])
        return {"sound": sound, "attention_mask": sound > 0}

    batches = []

    def transcribe(model, batch):
        batches.append(model.generate(**batch))
        return batches[-1]

    lengths = [1, 20, 2, 21, 3, 22, 4, 23]
    clips = [torch.ones(length) for length in lengths]
    result = predict(Listening(), clips, collate_fn=padded, call=transcribe, batch_size=2)
    assert column(result) == list(map(str, lengths))
    assert batches == [["1", "20"], ["22", "23"], ["21", "4"], ["2", "3"]]


def pooled(model, batch):
    return (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)


@pytest.mark.parametrize(
    ("build", "call", "is_regrouped"),
    [
        (models.t5, lambda model, batch: [str(ids[1].item()) for ids in generate(model, batch)], True),
        (models.t5, generate, False),
        (models.bert, pooled, True),
        (models.bert, lambda model, batch: model(**batch).last_hidden_state.mean(1), False),
        (models.bert, lambda model, batch: model(batch["input_ids"]).pooler_output, False),
    ],
    ids=["text", "padded tokens", "pooled by the mask", "pooled blindly", "without the mask"],
)
def test_call_gets_like_lengths_together_only_where_no_row_shows_it(build, call, is_regrouped):
    model = build()
    collate = partial(models.tokenizer(), padding=True, return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        outputs = [call(model, collate(TEXTS[at : at + 8])) for at in range(0, 32, 8)]
    batches = []

    def note(output, batch, samples):
        batches.append(samples)
        return output

    result = predict(model, TEXTS, collate_fn=collate, call=call, postprocess=note, batch_size=8)
    for found, expected in zip(column(result), [row for rows in outputs for row in rows], strict=True):
        assert found == (
            expected if isinstance(expected, str) else pytest.approx(expected.tolist(), abs=1e-4)
        )
    assert ([text for batch in batches for text in batch] != TEXTS) == is_regrouped


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_a_key_that_a_dict_lacks_is_null_with_any_batch_size(batch_size):
    entities = [[], [{"word": "a"}, {"word": "b", "box": {"x": 1}}], [{"box": {"y": 2}}], None]
    answers = [{"found": entities[0]}, {"found": entities[1]}, {"found": entities[2], "note": "n"}, {}]
    filled = [
        [],
        [{"word": "a", "box": None}, {"word": "b", "box": {"x": 1, "y": None}}],
        [{"word": None, "box": {"x": None, "y": 2}}],
        None,
    ]
    result = predict(lambda batch: [entities[n] for n in batch], range(4), batch_size=batch_size)
    assert column(result) == filled
    result = predict(lambda batch: [answers[n] for n in batch], range(3), batch_size=batch_size)
    assert column(result, "pred_found") == filled[:3]
    assert column(result, "pred_note") == [None, None, "n"]
