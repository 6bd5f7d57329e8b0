"""Whole jobs on each kind of GPU, with stand-ins where there is none."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

import ray_torchsource as rts
from ray_torchsource._core.device import resolve_device
from tests.gpus import OnCuda, pretend_cuda_has_started, pretend_mps, pretend_streams, use_cuda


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


class Samples:
    """From the index `first` on, each is made by `use`."""

    def __init__(self, use=lambda: None, first=0):
        self.use = use
        self.first = first

    def __len__(self):
        return 120

    def __getitem__(self, index):
        if index >= self.first:
            self.use()
        return torch.full((2**15,), index)  # So large that they take several chunks.


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


def collate_on_cuda(samples):
    use_cuda()
    return default_collate(samples)


def expand_on_cuda(sample):
    if sample[0] >= 90:
        use_cuda()
    yield sample


def use_an_inherited_tensor():
    if torch.cuda._is_in_bad_fork():
        raise torch.AcceleratorError("CUDA error: initialization error")


def use_cuda_in_a_library():
    try:
        use_cuda()
    except RuntimeError as error:
        raise OSError("cannot decode") from error


USES_OF_CUDA = {
    "collate_fn": lambda: (Samples(), {"collate_fn": collate_on_cuda}),
    "collate_fn of a stream": lambda: (Stream(Samples()), {"collate_fn": collate_on_cuda}),
    "every sample": lambda: (Samples(use_cuda), {}),
    "late samples": lambda: (Samples(use_cuda, first=90), {}),
    "late samples in threads": lambda: (Samples(use_cuda, first=90), {"io_threads": 2}),
    "late samples of a stream": lambda: (Stream(Samples(use_cuda, first=90)), {}),
    "expand": lambda: (Samples(), {"expand": expand_on_cuda}),
    "a hidden tensor": lambda: (Samples(use_an_inherited_tensor, first=90), {}),
    "a library": lambda: (Samples(use_cuda_in_a_library, first=90), {}),
    "tensors": lambda: (Subset(torch.arange(120)[:, None].as_subclass(OnCuda), range(120)), {}),
}


@pytest.mark.parametrize("use", USES_OF_CUDA)
def test_what_uses_cuda_is_fetched_outside_the_forks_and_no_sample_is_blamed(monkeypatch, caplog, use):
    pretend_cuda_has_started(monkeypatch)
    data, options = USES_OF_CUDA[use]()
    found = predictions(
        lambda x: x[:, 0], data, batch_size=8, num_workers=2, max_errors=200, device="cpu", **options
    )
    assert found.tolist() == list(range(120))
    assert caplog.text.count("uses the GPU") == 1


@pytest.mark.parametrize("call", [None, lambda model, batch: model(batch)], ids=["a function", "call"])
def test_a_model_without_a_device_gets_its_batches_where_collate_fn_has_put_them(call):
    def devices(batch):
        return [batch.device.type] * len(batch)

    def collate(samples):
        return torch.tensor(samples, device="meta")

    assert predictions(devices, [1, 2], call=call, collate_fn=collate, num_workers=0).tolist() == ["meta"] * 2


def test_a_model_on_the_gpu_that_a_dataset_only_holds_costs_no_workers(monkeypatch, caplog):
    pretend_cuda_has_started(monkeypatch)
    data = Samples()
    data.model = nn.Module()
    data.model.register_buffer("scale", torch.ones(1).as_subclass(OnCuda))
    assert predictions(lambda x: x[:, 0], data, num_workers=1, device="cpu").tolist() == list(range(120))
    assert "uses the GPU" not in caplog.text


@pytest.mark.release
def test_with_a_worker_init_fn_a_spawned_worker_uses_cuda(monkeypatch):
    class Scaled(Samples):
        scale = 1

        def __getitem__(self, index):
            return super().__getitem__(index) * self.scale

    def init(_):
        Scaled.scale = 100

    pretend_cuda_has_started(monkeypatch)
    loader = DataLoader(Scaled(use_cuda, first=90), batch_size=8, num_workers=2, worker_init_fn=init)
    assert predictions(lambda x: x[:, 0], loader, device="cpu").tolist() == list(range(0, 12000, 100))


@pytest.mark.gpu
@pytest.mark.parametrize("use", ["collate_fn", "tensors", "records"])
def test_on_a_real_gpu_a_dataset_and_a_collate_fn_may_use_it(use):
    device = resolve_device("auto")
    x = torch.rand(200, 8)
    model = nn.Linear(8, 2)
    data = {"collate_fn": list(x), "tensors": TensorDataset(x.to(device)), "records": list(x.to(device))}[use]
    collate_fn = (lambda samples: torch.stack(samples).to(device)) if use == "collate_fn" else None
    found = predictions(model, data, collate_fn=collate_fn, num_workers=2)
    np.testing.assert_allclose(found, model(x).detach(), atol=2e-3)


def test_the_loader_skips_no_sample_for_using_cuda_in_a_fork(monkeypatch):
    pretend_cuda_has_started(monkeypatch)
    loader = DataLoader(Samples(use_cuda, first=90), 8, num_workers=1)
    with pytest.raises(RuntimeError, match="must use the 'spawn' start method"):
        list(rts.setup_dataloader(loader, max_errors=200, device=None))
