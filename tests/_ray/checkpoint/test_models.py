"""What comes back from a checkpoint is the model that went in."""

import io
import os
import threading
import zipfile

import pytest
import torch
from ray.train import Checkpoint
from torch import nn

from ray_torchsource import TorchCheckpoint
from tests._ray.checkpoint import trusted


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def same_weights(left, right):
    pairs = zip(left.state_dict().values(), right.state_dict().values(), strict=True)
    return all(torch.equal(a, b) and a.dtype == b.dtype for a, b in pairs)


class Wrapper(nn.Module):
    """Holds its child under the name that DDP or torch.compile gives it."""

    def __init__(self, name, child):
        super().__init__()
        self.add_module(name, child)


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_model_is_copied_as_it_was_when_the_checkpoint_was_made():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 2)
    whole, weights = TorchCheckpoint.from_model(model), TorchCheckpoint.from_state_dict(model.state_dict())
    nn.init.constant_(model.weight, 5)
    nn.init.constant_(whole.get_model().weight, 7)
    assert whole.get_model().weight.item() == 2
    assert weights.get_model(nn.Linear(1, 1, bias=False)).weight.item() == 2


def test_a_local_class_tied_weights_and_bfloat16_survive(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
            self.b.weight = self.a.weight

    model = Tied().bfloat16()
    loaded = trusted(TorchCheckpoint.from_model(model).to_uri(tmp_path)).get_model()
    assert same_weights(loaded, model)
    assert loaded.a.weight is loaded.b.weight


def test_a_factory_runs_only_in_get_model(tmp_path):
    def factory():
        (tmp_path / "ran").touch()
        return nn.Linear(5, 6)

    uri = TorchCheckpoint.from_model(factory).to_uri(tmp_path / "saved")
    checkpoint = trusted(uri)._portable()
    assert not (tmp_path / "ran").exists()
    assert checkpoint.get_model().out_features == 6


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel, lambda m: Wrapper("_orig_mod", m)])
def test_weights_load_with_or_without_prefixes(prefix, wrap):
    model, target = network(), wrap(network())
    state = {prefix + name: value for name, value in model.state_dict().items()}
    assert TorchCheckpoint.from_state_dict(state).get_model(target) is target
    assert same_weights(target, model)


def test_models_compiled_whole_or_in_part_load_into_plain_ones_and_back():
    model = network()
    compiled = torch.compile(model, backend="eager")
    partly = nn.Sequential(torch.compile(model[0], backend="eager"), model[1], model[2])
    assert type(TorchCheckpoint.from_model(compiled).get_model()) is nn.Sequential
    for source in (compiled, partly):
        assert same_weights(TorchCheckpoint.from_state_dict(source.state_dict()).get_model(network), model)
    other = network()
    assert same_weights(TorchCheckpoint.from_state_dict(other.state_dict()).get_model(partly), other)


@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel])
def test_a_child_named_module_is_not_taken_for_a_prefix(wrap):
    model = Wrapper("module", network())
    checkpoint = TorchCheckpoint.from_state_dict(wrap(model).state_dict())
    assert same_weights(checkpoint.get_model(Wrapper("module", network())), model)


def test_weights_saved_on_cuda_load_on_the_cpu(tmp_path):
    # A file from a GPU differs only in the device that its pickle names for each storage.
    model, buffer = network(), io.BytesIO()
    torch.save(model.state_dict(), buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(tmp_path / "model.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    devices = set()
    torch.load(tmp_path / "model.pt", map_location=lambda storage, device: devices.add(device) or storage)
    assert devices == {"cuda:0"}
    assert same_weights(trusted(tmp_path).get_model(network()), model)


@pytest.mark.gpu
def test_a_model_on_a_gpu_comes_back_on_the_cpu():
    model = network().cuda()
    loaded = TorchCheckpoint.from_model(model).get_model()
    assert {parameter.device.type for parameter in loaded.parameters()} == {"cpu"}
    assert same_weights(loaded, model.cpu())


@pytest.mark.parametrize(
    ("name", "key", "beside"),
    [
        ("weights.PTH", None, "notes.txt"),
        ("model.pt", None, "optimizer.pt"),
        ("last.ckpt", "state_dict", None),
        ("state", "model_state_dict", None),
    ],
)
def test_a_plain_ray_checkpoint_loads_with_a_model(tmp_path, name, key, beside):
    model = network()
    torch.save({key: model.state_dict(), "epoch": 3} if key else model.state_dict(), tmp_path / name)
    if beside:
        (tmp_path / beside).write_text("other")
    plain = Checkpoint.from_directory(tmp_path)
    plain.set_metadata({"epoch": 3})
    checkpoint = TorchCheckpoint(plain.path, plain.filesystem)
    assert same_weights(checkpoint.get_model(network()), model)
    assert checkpoint.get_preprocessor() is None


def test_a_state_dict_never_runs_pickled_code(tmp_path):
    state = {"weight": RunsCode(str(tmp_path / "ran"))}
    with pytest.raises(TypeError, match=r"only a pickle can restore \(\w+\.mkdir\)"):
        TorchCheckpoint.from_state_dict(state)
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"model\.pt is damaged, or holds more than tensors"):
        trusted(tmp_path).get_model(network())
    assert not (tmp_path / "ran").exists()


def test_a_whole_model_ignores_the_model_argument_and_says_so():
    with pytest.warns(UserWarning, match="model= is ignored"):
        assert TorchCheckpoint.from_model(nn.Linear(1, 9)).get_model(network()).out_features == 9


def test_misuse_names_the_cause(tmp_path):
    weights = TorchCheckpoint.from_state_dict(network().state_dict())
    with pytest.raises(ValueError, match=r"only weights. Pass model="):
        weights.get_model()
    with pytest.raises(ValueError, match=r"(?s)do not fit.*Missing key.*weight"):
        weights.get_model(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="call from_state_dict"):
        TorchCheckpoint.from_model(network().state_dict())
    with pytest.raises(TypeError, match="but got Sequential"):
        TorchCheckpoint.from_state_dict(network())
    with pytest.raises(TypeError, match="but got NoneType"):
        TorchCheckpoint.from_model(lambda: None).get_model()
    with pytest.raises(TypeError, match="wrap it in BatchMapper"):
        TorchCheckpoint.from_model(network(), preprocessor=len)
    locked = network()
    locked.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be pickled.*Pass a function"):
        TorchCheckpoint.from_model(locked)
    for name in ("a.pt", "b.pt"):
        torch.save({}, tmp_path / name)
    with pytest.raises(ValueError, match=r"one state dict file.*\['a.pt', 'b.pt'\]"):
        trusted(tmp_path).get_model(network())
