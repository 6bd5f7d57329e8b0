import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ray_torchsource._scoring.winograd import Winograd, suited


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@settings(max_examples=60)
@given(
    size=st.tuples(st.integers(1, 40), st.integers(6, 14), st.integers(6, 14)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    bias=st.booleans(),
    layout=st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_it_gives_the_layers_own_output(size, padding, bias, layout):
    torch.manual_seed(0)
    layer = nn.Conv2d(5, 7, 3, padding=padding, bias=bias)
    images = torch.randn(size[0], 5, *size[1:]).contiguous(memory_format=layout)
    found, expected = Winograd(layer)(images), layer(images)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * expected.abs().max())
    assert not torch.equal(found, expected)  # Or the layer itself has run.


@pytest.mark.parametrize("case", ["nan", "inf", "no rows", "no batch", "tiny", "new weight", "autocast"])
def test_what_it_cannot_do_as_well_is_left_to_the_layer(case):
    layer, images = nn.Conv2d(4, 4, 3, padding=1), torch.randn(4, 4, 16, 16)
    forward = Winograd(layer)
    if case in ("nan", "inf"):
        images[1, 2, 5, 5] = float(case)
    if case == "new weight":
        layer.weight = nn.Parameter(-layer.weight)
    images = {"no rows": images[:0], "no batch": images[0], "tiny": images[..., :3, :]}.get(case, images)
    with torch.autocast("cpu", enabled=case == "autocast"):
        torch.testing.assert_close(forward(images), layer(images), rtol=0, atol=0, equal_nan=True)


def test_only_plain_wide_layers_suit_it_and_only_so_many():
    others = [
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
        {"dtype": torch.float64},
    ]
    layers = [nn.Conv2d(256, 256, 3, **options) for options in others]
    assert not list(suited([*layers, nn.Conv2d(256, 256, 1), nn.Conv2d(64, 256, 3)]))
    assert len(list(suited([nn.Conv2d(512, 512, 3)] * 20))) == 7
