import copy

import pytest
import torch
from torch import nn

from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.tuning import ROUNDING, Tuner


class Net(nn.Module):
    def __init__(self, ending):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.ending = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), ending
        self.norm.running_mean.uniform_(1, 2)

    def forward(self, x):
        return self.ending(raw := self.conv(x.mul_(2)), self.norm(raw))


def tuned(ending, seconds, monkeypatch):
    """What was kept, after three batches that each gave the untouched model's outputs."""
    model, clock = Net(ending).eval(), iter(seconds)
    untouched, tuner = copy.deepcopy(model), Tuner(model, torch.device("cpu"))
    monkeypatch.setattr(Tuner, "_seconds", lambda *_: next(clock))
    with torch.inference_mode():
        for rows in 6, 5, 7:
            x = torch.rand(rows, 3, 9, 9) + rows
            found = tuner.run(Batch(x.clone(), rows), lambda batch: {"y": model(batch.value)})["y"]
            torch.testing.assert_close(found, untouched(x), atol=1e-4, rtol=1e-4)
    kept = list(tuner.kept)
    tuner.undo()
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), atol=0, rtol=0, check_stride=True)
    return kept


@pytest.mark.parametrize(
    ("ending", "seconds", "kept"),
    [
        (lambda raw, y: y, [3, 2, 1], ["channels_last", "folded batch norm"]),
        (lambda raw, y: y, [3, 4, 2], ["folded batch norm"]),
        (lambda raw, y: y, [3, 3, 3], []),
        (lambda raw, y: y + raw, [3, 2, 1], ["channels_last"]),
        (lambda raw, y: y.view(len(y), -1), [3, 2, 1], ["folded batch norm"]),
        (lambda raw, y: y.view(7, -1) if len(y) == 7 else y, [3, 2, 1], []),
    ],
)
def test_a_change_is_kept_only_where_it_is_faster_and_changes_no_output(ending, seconds, kept, monkeypatch):
    assert tuned(ending, seconds, monkeypatch) == kept


def test_resnet_takes_every_change_on_a_cpu_and_is_given_back_without_them(monkeypatch):
    from torchvision.models import resnet18

    model, x, clock = resnet18().eval(), torch.rand(4, 3, 128, 128), iter([4, 3, 2, 1])
    tuner = Tuner(model, x.device)
    monkeypatch.setattr(Tuner, "_seconds", lambda *_: next(clock))
    with torch.inference_mode():
        expected = model(x)
        for _ in range(2):
            found = tuner.run(Batch(x, len(x)), lambda batch: {"y": model(batch.value)})["y"]
        assert tuner.kept == ["channels_last", "folded batch norm", "Winograd's method"]
        assert (found - expected).abs().max() < ROUNDING * expected.abs().max()
        tuner.undo()
        assert torch.equal(model(x), expected)


@pytest.mark.parametrize("case", ["exact", "inexact", "autocast"])
def test_winograds_method_is_checked_on_small_maps_too_and_not_tried_under_autocast(case, monkeypatch):
    model, x = nn.Conv2d(128, 128, 3, padding=1), torch.rand(32, 128, 4, 4)
    tuner = Tuner(model, x.device)
    monkeypatch.setattr(Tuner, "_seconds", lambda *_: 1 if "forward" in vars(model) else 2)
    # With the plain layer's output taken off, only rounding is left.
    plain = (case == "inexact") * nn.functional.conv2d(x, model.weight, model.bias, padding=1).detach()

    def call(batch):
        y = model(batch.value)
        return {"y": y - plain[: len(y)]}

    with torch.inference_mode(), torch.autocast("cpu", enabled=case == "autocast"):
        tuner.run(Batch(x, len(x)), call)
    assert ("Winograd's method" in tuner.kept) == (case == "exact")


@pytest.mark.gpu
def test_resnet_on_a_gpu_is_tuned_within_its_own_rounding():
    from torchvision.models import resnet18

    model, x = resnet18().cuda().eval(), torch.rand(128, 3, 224, 224, device="cuda")
    tuner = Tuner(model, x.device)
    with torch.inference_mode():
        expected = model(x)
        for _ in range(3):
            found = tuner.run(Batch(x, len(x)), lambda batch: {"y": model(batch.value)})["y"]
    assert "folded batch norm" in tuner.kept
    assert (found - expected).abs().max() < 5e-3 * expected.abs().max()
