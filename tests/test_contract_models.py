"""What every kind of model promises, through `predict` on each engine.

A kind is a function that builds a model which multiplies its input by a factor, and calls `check` on each
batch's values first. To add one, add its line to MODELS.
"""

from functools import partial

import pytest
import torch
from torch import nn

import ray_torchsource as rts
from ray_torchsource._scoring import adapters
from ray_torchsource._scoring.adapters.base import Adapter
from tests._scoring.models import onnx_model
from tests.kinds import ENGINES

N = 20
SAMPLES = [{"x": torch.tensor([float(n)]), "text": str(n), "label": n % 3} for n in range(N)]


def anything(values):
    pass


class Scaling(nn.Module):
    def __init__(self, factor, check=anything):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(float(factor)))
        self.check = check

    def forward(self, x):
        self.check(x.flatten().tolist())
        return x[:, 0] * self.factor


def with_a_predict_step(factor, check=anything):
    from lightning import LightningModule

    class Stepping(LightningModule):
        def __init__(self):
            super().__init__()
            self.scaling = Scaling(factor, check)

        def predict_step(self, batch):
            return self.scaling(batch["x"])

    return Stepping()


class Encoder:
    """Stands for a library's model that is no module, and takes a list of samples."""

    def __init__(self, factor, check=anything):
        self.factor = factor
        self.check = check

    def encode(self, samples):
        values = [sample["x"].item() for sample in samples]
        self.check(values)
        return [value * self.factor for value in values]


class Encode(Adapter):
    collates = True

    @staticmethod
    def takes(model, calling):
        return isinstance(model, Encoder)

    def __call__(self, batch):
        return self.model.encode(batch.value)


def as_a_function(factor, check=anything):
    def score(batch):
        check(batch["x"].flatten().tolist())
        return batch["x"][:, 0] * factor

    return score


@torch.library.custom_op("contract::checked", mutates_args=())
def checked(x: torch.Tensor, check: str) -> torch.Tensor:
    """Calls one of this file's checks from inside a graph."""
    globals()[check](x.flatten().tolist())
    return x.clone()


checked.register_fake(lambda x, check: torch.empty_like(x))


class Traceable(Scaling):
    def forward(self, x):
        if self.check is not anything:
            x = checked(x, self.check.__name__)
        return x[:, 0] * self.factor


def exported(factor, check=anything):
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    return torch.export.export(Traceable(factor, check), (torch.ones(4, 1),), dynamic_shapes=shapes)


def frozen(factor, check=anything):
    return torch.jit.freeze(torch.jit.trace(Traceable(factor, check).eval(), torch.ones(2, 1)))


def onnx_session(factor, check=anything):
    import onnxruntime

    class Checking(onnxruntime.InferenceSession):
        def run(self, names, feed):
            check(feed["x"].flatten().tolist())
            return super().run(names, feed)

    graph = "(float[N, 1] x) => (float[N] y) <float[1] w = {%d}> { y = MatMul(x, w) }"
    return Checking(onnx_model(graph % factor).SerializeToString())


class ScalingTexts(Scaling):
    """The one module of a sentence-transformers model. Its texts are numbers."""

    def preprocess(self, inputs, **options):
        texts = [text if isinstance(text, str) else text[0] for text in inputs]
        return {"x": torch.tensor([[float(text)] for text in texts])}

    def forward(self, features, **options):
        scaled = super().forward(features["x"])
        return {"sentence_embedding": scaled, "scores": scaled[:, None]}


def sentence_transformer(factor, check=anything):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(modules=[ScalingTexts(factor, check)], device="cpu")


def cross_encoder(factor, check=anything):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(modules=[ScalingTexts(factor, check)], device="cpu", activation_fn=nn.Identity())


def pipeline(factor, check=anything):
    import transformers

    class Pretrained(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.scaling = Scaling(factor, check)

    class Scale(transformers.Pipeline):
        def _sanitize_parameters(self):
            return {}, {}, {}

        def preprocess(self, text):
            return torch.tensor([[float(text)]])

        def _forward(self, x):
            return self.model.scaling(x)

        def postprocess(self, output):
            return output.item()

    return Scale(Pretrained(), device="cpu")


def encode(model, batch, samples):
    return model.encode(samples)


MODELS = {
    "module": Scaling,
    "LightningModule": with_a_predict_step,
    "exported program": exported,
    "frozen program": frozen,
    "ONNX Runtime session": onnx_session,
    "SentenceTransformer": sentence_transformer,
    "CrossEncoder": cross_encoder,
    "pipeline": pipeline,
    "function": as_a_function,
    "call": Encoder,
}
# What `predict` needs besides the model.
OPTIONS = {
    "SentenceTransformer": {"inputs": "text"},
    "CrossEncoder": {"inputs": ["text", "x"]},
    "pipeline": {"inputs": "text"},
    "call": {"call": encode},
}
# Its adapter is listed only in this process, so it runs on the local engine alone.
NEW_KIND = "a new kind that collates for itself"


def test_every_adapter_has_a_kind():
    callings = {kind: adapters.Calling(**OPTIONS.get(kind, {})) for kind in MODELS}
    kinds = {adapters.kind_of(build(2), callings[kind]) for kind, build in MODELS.items()}
    assert kinds == set(adapters.ADAPTERS)


@pytest.fixture(params=[*MODELS, NEW_KIND])
def kind(request):
    return request.param


@pytest.fixture
def build(kind, engine, monkeypatch):
    if kind != NEW_KIND:
        return MODELS[kind]
    if engine != "local":
        pytest.skip("its workers do not have its adapter")
    monkeypatch.setattr(adapters, "ADAPTERS", [Encode, *adapters.ADAPTERS])
    return Encoder


@pytest.fixture
def predict(kind, engine, tmp_path):
    options = {"engine": engine, "device": "cpu", "batch_size": 8, **OPTIONS.get(kind, {})}
    return partial(rts.predict, out=tmp_path / "out", **options)


def predictions(result):
    table = result.to_arrow()
    return dict(zip(table["key"].to_pylist(), table["predictions"].to_pylist(), strict=True))


# A job on Ray takes seconds to start.
each_engine = pytest.mark.parametrize(
    "engine",
    [pytest.param(name, marks=[pytest.mark.release] if name == "ray" else []) for name in ENGINES],
    indirect=True,
)


@each_engine
def test_a_folder_grows_with_the_same_model_and_refuses_another(build, predict):
    predict(build(2), SAMPLES[:16])
    result = predict(partial(build, 2), SAMPLES)
    assert (predictions(result), result.new_rows) == ({n: 2 * n for n in range(N)}, N - 16)
    assert result.to_arrow()["label"].to_pylist() == [n % 3 for n in range(N)]
    with pytest.raises(ValueError, match="made in another way"):
        predict(build(3), SAMPLES)


def refuses_five(values):
    if 5 in values:
        raise ValueError("not five")


@each_engine
def test_max_errors_skips_only_the_sample_that_the_model_refuses(build, predict):
    result = predict(partial(build, 2, refuses_five), SAMPLES, max_errors=1)
    assert predictions(result) == {n: 2 * n for n in range(N) if n != 5}
    assert list(result.failed) == [5]
    assert "ValueError: not five" in result.failed[5]


def fits_three(values):
    if len(values) > 3:
        raise MemoryError


@each_engine
def test_a_batch_that_runs_out_of_memory_is_halved(build, predict):
    assert predictions(predict(partial(build, 2, fits_three), SAMPLES)) == {n: 2 * n for n in range(N)}
