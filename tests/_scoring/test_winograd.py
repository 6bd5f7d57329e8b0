"""Winograd's kernels give the direct ones' outputs, and start only where a job repays them."""

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ray_torchsource as rts
from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._scoring.backend.backend import Backend
from ray_torchsource._scoring.backend.winograd import switching
from tests import examples
from tests._scoring.test_backend import Block

pytestmark = pytest.mark.skipif(not onednn.is_usable(), reason="needs an x86 CPU with AVX2")

DIRECT = "oneDNN (fused convolutions)"
WINOGRAD = "oneDNN (fused convolutions, Winograd)"
# For a row of 16 x 16 in `network()`: two layers, each with 9 products for a pixel or 36 for a tile.
SAVED_FLOPS = 2 * 2 * 64 * 64 * (9 * 256 - 36 * 16)


@pytest.fixture(autouse=True)
def _on_one_thread_without_gradients():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _repaid_by_forty_rows(monkeypatch):
    monkeypatch.setattr(switching, "REPAYING_FLOPS", 40 * SAVED_FLOPS)


def network(channels=64, wider=0, adds=True, activation=None, groups=1, **geometry):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, channels, 1),
        Block(
            3,
            groups,
            True,
            True,
            "its input" if adds else None,
            activation or nn.ReLU(),
            channels,
            **geometry,
        ),
        nn.Conv2d(channels, channels + wider, 3, groups=groups, **({"padding": 1} | geometry)),
        nn.Conv2d(channels + wider, 5, 1),
    ).eval()


def names_after_each(model, batches, expected_rows=10**9):
    """The back end's name after each batch, whose outputs it checks."""
    backend = Backend(autocast=False)
    backend.expected_rows = expected_rows
    faster = backend.faster(model)
    names = []
    for batch in batches:
        backend.used.clear()
        expected = model(batch)
        largest = float(expected.nan_to_num().abs().max())
        close = {"atol": 1e-5 * largest, "rtol": 0, "equal_nan": True, "check_stride": True}
        torch.testing.assert_close(faster(batch), expected, **close)
        names.append(backend.name)
    return names


@settings(max_examples=examples(15, release=300))
@given(
    rows=st.sampled_from([4, 5, 11]),
    height=st.sampled_from([7, 8, 11, 14]),
    width=st.sampled_from([7, 12, 15, 18]),
    channels=st.sampled_from([64, 67, 80]),
    wider=st.sampled_from([0, 13]),
    adds=st.booleans(),
    activation=st.sampled_from([nn.Identity(), nn.ReLU(), nn.ReLU6(), nn.SiLU(), nn.Hardswish(), nn.GELU()]),
)
def test_any_shape_gives_the_same(rows, height, width, channels, wider, adds, activation):
    model = network(channels, wider, adds, activation)
    batches = 5 * torch.randn(4, rows, 3, height, width)
    assert names_after_each(model, batches) == [DIRECT, DIRECT, WINOGRAD, WINOGRAD]


def test_resnet_gives_the_same():
    from torchvision.models import resnet18

    assert names_after_each(resnet18().eval(), torch.randn(3, 2, 3, 112, 112))[-1] == WINOGRAD


@pytest.mark.parametrize(
    "other", [{"channels": 32}, {"stride": 2}, {"padding": 0}, {"dilation": 2, "padding": 2}, {"groups": 2}]
)
def test_other_convolutions_stay_direct(other):
    assert names_after_each(network(adds=False, **other), torch.randn(4, 4, 3, 16, 16)) == [DIRECT] * 4


def test_without_a_known_end_it_starts_once_it_would_have_repaid():
    names = names_after_each(network(), torch.randn(11, 4, 3, 16, 16), expected_rows=0)
    assert names == [DIRECT] * 9 + [WINOGRAD] * 2


def test_only_one_shape_gets_it():
    usual, other = torch.randn(4, 3, 16, 16), torch.randn(3, 3, 16, 16)
    names = names_after_each(network(), [usual] * 3 + [other] * 3 + [usual])
    assert names[2:] == [WINOGRAD, DIRECT, DIRECT, DIRECT, WINOGRAD]


def test_only_one_count_of_threads_gets_it():
    def batches():
        for threads in 1, 1, 1, 2, 2, 2, 1:
            torch.set_num_threads(threads)
            yield torch.randn(4, 3, 16, 16)

    assert names_after_each(network(), batches())[2:] == [WINOGRAD, DIRECT, DIRECT, DIRECT, WINOGRAD]


def test_a_nan_reaches_only_the_pixels_that_it_does_in_torch():
    batches = torch.randn(5, 4, 3, 16, 16)
    batches[3, 1, 0, 5, 5] = torch.nan
    assert names_after_each(network(), batches)[2:] == [WINOGRAD, "torch", WINOGRAD]


def test_it_stays_direct_on_many_threads_and_without_numbas_compiler(monkeypatch):
    batches = torch.randn(3, 4, 3, 16, 16)
    torch.set_num_threads(4)
    assert names_after_each(network(), batches) == [DIRECT] * 3
    torch.set_num_threads(1)
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert names_after_each(network(), batches) == [DIRECT] * 3


@pytest.mark.parametrize(("rows", "name"), [(36, DIRECT), (64, WINOGRAD)])
def test_a_job_gets_it_by_its_length(rows, name):
    model, photos = network(), torch.randn(rows, 3, 16, 16)
    result = rts.predict(model, list(photos), engine="local", device="cpu", num_workers=0, batch_size=4)
    assert result.report().backend == name
    np.testing.assert_allclose(result.to_arrow()["predictions"].to_pylist(), model(photos), atol=1e-4)
