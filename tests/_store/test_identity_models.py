"""A model's identity changes with all that decides its outputs, and with nothing else."""

import copy
import io
import json
import os
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

from ray_torchsource._store.identity import Identity, of_function, of_model

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS = "the model's weights"
MODULES = "the model's modules or their attributes"
IMAGES = torch.linspace(-1, 1, 2 * 3 * 8 * 8).reshape(2, 3, 8, 8)


def difference(old, new):
    return of_model(old).difference(of_model(new))


def small():
    return nn.Sequential(
        nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(72, 2)
    ).eval()


def first_layer_under(change):
    model = small()
    change(model[0])
    return model.eval()


def statically_quantised():
    model = nn.Sequential(quantization.QuantStub(), *small(), quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    prepared = quantization.prepare(model)
    prepared(IMAGES)
    return quantization.convert(prepared)


class Holder(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held = held

    def forward(self, x):
        return x


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 2)

    def forward(self, x):
        return self.lstm(x.flatten(2))[0]


class Stateful(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.scale = scale
        self.inner = small()
        self.calls = 0
        self.cache = None
        self.sizes = []
        self.features = {}
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("table", None)
        self.inner[0].register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.features["first"] = output
        module.last = output

    def forward(self, x):
        self.calls += 1
        self.steps.add_(1)
        self.sizes.append(len(x))
        return self.inner(x) * self.table_for(x) * self.scale

    def table_for(self, x):
        if self.cache is None:
            self.cache = self.absent_at_first = self.table = torch.ones(2)
        return self.cache


class Text(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(torch.ones(1, 12, dtype=torch.long), output_hidden_states=True)


TINY = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert(**options):
    from transformers import BertConfig, BertModel

    return Text(BertModel(BertConfig(**TINY, intermediate_size=8, **options))).eval()


def llama(theta=100.0):
    from transformers import LlamaConfig, LlamaModel

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": theta}
    config = LlamaConfig(**TINY, intermediate_size=8, max_position_embeddings=4, rope_parameters=rope)
    return Text(LlamaModel(config)).eval()


def resnet():
    from torchvision.models import resnet18

    return resnet18().eval()


def timm_model():
    import timm

    return timm.create_model("test_vit", img_size=8, patch_size=4).eval()


def fitted(name):
    from sklearn import ensemble, linear_model

    estimator = ensemble.RandomForestClassifier(2) if name == "forest" else linear_model.LogisticRegression()
    if name == "forest":
        estimator.random_state = 0
    return Holder(estimator.fit(torch.randn(8, 2).numpy(), [0, 1] * 4))


class InferenceSession:
    """Has the attributes in which ONNX Runtime's class keeps its model."""

    def __init__(self, path=None, content=None):
        self._model_path = path
        self._model_bytes = content


MODELS = {
    "plain": small,
    "stateful": Stateful,
    "recurrent": Recurrent,
    "dynamic int8": lambda: quantization.quantize_dynamic(nn.Sequential(nn.Flatten(), nn.Linear(192, 2))),
    "recurrent int8": lambda: quantization.quantize_dynamic(Recurrent()),
    "static int8": statically_quantised,
    "pruned": lambda: first_layer_under(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "weight_norm": lambda: first_layer_under(nn.utils.weight_norm),
    "spectral_norm": lambda: first_layer_under(nn.utils.spectral_norm),
    "parametrised": lambda: first_layer_under(parametrizations.spectral_norm),
    "scripted": lambda: torch.jit.script(small()),
    "traced": lambda: torch.jit.trace(small(), IMAGES),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(small())),
    "frozen int8": lambda: torch.jit.freeze(torch.jit.trace(statically_quantised(), IMAGES)),
    "exported": lambda: torch.export.export(small(), (IMAGES,)).module(),
    "arrays": lambda: Holder({"layers": [torch.randn(3).numpy()]}),
    "sparse": lambda: Holder(torch.randn(3, 3).to_sparse_csr()),
    "onnx": lambda: Holder(InferenceSession(content=torch.randn(3).numpy().tobytes())),
    "linear estimator": lambda: fitted("linear"),
    "forest": lambda: fitted("forest"),
    "bert": bert,
    "llama": llama,
    "resnet18": resnet,
    "timm": timm_model,
}


def built(build, seed=0, **options):
    torch.manual_seed(seed)
    return build(**options)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_differs_by_its_weights_and_not_by_a_call(name):
    first = of_model(built(MODELS[name]))
    again = built(MODELS[name])
    if name == "stateful":
        again.eval()
    with torch.no_grad():
        for _ in range(3):
            again(IMAGES)
    assert first.difference(of_model(again)) is None
    assert first.difference(of_model(built(MODELS[name], seed=1))) == WEIGHTS
    assert first.unseen == ()


# torch itself cannot pickle the last two.
@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"resnet18", "parametrised", "static int8"}))
def test_saving_and_loading_changes_nothing(name):
    model = built(MODELS[name])
    file = io.BytesIO()
    if isinstance(model, torch.jit.ScriptModule):
        torch.jit.save(model, file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    elif name == "exported":
        torch.export.save(torch.export.export(built(small), (IMAGES,)), file)
        loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    else:
        torch.save(model, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert difference(model, loaded) is None


def test_mode_memory_format_and_wrappers_do_not_count():
    model = small()
    first = of_model(model)
    model.train().to(memory_format=torch.channels_last).requires_grad_(False)
    assert first.difference(of_model(nn.DataParallel(torch.compile(model)))) is None
    model[0] = torch.compile(model[0])
    assert first.difference(of_model(model)) is None


@pytest.mark.parametrize("convert", [lambda m: m, torch.jit.script, torch.fx.symbolic_trace])
def test_layers_without_weights_count(convert):
    layers = [nn.Softmax(0), nn.Softmax(1), nn.LogSoftmax(0)]
    first, *others = (convert(nn.Sequential(layer)) for layer in layers)
    assert [difference(first, other) for other in others] == [MODULES, MODULES]


def test_settings_count_beside_state():
    assert difference(built(Stateful), built(Stateful, scale=2)) == MODULES
    assert difference(built(bert), built(bert, layer_norm_eps=0.1)) == MODULES
    assert difference(built(llama), built(llama, theta=5.0)) is not None


def test_a_buffer_that_only_training_updates_is_a_weight():
    class Codebook(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randn(2))
            self.register_buffer("mean", torch.randn(2), persistent=False)

        def forward(self, x):
            if self.training:
                self.codes = x

    for name in ("codes", "mean"):
        changed = built(Codebook)
        getattr(changed, name).add_(1)
        assert difference(built(Codebook), changed) == WEIGHTS


def test_a_tensor_that_forward_only_moves_is_a_weight():
    class Centred(Holder):
        def forward(self, x):
            self.held = self.held.to(x.device)
            return x - self.held

    assert difference(Centred(torch.zeros(1)), Centred(torch.ones(1))) == WEIGHTS


def test_the_users_code_and_hooks_count():
    def net(k):
        class Net(nn.Module):
            def forward(self, x):
                return self.scaled(x)

            def scaled(self, x):
                return x * k

        return Net()

    assert difference(net(1), pickle.loads(cloudpickle.dumps(net(1)))) is None
    assert difference(net(1), net(2)) == "the code of Net.forward"
    assert difference(Holder(lambda x: x + 1), Holder(lambda x: x - 1)) == MODULES
    hooked = net(1)
    hooked.register_forward_hook(lambda module, inputs, output: -output)
    assert difference(net(1), hooked) == MODULES


def test_a_transformers_model_is_the_same_from_any_folder(tmp_path):
    model = bert().model
    first = of_model(model)
    model.save_pretrained(tmp_path)
    assert first.difference(of_model(model)) is None
    assert first.difference(of_model(type(model).from_pretrained(tmp_path))) is None


def test_a_lightning_module_counts_by_its_predict_step_and_not_by_its_trainer():
    import lightning

    def module(k):
        class Lit(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = built(small)

            def predict_step(self, batch):
                return self.net(batch) * k

        return Lit()

    used = module(1)
    lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).predict(
        used, torch.utils.data.DataLoader(IMAGES)
    )
    assert difference(module(1), used) is None
    assert of_model(used).unseen == ()
    assert difference(used, module(2)) == "the code of Lit.predict_step"


def test_an_onnx_session_counts_by_its_model_or_is_named_as_unseen(tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(b"weights")
    assert (
        difference(Holder(InferenceSession(str(path))), Holder(InferenceSession(content=b"weights"))) is None
    )
    lost = Holder(InferenceSession(str(tmp_path / "gone.onnx")))
    assert of_model(lost).unseen == ("the model's attribute held (InferenceSession)",)


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_a_big_tensor_counts_to_its_last_value_in_any_layout(convert, monkeypatch):
    monkeypatch.setattr("ray_torchsource._store.identity.tensors._PIECE_BYTES", 16)
    values = torch.randn(3, 5, 7)
    changed = copy.deepcopy(values)
    changed[-1, -1, -1] += 1
    strided = values.transpose(0, 2).contiguous().transpose(0, 2)
    assert difference(Holder(convert(values)), Holder(convert(strided))) is None
    assert difference(Holder(convert(values)), Holder(convert(changed))) == WEIGHTS


def test_the_record_of_a_big_model_is_small():
    classes = [type(f"Block{n}", (Holder,), {}) for n in range(100)]
    model = nn.Sequential(*[cls(nn.Linear(1, 1)) for cls in classes * 5])
    assert len(json.dumps(of_model(model).to_json())) < 4096


SCRIPT = """
import json, sys, cloudpickle, torch
from ray_torchsource._store.identity import of_function, of_model

NAMES = {"cat", "dog", "bird", "fish"}

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)
        self.lengths = {name: len(name) for name in NAMES}

    def forward(self, x, name="cat"):
        return self.linear(x) if name in {"a", "b", "c"} or name in NAMES else x

torch.manual_seed(0)
job = (Net(), lambda x: x in NAMES)
with open(sys.argv[1], "wb") as file:
    cloudpickle.dump(job, file)
print(json.dumps((of_model(job[0]) | of_function("postprocess", job[1])).to_json()))
"""


def test_other_processes_agree_whatever_their_hash_seed_and_with_or_without_source(tmp_path):
    (script := tmp_path / "job.py").write_text(SCRIPT)
    processes = [
        subprocess.Popen(
            [sys.executable, *program, tmp_path / seed],
            env=os.environ | {"PYTHONHASHSEED": seed},
            stdout=subprocess.PIPE,
        )
        for seed, program in [("1", [script]), ("2", ["-c", SCRIPT])]
    ]
    first, second = (Identity.from_json(json.loads(process.communicate()[0])) for process in processes)
    assert first.difference(second) is None
    model, postprocess = pickle.loads((tmp_path / "1").read_bytes())
    assert first.difference(of_model(model) | of_function("postprocess", postprocess)) is None
