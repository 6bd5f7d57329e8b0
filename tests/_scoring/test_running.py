import dataclasses
import itertools
import warnings

import numpy as np
import pytest
import torch

from ray_torchsource._core import timing
from ray_torchsource._core.device import resolve_device
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._scoring import running
from ray_torchsource._scoring.inputs import argument_names
from ray_torchsource._scoring.outputs import name_outputs
from tests.gpus import pretend_streams

X = torch.ones(2, 3)


def run_batches(model, *given, **options):
    return running.run_batches(lambda batch: name_outputs(model(batch)), *given, **options)


@pytest.fixture(params=["cpu", "streams", pytest.param("auto", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "streams":
        pretend_streams(monkeypatch)
        return torch.device("cpu")
    return resolve_device(request.param)


@dataclasses.dataclass
class Heads:
    logits: torch.Tensor
    unused: None = None


class Masked(torch.nn.Module):
    def forward(self, ids, mask):
        return ids * mask


@pytest.mark.parametrize(
    ("output", "names"),
    [
        (X, ["predictions"]),
        ({"a": X, "b": None}, ["a"]),
        ((X, X), ["predictions_0", "predictions_1"]),
        (Heads(X), ["logits"]),
        ({"logits": X, "hidden": (X, X)}, ["logits", "hidden_0", "hidden_1"]),
        ([{"boxes": X, "labels": X}] * 2, ["pred_boxes", "pred_labels"]),
        (["cat", "dog"], ["predictions"]),
    ],
)
def test_each_kind_of_output_gets_its_column_names(output, names):
    assert list(name_outputs(output)) == names


def test_a_loss_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="'loss' is one value for a whole batch"):
        assert list(name_outputs({"loss": X.sum(), "logits": X})) == ["logits"]


@pytest.mark.filterwarnings("ignore:The output")
@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (None, "returned None"),
        (X.sum(), "Keep the batch dimension"),
        ({"cache": object()}, r"'cache' is a object.*call_model"),
        ({"a": (X,), "a_0": X}, "both be the column 'a_0'"),
        ([{str(n): X} for n in range(300)], "300 different keys in one batch"),
    ],
)
def test_an_output_that_is_no_column_is_refused(output, cause):
    with pytest.raises(ValueError, match=cause):
        name_outputs(output)


def test_outputs_equal_a_plain_loop(device):
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 4)).to(device)
    batches = torch.rand(1000, 64, generator=torch.Generator().manual_seed(0)).split(48)
    outputs = [output["predictions"] for output in run_batches(model, batches, device)]
    with torch.no_grad():
        expected = [model(batch.to(device)).cpu().numpy() for batch in batches]
    np.testing.assert_allclose(np.concatenate(outputs), np.concatenate(expected), atol=1e-6)


def test_a_model_may_reuse_its_output_buffer(device):
    buffer = torch.zeros(2, device=device)
    outputs = list(run_batches(buffer.copy_, [torch.full((2,), float(n)) for n in range(5)], device))
    assert [output["predictions"].tolist() for output in outputs] == [[n, n] for n in range(5)]


def test_no_grad_and_autocast_hold_for_the_model_alone(device):
    layer, seen = torch.nn.Linear(3, 2).to(device), []

    def model(x):
        seen.append((not torch.is_grad_enabled(), layer(x).dtype))
        return layer(x)

    for output in run_batches(model, [X, X], device, autocast=torch.bfloat16):
        assert output["predictions"].dtype == np.float32
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled(device.type)
    assert seen == [(True, torch.bfloat16)] * 2


def test_rows_of_different_sizes_come_back_as_arrays(device):
    batch = [torch.ones(0, 4), torch.ones(3, 4)]
    (output,) = run_batches(lambda rows: [{"boxes": row * 2} for row in rows], [batch], device)
    assert [(row.shape, row.sum()) for row in output["pred_boxes"]] == [((0, 4), 0), ((3, 4), 24)]


def test_argument_names_are_found_through_torchscript():
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(Masked(), (X, X))
    assert argument_names(Masked()) == argument_names(traced) == {"ids", "mask"}


def test_a_nested_phase_does_not_count_towards_the_outer_one(monkeypatch):
    monkeypatch.setattr(timing.time, "perf_counter", itertools.count().__next__)
    watch = Stopwatch()
    with watch.phase("outer"), watch.phase("inner"):
        pass
    monkeypatch.undo()
    assert watch.seconds == {"outer": 2, "inner": 1}
