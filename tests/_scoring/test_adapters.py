"""Each kind of model against its own library."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import ray_torchsource as rts
from devtools.models import WHISPER
from tests._scoring import models

predict = partial(rts.predict, engine="local", device="cpu", num_workers=0)
TEXTS = models.texts(40)
VECTORS = [torch.tensor([n, 1.0 - n]) for n in range(11)]


def column(result, name="predictions"):
    return result.to_arrow()[name].to_pylist()


def assert_close(found, expected):
    """Of nested lists and dicts with numbers and texts."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_close(found[name], expected[name])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    else:
        assert found == pytest.approx(expected, abs=1e-4)


def widths_seen_by(module):
    """A list that gets the (rows, tokens) of each batch."""
    shapes = []
    module.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.shape[:2])))
    return shapes


# sentence-transformers.


@pytest.fixture(scope="module")
def bert_folder(tmp_path_factory):
    return models.saved(models.bert(), tmp_path_factory.mktemp("bert"))


@pytest.fixture
def encoder(bert_folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(bert_folder, device="cpu", prompts={"q": "a b "}, default_prompt_name="q")


def test_a_sentence_transformer_encodes_a_csv_column_with_like_lengths_together(encoder, tmp_path):
    expected = encoder.encode(TEXTS).tolist()
    pd.DataFrame({"id": range(100, 140), "text": TEXTS}).to_csv(tmp_path / "reviews.csv", index=False)
    shapes = widths_seen_by(encoder[0].auto_model.embeddings)
    encoder.train()
    result = predict(encoder, tmp_path / "reviews.csv", inputs="text", key="id", batch_size=8)
    assert result.to_arrow().column_names == ["key", "predictions", "id"]
    assert_close(column(result), expected)
    assert shapes == sorted(shapes, reverse=True) and len(shapes) == 5
    assert encoder.training


@pytest.mark.parametrize(
    ("sample", "options"),
    [
        (lambda text: text, {}),
        (lambda text: (text, 1), {}),
        (lambda text: {"body": text}, {}),
        (lambda text: (1, text), {"column_names": ["label", "body"], "inputs": "body"}),
        (lambda text: {"a": text, "b": 1}, {"collate_fn": lambda rows: [row["a"] for row in rows]}),
    ],
)
def test_a_sentence_transformer_finds_the_text(encoder, sample, options):
    result = predict(encoder, list(map(sample, TEXTS[:5])), **options)
    assert_close(column(result), encoder.encode(TEXTS[:5]).tolist())


def test_a_sentence_transformer_still_takes_tokens_from_a_collate_fn(encoder):
    encoder.default_prompt_name = None
    collate = partial(models.tokenizer(), padding=True, return_tensors="pt")
    result = predict(encoder, TEXTS[:5], collate_fn=collate, inputs=["input_ids", "attention_mask"])
    assert_close(column(result, "sentence_embedding"), encoder.encode(TEXTS[:5]).tolist())


def test_an_unclear_field_is_refused_and_an_empty_one_is_a_bad_sample(encoder):
    rows = [{"title": "a", "text": text} for text in ("b", None, "c")]
    with pytest.raises(ValueError, match=r"unclear .* inputs=\['text'\]"):
        predict(encoder, rows)
    assert predict(encoder, rows, inputs="text", max_errors=1).failed == {
        1: "ValueError: its field 'text' is empty"
    }


@pytest.mark.parametrize("setting", [{"max_seq_length": 8}, {"default_prompt_name": None}])
def test_a_sentence_transformers_settings_are_its_identity(encoder, setting, tmp_path):
    predict(encoder, TEXTS[:3], tmp_path)
    assert predict(encoder, TEXTS[:4], tmp_path).new_rows == 1
    for name, value in setting.items():
        setattr(encoder, name, value)
    with pytest.raises(ValueError, match="made in another way"):
        predict(encoder, TEXTS[:4], tmp_path)


def test_a_cross_encoder_scores_pairs_or_two_columns(tmp_path):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(models.saved(models.bert("BertForSequenceClassification", num_labels=1), tmp_path))
    pairs = list(zip(TEXTS[:9], TEXTS[9:18], strict=True))
    expected = model.predict(pairs).tolist()
    assert_close(column(predict(model, pairs, batch_size=4)), expected)
    rows = [{"document": document, "query": query} for query, document in pairs]
    assert_close(column(predict(model, rows, inputs=["query", "document"])), expected)
    with pytest.raises(ValueError, match="Name the query and the document"):
        predict(model, rows)
    with pytest.raises(rts.SampleError, match="takes a pair"):
        predict(model, TEXTS[:2])


# Pipelines.


def pipeline(task, head, **options):
    import transformers

    return transformers.pipeline(task, models.bert(head), tokenizer=models.tokenizer(), **options)


@pytest.mark.parametrize(
    ("task", "head", "options", "calls"),
    [
        ("sentiment-analysis", "BertForSequenceClassification", {}, 3),
        ("sentiment-analysis", "BertForSequenceClassification", {"top_k": None, "batch_size": 2}, 5),
        ("ner", "BertForTokenClassification", {"ignore_labels": ["LABEL_0"]}, 3),
        ("fill-mask", "BertForMaskedLM", {"top_k": 2}, 3),
        ("feature-extraction", "BertModel", {}, 9),
        ("text-generation", "BertLMHeadModel", {"max_new_tokens": 2, "do_sample": False}, None),
    ],
)
def test_a_pipeline_gives_its_own_answers(task, head, options, calls):
    pipe = pipeline(task, head, **options)
    texts = [f"{text} [MASK]" for text in TEXTS[:9]]
    expected = pipe(texts)
    shapes = widths_seen_by(pipe.model.base_model.embeddings)
    before = dict(vars(pipe))
    rows = predict(pipe, texts, batch_size=4).to_arrow().drop_columns("key").to_pylist()
    if isinstance(expected[0], dict):
        assert_close(rows, [{f"pred_{name}": value for name, value in row.items()} for row in expected])
    else:
        assert_close([row["predictions"] for row in rows], expected)
    assert calls in (None, len(shapes))
    assert vars(pipe) == before


def test_a_pipelines_options_are_its_identity_and_its_rows_are_checked_again(tmp_path, monkeypatch):
    build = partial(pipeline, "sentiment-analysis", "BertForSequenceClassification")
    used = build()
    predict(used, TEXTS[:3], tmp_path)
    used(TEXTS[:1])
    assert predict(used, TEXTS[:4], tmp_path).new_rows == 1
    with pytest.raises(ValueError, match="made in another way"):
        predict(build(function_to_apply="none"), TEXTS[:4], tmp_path)
    monkeypatch.setattr("transformers.pipelines.text_classification.softmax", np.exp)
    with pytest.raises(ValueError, match="holds other rows"):
        predict(used, TEXTS[:4], tmp_path)


def test_an_image_pipeline_takes_an_image_folder(tmp_path):
    import transformers
    from PIL import Image

    paths = [str(tmp_path / f"{n}.png") for n in range(3)]
    for n, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(n).integers(0, 255, (9 + n, 12, 3), np.uint8)).save(path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=8, patch_size=4, initializer_range=0.5, **sizes)
    pipe = transformers.pipeline(
        "image-classification",
        transformers.ViTForImageClassification(config).eval(),
        image_processor=transformers.ViTImageProcessor(size={"height": 8, "width": 8}),
    )
    assert_close(column(predict(pipe, rts.ImageFolder(tmp_path))), pipe(paths))


@pytest.mark.parametrize("inputs", [None, "audio"])
def test_an_audio_pipeline_takes_an_audio_folder_with_its_rate(inputs, tmp_path):
    import soundfile
    import transformers

    clips = [np.random.default_rng(n).uniform(-1, 1, 400 + 100 * n).astype(np.float32) for n in range(3)]
    for n, clip in enumerate(clips):
        soundfile.write(tmp_path / f"{n}.wav", clip, 16_000, subtype="FLOAT")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.Wav2Vec2Config(conv_dim=[4], conv_stride=[20], conv_kernel=[20], **sizes)
    pipe = transformers.pipeline(
        "audio-classification",
        transformers.Wav2Vec2ForSequenceClassification(config).eval(),
        feature_extractor=transformers.Wav2Vec2FeatureExtractor(),
    )
    assert_close(column(predict(pipe, rts.AudioFolder(tmp_path), inputs=inputs)), pipe(clips))


@pytest.mark.release
@pytest.mark.model(WHISPER)
def test_whispers_pipeline_gives_in_batches_what_it_gives_for_each_clip(tmp_path):
    import soundfile
    import transformers

    clips = [np.sin(np.arange(8000 * n) / n, dtype=np.float32) for n in (1, 5, 2)]
    for n, clip in enumerate(clips):
        soundfile.write(tmp_path / f"{n}.wav", clip, 16_000, subtype="FLOAT")
    pipe = transformers.pipeline("automatic-speech-recognition", WHISPER, max_new_tokens=4)
    found = column(predict(pipe, rts.AudioFolder(tmp_path)), "pred_text")
    assert found == [answer["text"] for answer in pipe(clips)]


# Graphs.

WEIGHTS = "<float[2] w = {2, 3}>"
PRODUCTS = [3.0 - n for n in range(11)]


def session(graph):
    import onnxruntime

    return onnxruntime.InferenceSession(models.onnx_model(graph).SerializeToString())


@pytest.mark.parametrize("size", ["N", 1, 4])
def test_an_onnx_session_takes_any_batch_whatever_size_it_was_exported_for(size):
    model = session(
        f"(float[{size}, 2] x) => (float[{size}] y, float[{size}, 2] z) {WEIGHTS}"
        "{ y = MatMul(x, w)  z = Neg(x) }"
    )
    result = predict(model, [{"image": vector, "label": 1} for vector in VECTORS])
    assert column(result, "y") == PRODUCTS
    assert column(result, "z") == [(-vector).tolist() for vector in VECTORS]


def test_an_onnx_session_takes_a_tables_columns_by_name_by_position_or_as_a_matrix():
    table = pd.DataFrame({"b": [1.0 - n for n in range(11)], "a": list(map(float, range(11)))})
    two = session("(float[N] a, float[N] b) => (float[N] y) { y = Sub(a, b) }")
    assert column(predict(two, table)) == list(table.a - table.b)
    renamed = table.rename(columns={"a": "p", "b": "q"})
    assert column(predict(two, renamed, inputs=["q", "p"])) == list(table.b - table.a)
    with pytest.raises(ValueError, match=r"takes \['a', 'b'\], but the batch has the fields \['q', 'p'\]"):
        predict(two, renamed)
    one = session(f"(float[N, 2] x) => (float[N] y) {WEIGHTS} {{ y = MatMul(x, w) }}")
    assert column(predict(one, table, inputs=["a", "b"])) == PRODUCTS


def test_the_weights_beside_an_onnx_file_are_its_identity(tmp_path):
    import onnx
    import onnxruntime

    def save(weights):
        model = models.onnx_model("(float[N, 2] x) => (float[N] y) { y = MatMul(x, w) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weights), "w"))
        (tmp_path / "net.data").unlink(missing_ok=True)
        onnx.save(
            model, tmp_path / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0
        )

    build = partial(onnxruntime.InferenceSession, tmp_path / "net.onnx")
    save([2, 3])
    assert column(predict(build, VECTORS, tmp_path / "out")) == PRODUCTS
    save([2, 4])
    with pytest.raises(ValueError, match="the model's weights"):
        predict(build, VECTORS, tmp_path / "out")


@pytest.mark.parametrize("size", [1, 4])
def test_a_program_that_was_exported_for_one_size_takes_any_batch(size):
    model = nn.Linear(2, 3)
    program = torch.export.export(model, (torch.ones(size, 2),))
    assert_close(column(predict(program, VECTORS)), model(torch.stack(VECTORS)).tolist())


def test_a_program_gets_a_dicts_fields_as_it_was_exported():
    class Difference(nn.Module):
        def forward(self, a, b, c):
            return a - b * c

    program = torch.export.export(Difference(), (torch.ones(2), torch.ones(2)), {"c": torch.ones(2)})
    rows = [{"c": torch.tensor(2.0), "b": vector[1], "a": vector[0]} for vector in VECTORS]
    assert column(predict(program, rows)) == [3.0 * n - 2 for n in range(11)]


# A table's numbers.


@pytest.fixture
def houses(tmp_path):
    (tmp_path / "houses.csv").write_text("rooms,area,time\n3,80.5,1700000000.25\n2,,1700000001.5\n1,20,1.5\n")
    return tmp_path / "houses.csv"


def test_columns_reach_a_float32_model_as_one_matrix(houses):
    model = nn.Linear(2, 1)
    result = predict(model, houses, inputs=["area", "rooms"], max_errors=1)
    assert_close(column(result), model(torch.tensor([[80.5, 3], [20, 1]])).tolist())
    assert "'area' is empty" in result.failed[1]


def test_the_form_of_the_columns_does_not_depend_on_an_errors_words(houses):
    class Terse(nn.Linear):
        def forward(self, x):
            if not isinstance(x, torch.Tensor):
                raise TypeError("No.")
            return super().forward(x)

    model = Terse(2, 1)
    result = predict(model, houses, inputs=["rooms", "time"])
    assert_close(column(result)[2], model(torch.tensor([1, 1.5])).tolist())
    with pytest.raises(rts.SampleError, match=r"No\..*as one matrix \(RuntimeError: mat1 and mat2"):
        predict(Terse(3, 1), houses, inputs=["rooms", "time"])


def test_a_models_name_is_refused_with_the_ways_to_load_it():
    with pytest.raises(TypeError, match=r"SentenceTransformer\('org/encoder'\)"):
        predict("org/encoder", TEXTS)


def test_float64_is_narrowed_only_for_a_model_that_refuses_it(houses):
    class Timed(nn.Linear):
        def forward(self, time):
            return (time - 1_700_000_000).float()

    class Projecting(nn.Linear):
        def forward(self, time):
            return super().forward(time[:, None])

    assert column(predict(Timed(1, 1), houses, inputs="time"))[:2] == [0.25, 1.5]
    model = Projecting(1, 1)
    assert_close(column(predict(model, houses, inputs="time"))[2], model(torch.tensor([1.5]))[0].tolist())
