"""A model's copy for Ray's workers gives the model's outputs, in the model's way."""

import threading

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from ray_torchsource._ray.predict.shipping import ShippedModel
from ray_torchsource._ray.read.shipping import UnpicklableError

X = torch.linspace(-1, 1, 800).reshape(2, 400)


class Tells(nn.Linear):
    """Its outputs are others where it runs compiled."""

    def forward(self, x):
        return super().forward(x) + torch.compiler.is_compiling()


def compiled_in_place():
    layer = Tells(400, 2)
    layer.compile(backend="eager")
    return nn.Sequential(layer)


def wav2vec2():
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    return Wav2Vec2Model(Wav2Vec2Config(**sizes, conv_dim=[4] * 7, num_conv_pos_embeddings=4))


MODELS = {
    "traced": lambda: torch.jit.trace(nn.Linear(400, 2), X),
    "traced inside": lambda: nn.Sequential(torch.jit.trace(nn.Linear(400, 2), X), nn.Tanh()),
    "parametrized": lambda: nn.Sequential(weight_norm(nn.Linear(400, 2))),
    "data parallel": lambda: nn.DataParallel(nn.Linear(400, 2)),
}
SLOW_MODELS = {
    "compiled": lambda: torch.compile(Tells(400, 2), backend="eager"),
    "compiled in place": compiled_in_place,
    "Wav2Vec2Model": wav2vec2,
}


@pytest.mark.parametrize(
    "build",
    [pytest.param(build, id=name) for name, build in MODELS.items()]
    + [pytest.param(build, id=name, marks=pytest.mark.release) for name, build in SLOW_MODELS.items()],
)
def test_a_copy_gives_the_models_outputs(build):
    model = build().eval()
    copy = ShippedModel(model).factory("cpu")()
    with torch.no_grad():
        torch.testing.assert_close(copy(X)[0], model(X)[0], rtol=0, atol=0)


@pytest.mark.release
def test_a_copy_keeps_the_options_of_the_default_compiler():
    copy = ShippedModel(torch.compile(nn.Linear(2, 2), mode="max-autotune")).factory("cpu")()
    assert copy.dynamo_ctx.compiler_config["max_autotune"]


def test_a_model_that_holds_a_lock_is_refused():
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    with pytest.raises(UnpicklableError, match="pass a function that builds it"):
        ShippedModel(model)
