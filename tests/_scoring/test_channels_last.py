"""The speed-up runs on a copy, and gives the model's own outputs for every input."""

import copy

import pytest
import torch
from torch import nn

from ray_torchsource._core.device import gpu_type
from ray_torchsource._scoring.backend.channels_last import with_channels_last


def convolutions(*first):
    return nn.Sequential(*first, *(nn.Conv2d(3, 3, 3, padding=1) for _ in range(4)))


class Around(nn.Module):
    def __init__(self, net, call):
        super().__init__()
        self.net, self.call = net, call

    def forward(self, x):
        return self.call(self.net, x)


def assert_gives_the_same(model, x):
    before = copy.deepcopy(model.eval())
    faster = with_channels_last(model, autocast=False)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(faster(x.clone()), before(x.clone()), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0, check_stride=True)
    assert not any("forward" in vars(layer) for layer in model.modules())
    return faster


@pytest.mark.parametrize(
    ("first", "call"),
    [
        ((), lambda net, x: net(x).view(len(x), -1)),
        ((), lambda net, x: net(x).as_strided((len(x), 5), (1, 1))),
        ((), lambda net, x: net[1](net[0](x)).view(len(x), -1)),
        ((), lambda net, x: net(input=x) + net(x[0])),
        ((), torch.inference_mode()(lambda net, x: net(x))),
        ((nn.LeakyReLU(inplace=True),), lambda net, x: net(x) + x),
    ],
)
def test_the_users_code_around_a_network_sees_no_difference(first, call):
    model = Around(convolutions(*first), call)
    assert assert_gives_the_same(model, torch.randn(2, 3, 6, 6)) is not model


def test_a_write_to_a_weight_between_two_calls_is_seen():
    model, x = convolutions().eval(), torch.randn(2, 3, 6, 6)
    faster = assert_gives_the_same(model, x)
    model[1].weight.data.mul_(2)
    with torch.no_grad():
        torch.testing.assert_close(faster(x), model(x), atol=1e-4, rtol=1e-4)


def test_resnet_runs_in_the_other_layout(monkeypatch):
    from torchvision.models import resnet18

    faster = assert_gives_the_same(resnet18(), x := torch.rand(2, 3, 32, 32))
    layouts, convolve = set(), nn.functional.conv2d

    def noting(images, weight, *others):
        layouts.add(weight.is_contiguous(memory_format=torch.channels_last))
        return convolve(images, weight, *others)

    monkeypatch.setattr(nn.functional, "conv2d", noting)
    with torch.no_grad():
        faster(x)
    assert layouts == {True}


def test_a_model_with_hooks_state_or_layers_of_its_own_runs_as_it_is():
    class Counting(Around):
        def forward(self, x):
            self.calls = 1
            return self.net(x)

    (hooked := convolutions())[2].register_forward_hook(lambda *_: None)
    for model in hooked, Counting(convolutions(), None), convolutions(Around(nn.Identity(), None)):
        assert with_channels_last(model, autocast=False) is model


@pytest.mark.gpu
@pytest.mark.skipif(gpu_type() == "mps", reason="MPS keeps its layout")
def test_on_a_gpu_only_half_precision_takes_it():
    from torchvision.models import resnet18

    model, x = resnet18().to(gpu_type()).eval(), torch.rand(16, 3, 224, 224, device=gpu_type())
    assert with_channels_last(model, autocast=False) is model
    with torch.no_grad(), torch.autocast(gpu_type()):
        expected = model(x)
        assert (
            with_channels_last(model, autocast=True)(x) - expected
        ).abs().max() < 5e-2 * expected.abs().max()
