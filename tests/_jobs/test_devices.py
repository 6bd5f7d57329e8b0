"""Whole jobs on each kind of GPU, with stand-ins where there is none."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import ray_torchsource as rts
from tests.gpus import pretend_mps, pretend_streams


def predictions(model, data, **options):
    return np.stack(rts.predict(model, data, engine="local", **options).to_pandas()["predictions"])


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "MPS backend out of memory (MPS allocated: 17.94 GiB)",
        "Invalid buffer size: 36.00 GiB",
    ],
)
def test_a_library_that_cannot_allocate_halves_the_batch_once_the_cache_is_released(monkeypatch, text):
    pretend_mps(monkeypatch)
    released = []
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: released.append(True))

    class Hungry(nn.Module):
        def forward(self, x):
            if len(x) > 4 or not released:
                raise RuntimeError(text)
            return x * 2

    found = predictions(Hungry(), TensorDataset(torch.arange(20)), batch_size=16, num_workers=0)
    assert found.tolist() == list(range(0, 40, 2))


@pytest.mark.parametrize(("dtype", "is_moved"), [(torch.float32, True), (torch.float64, False)])
def test_on_a_mac_a_model_scores_on_mps_unless_it_has_float64_weights(monkeypatch, dtype, is_moved):
    moved = pretend_mps(monkeypatch)
    model = nn.Linear(3, 2, dtype=dtype)
    x = torch.rand(10, 3, dtype=dtype)
    found = predictions(model, TensorDataset(x), num_workers=0)
    np.testing.assert_allclose(found, model(x).detach(), atol=1e-6)
    assert bool(moved) == is_moved


def test_with_streams_the_workers_batches_are_pinned_and_the_rows_are_the_loops(monkeypatch):
    log = pretend_streams(monkeypatch)
    model = nn.Linear(2**12, 2)
    x = torch.rand(40, 2**12)
    found = predictions(model, TensorDataset(x), batch_size=8, num_workers=1, device="cpu")
    np.testing.assert_allclose(found, model(x).detach(), atol=1e-5)
    assert log[0] == "pin on main"
    assert log.count("side waits for main") == log.count("host waits") >= 5
