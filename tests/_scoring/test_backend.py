"""The back end gives the model's own outputs and errors, and leaves its side effects alone."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import ray_torchsource as rts
from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._scoring.backend.backend import Backend
from tests import examples
from tests._scoring import models

pytestmark = pytest.mark.skipif(not onednn.is_usable(), reason="needs an x86 CPU with AVX2")

predict = partial(rts.predict, engine="local", device="cpu", num_workers=0)
FUSED = "oneDNN (fused convolutions)"
SEEN = []


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def images(rows=2, size=8):
    return torch.randn(rows, 3, size, size, generator=torch.Generator().manual_seed(rows))


def convolutions(*first):
    return nn.Sequential(*first, *(nn.Conv2d(3, 3, 3, padding=1) for _ in range(4)), nn.ReLU())


def assert_gives_the_same(model, x):
    """Returns the name of the back end."""
    before = copy.deepcopy(model.eval())
    backend = Backend(autocast=False)
    faster = backend.faster(model)
    for batch in x, -x:
        close = {"atol": 1e-4, "rtol": 1e-4, "equal_nan": True, "check_stride": True}
        torch.testing.assert_close(faster(batch.clone()), before(batch.clone()), **close)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0, equal_nan=True)
    assert not any("forward" in vars(layer) for layer in model.modules())
    return backend.name


class Block(nn.Module):
    """As users write one."""

    def __init__(self, kernel, groups, has_bias, has_norm, adds, activation, channels=3, **geometry):
        super().__init__()
        geometry = {"padding": kernel // 2} | geometry
        self.conv = nn.Conv2d(channels, channels, kernel, groups=groups, bias=has_bias, **geometry)
        self.norm = nn.BatchNorm2d(channels) if has_norm else nn.Identity()
        for values in self.norm.state_dict().values():
            values.copy_(torch.rand(values.shape) + 0.5)
        self.adds = adds
        self.activation = activation

    def forward(self, x):
        out = self.norm(self.conv(x))
        if self.adds == "in place":
            out += x
        elif self.adds == "its input":
            out = out + x
        elif self.adds == "itself":
            out = out + out
        elif self.adds == "a mean":
            out = x.mean((2, 3), keepdim=True) + out
        elif self.adds == "twice":
            out = torch.add(functional.relu(out), x, alpha=2) + out
        return self.activation(out)


ACTIVATIONS = [nn.Identity(), nn.ReLU(True), nn.ReLU6(), nn.SiLU(True), nn.Hardswish(), nn.GELU(), torch.relu]
BLOCKS = st.tuples(
    st.sampled_from([1, 3]),
    st.sampled_from([1, 3]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, "in place", "itself", "a mean", "twice"]),
    st.sampled_from(ACTIVATIONS),
)


@settings(max_examples=examples(25, release=300))
@given(st.lists(BLOCKS, min_size=4, max_size=6), st.integers(1, 3), st.booleans())
def test_any_stack_of_blocks_is_fused_and_gives_the_same(blocks, rows, is_channels_last):
    torch.manual_seed(0)
    x = images(rows)
    if is_channels_last:
        x = x.to(memory_format=torch.channels_last)
    assert assert_gives_the_same(nn.Sequential(*(Block(*block) for block in blocks)), x) == FUSED


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        *(
            pytest.param(name, marks=pytest.mark.release)
            for name in ("mobilenet_v3_small", "efficientnet_b0", "convnext_tiny", "shufflenet_v2_x0_5")
        ),
    ],
)
def test_a_librarys_network_is_fused(name):
    from torchvision.models import get_model

    assert assert_gives_the_same(get_model(name), images(size=32)) == FUSED


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d, _ = convolutions()
        self.register_buffer("total", torch.zeros(()))
        self.history = []
        self.factor = 2.0

    def body(self, x):
        return self.d(self.c(self.b(self.a(x)))) * self.factor


class Wired(nn.Module):
    """Each layer reads one earlier map and adds another. The output has some maps, and a view of one."""

    def __init__(self, wires, kept, viewed):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in wires)
        self.wires = tuple(wires)
        self.kept = tuple(kept)
        self.viewed = viewed

    def forward(self, x):
        maps = (x,)
        view = x.transpose(2, 3)
        for layer, (source, residual) in zip(self.layers, self.wires):  # noqa: B905
            out = layer(maps[source % len(maps)]) + maps[residual % len(maps)]
            if len(maps) == self.viewed:
                view = out.transpose(2, 3)
            maps = maps + (out,)  # noqa: RUF005
        return torch.stack([maps[-1], view] + [maps[number] for number in self.kept])


WIRES = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=5, max_size=6)


@settings(max_examples=examples(40, release=500))
@given(WIRES, st.lists(st.integers(0, 5), max_size=2), st.integers(0, 5))
def test_a_residual_is_overwritten_only_once_nothing_needs_it(wires, kept, viewed):
    torch.manual_seed(0)
    assert assert_gives_the_same(Wired(wires, kept, viewed), images()) == FUSED


class Branches(Net):
    def forward(self, x):
        return self.body(x) if x.sum() > 0 else -self.body(x)


class Masks(Net):
    def forward(self, x):
        return self.body(x)[x.to(torch.uint8).clamp(0, 1).to(torch.bool)]


class WritesThroughAView(Net):
    def forward(self, x):
        out = self.body(x)
        out.flatten(1).mul_(2)
        return out


class WritesToItsInput(Net):
    def forward(self, x):
        return self.body(x.mul_(2)) + x


class Sums(Net):
    def forward(self, x):
        self.total.add_(1)
        return self.body(x) + self.total


class Remembers(Net):
    def forward(self, x):
        self.history.append(1)
        return self.body(x) + len(self.history)


class Logs(Net):
    def forward(self, x):
        SEEN.append(len(x))
        return self.body(x)


class Draws(Net):
    def forward(self, x):
        return self.body(x) + random.random()


class DropsOut(Net):
    def forward(self, x):
        return functional.dropout(self.body(x), 0.5, training=True)


class Plain(Net):
    def forward(self, x):
        out = self.body(x)
        return {"flat": out.view(len(x), -1), "halves": out.chunk(2, dim=3)[1] / 2}


@pytest.mark.parametrize(
    "cls", [Branches, Masks, WritesThroughAView, WritesToItsInput, Sums, Remembers, Logs, Draws, DropsOut]
)
def test_a_network_that_does_more_than_compute_runs_as_it_is(cls):
    def history(call):
        random.seed(0)
        torch.manual_seed(0)
        SEEN.clear()
        batches = [images(), -images(), images()]
        return [call(batch) for batch in batches], batches, list(SEEN)

    model = cls().eval()
    expected = history(copy.deepcopy(model))
    backend = Backend(autocast=False)
    torch.testing.assert_close(history(backend.faster(model)), expected, atol=0, rtol=0)
    assert backend.name == "torch"


def test_a_network_inside_the_users_own_code_is_fused():
    class Around(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = convolutions()

        def forward(self, x):
            SEEN.append(float(x[0, 0, 0, 0]))
            return self.net(x).view(len(x), -1)

    SEEN.clear()
    assert assert_gives_the_same(Around(), images()) == FUSED
    assert len(SEEN) == 4  # Twice for each of the two models.


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.a.weight.mul_(2),
        lambda model: model.load_state_dict(Plain().state_dict()),
        lambda model: setattr(model, "factor", 3.0),
        lambda model: setattr(model, "b", nn.Identity()),
        lambda model: model.c.register_forward_hook(lambda _, inputs, output: -output),
    ],
)
@pytest.mark.parametrize("through_the_copy", [False, True])
def test_a_change_between_batches_is_seen(change, through_the_copy):
    model = Plain().eval()
    twin = copy.deepcopy(model)
    backend = Backend(autocast=False)
    faster = backend.faster(model)
    torch.testing.assert_close(faster(images()), model(images()))
    assert backend.name == FUSED
    for changed in twin, faster if through_the_copy else model:
        torch.manual_seed(0)
        change(changed)
    torch.testing.assert_close(faster(images()), twin(images()))


class Decays(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = convolutions()

    def forward(self, x):
        self.net[1].weight.data.mul_(0.5)
        return self.net(x)


@pytest.mark.parametrize("writer", ["the model", "postprocess"])
def test_a_write_that_torch_does_not_count_reaches_later_batches(writer):
    def with_its_postprocess():
        torch.manual_seed(0)
        model = Decays() if writer == "the model" else convolutions().to(memory_format=torch.channels_last)
        values = list(model.parameters())[2].detach().numpy()

        def decays(output, batch):
            np.multiply(values, 0.5, out=values)
            return output

        return model, decays if writer == "postprocess" else lambda output, batch: output

    model, postprocess = with_its_postprocess()
    expected = torch.cat([postprocess(model(batch), batch) for batch in images(6).split(2)])
    model, postprocess = with_its_postprocess()
    found = predict(model, list(images(6)), batch_size=2, postprocess=postprocess).to_pandas()["predictions"]
    np.testing.assert_allclose(np.stack(found), expected, atol=1e-5)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
def test_nan_in_a_batch_or_a_weight_reaches_the_output(value):
    x = images()
    x[1, 0, 3, 3] = value
    assert_gives_the_same(convolutions(), x)
    model = convolutions()
    model[1].weight[0, 0, 0, 0] = value
    assert assert_gives_the_same(model, images()) == "torch"


def test_a_batch_that_the_network_refuses_raises_its_error():
    faster = Backend(autocast=False).faster(convolutions().eval())
    with pytest.raises(RuntimeError, match="to have 3 channels, but got 4"):
        faster(torch.ones(2, 4, 8, 8))
    with pytest.raises(RuntimeError, match="should be the same"):
        faster(images().to(torch.uint8))


def test_threads_share_one_network_on_more_shapes_than_it_records():
    model = convolutions().eval()
    faster = Backend(autocast=False).faster(model)
    batches = [images(1 + number % 20) for number in range(60)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(faster), batches))
    torch.testing.assert_close(found, [model(batch) for batch in batches])


def test_a_job_names_its_back_end_and_goes_on_with_another(engine, tmp_path, monkeypatch):
    model = convolutions()
    data = list(images(12))
    first = predict(model, data, tmp_path, engine=engine, limit=8, batch_size=4)
    assert first.report().backend == FUSED
    assert f"Back end: {FUSED}." in str(first.report())
    monkeypatch.setattr(onednn, "is_usable", lambda: False)
    second = predict(model, data, tmp_path, batch_size=4)
    assert (second.new_rows, second.report().backend) == (4, "torch")
    np.testing.assert_allclose(np.stack(second.to_pandas()["predictions"]), model(images(12)), atol=1e-5)


@pytest.fixture
def on_amd(monkeypatch):
    monkeypatch.setattr(onednn, "outruns_mkl", lambda: True)


def test_linear_layers_keep_their_hooks_and_errors(on_amd):
    model = nn.Sequential(nn.Embedding(10, 512), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 300, False))
    ids = torch.randint(10, (8, 40))
    expected = model(ids[:7])
    rows = []
    model[1].register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    ids[7, 0] = -1
    result = predict(model, list(ids), batch_size=4, max_errors=1)
    assert result.report().backend == "oneDNN (matrix products)"
    np.testing.assert_allclose(np.stack(result.to_pandas()["predictions"]), expected, atol=1e-5)
    assert sum(rows) == 7
    assert "IndexError" in result.failed[7]


def test_the_linear_layers_inside_a_library_are_reached(on_amd, tmp_path):
    from sentence_transformers import SentenceTransformer

    bert = models.bert(hidden_size=256, intermediate_size=2048, initializer_range=0.05)
    encoder = SentenceTransformer(models.saved(bert, tmp_path), device="cpu")
    texts = models.texts(64)
    result = predict(encoder, texts)
    assert result.report().backend == "oneDNN (matrix products)"
    np.testing.assert_allclose(np.stack(result.to_pandas()["predictions"]), encoder.encode(texts), atol=1e-5)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_keeps_the_path_that_zeroes_its_padding(on_amd):
    class Encoder(nn.TransformerEncoder):
        def forward(self, x):
            return super().forward(x, src_key_padding_mask=torch.arange(8).expand(len(x), 8) > 5)

    model = Encoder(nn.TransformerEncoderLayer(128, 2, batch_first=True), 1).eval()
    x = torch.randn(4, 8, 128)
    found = np.stack(predict(model, list(x)).to_pandas()["predictions"])
    np.testing.assert_allclose(found, model(x), atol=1e-5)
