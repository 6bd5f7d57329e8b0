from collections import UserDict

import pytest
import torch

from ray_torchsource._core import tree
from ray_torchsource._core.device import one_ahead, prefetch_to_device, resolve_device
from tests.gpus import needs_streams, pretend_gpus, pretend_mps, pretend_streams


@pytest.fixture(params=["cuda", "xpu"])
def four_gpus(request, monkeypatch):
    return pretend_gpus(monkeypatch, request.param, 4)


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_without_a_gpu_auto_is_the_cpu_and_a_gpu_is_refused(monkeypatch, kind):
    pretend_gpus(monkeypatch, kind, 0)
    assert resolve_device("auto") == resolve_device(None) == resolve_device("cpu") == torch.device("cpu")
    with pytest.raises(ValueError, match=rf"'{kind}:0' needs {kind.upper()}.*'auto'"):
        resolve_device(f"{kind}:0")
    with pytest.raises(ValueError, match="but got 'gpu'"):
        resolve_device("gpu")


@pytest.mark.parametrize(
    ("environment", "index"),
    [
        ({}, 0),
        ({"LOCAL_RANK": "2"}, 2),
        ({"LOCAL_RANK": "-1"}, 0),
        ({"LOCAL_RANK": "5"}, 1),
        ({"LOCAL_RANK": "1", "ACCELERATE_TORCH_DEVICE": "cuda:0"}, 0),
    ],
)
def test_auto_follows_the_launcher(four_gpus, monkeypatch, environment, index):
    for name, value in environment.items():
        monkeypatch.setenv(name, value.replace("cuda", four_gpus))
    assert resolve_device("auto") == resolve_device(four_gpus) == torch.device(four_gpus, index)
    assert resolve_device(f"{four_gpus}:3") == torch.device(four_gpus, 3)


def test_a_device_that_the_process_chose_wins(four_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.get_device_module(four_gpus), "current_device", lambda: 3)
    assert resolve_device("auto") == torch.device(four_gpus, 3)


def test_choosing_device_0_counts_unless_the_model_is_on_the_launchers_device(four_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.get_device_module(four_gpus), "is_initialized", lambda: True)
    monkeypatch.setattr(torch.get_device_module(four_gpus), "memory_reserved", lambda index: 0)
    assert resolve_device("auto") == torch.device(four_gpus, 0)
    monkeypatch.setattr(torch.get_device_module(four_gpus), "memory_reserved", lambda index: index == 1)
    assert resolve_device("auto") == torch.device(four_gpus, 1)


def test_a_ray_train_worker_without_a_gpu_stays_on_the_cpu(four_gpus, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    assert resolve_device("auto") == torch.device("cpu")


def test_on_a_mac_auto_is_its_gpu_and_cuda_is_refused(monkeypatch):
    pretend_gpus(monkeypatch, "mps", 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert resolve_device("auto") == resolve_device("mps") == torch.device("mps", 0)
    with pytest.raises(ValueError, match="needs CUDA"):
        resolve_device("cuda")


def test_float64_goes_to_mps_as_float32_and_that_is_said(monkeypatch, caplog):
    pretend_mps(monkeypatch)
    tree._warn_of_narrowing.cache_clear()
    batches = [{"x": torch.tensor([0.5], dtype=torch.float64), "id": torch.tensor([2**60])}] * 2
    for batch in prefetch_to_device(batches, resolve_device("auto")):
        assert (batch["x"].dtype, batch["x"].item(), batch["id"].item()) == (torch.float32, 0.5, 2**60)
    assert caplog.text.count("MPS has no float64") == 1


def test_a_copy_runs_on_the_side_stream_and_the_consumer_waits_for_it(monkeypatch):
    log = pretend_streams(monkeypatch)
    batches = prefetch_to_device([torch.zeros(2), torch.ones(2)], torch.device("cpu"))
    assert next(batches).tolist() == [0, 0]
    upload = ["pin on side", "side records"]
    assert log == [*upload, *upload, "main waits for side", "memory is kept for main"]
    assert [batch.tolist() for batch in batches] == [[1, 1]]


def test_other_devices_get_each_batch_without_reading_ahead():
    source = iter([{"x": torch.ones(2), "name": "a"}, "next"])
    batch = next(prefetch_to_device(source, torch.device("meta")))
    assert (batch["x"].device.type, batch["name"], next(source)) == ("meta", "a", "next")


def test_one_ahead_holds_one_item_and_delivers_it_before_an_error():
    made, seen = [], []

    def items():
        for number in range(3):
            made.append(number)
            yield number
        raise OSError("disk")

    with pytest.raises(OSError, match="disk"):
        for item in one_ahead(items()):
            seen.append((item, len(made)))
    assert seen == [(0, 2), (1, 3), (2, 3)]
    assert list(one_ahead([])) == []
    assert list(one_ahead("abc")) == ["a", "b", "c"]


@pytest.mark.gpu
@needs_streams
@pytest.mark.parametrize("pinned", [False, True])
def test_batches_stay_intact_behind_a_busy_gpu_and_a_reused_host_buffer(pinned):
    device = resolve_device("auto")
    buffer = torch.empty(2**22, dtype=torch.int32, pin_memory=pinned)
    load = torch.rand(4096, 4096, device=device)
    extremes = []
    for batch in prefetch_to_device(({"x": buffer.fill_(n), "n": n} for n in range(40)), device):
        # The consumer's stream falls far behind, so memory that is reused too early shows as another value.
        for _ in range(4):
            load @ load
        extremes.append(torch.stack([batch["x"].min(), batch["x"].max()]))
    assert torch.stack(extremes).tolist() == [[n, n] for n in range(40)]


@pytest.mark.gpu
@needs_streams
def test_sparse_packed_and_empty_tensors_reach_the_gpu():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    batch = [torch.eye(3).to_sparse(), packed, torch.empty(0, 4)]
    ((sparse, packed, empty),) = prefetch_to_device([batch], resolve_device("auto"))
    assert not (sparse.is_cpu or packed.data.is_cpu or empty.is_cpu)
    assert packed.batch_sizes.is_cpu
    assert torch.equal(sparse.to_dense().cpu(), torch.eye(3))


@pytest.mark.gpu
@needs_streams
def test_a_mapping_with_its_own_to_is_pinned_and_every_pass_shares_one_stream():
    class Encoding(UserDict):
        def to(self, device):
            assert not self["ids"].is_cpu
            return self

    def one_pass():
        (moved,) = prefetch_to_device([Encoding(ids=torch.ones(2**22))], resolve_device("auto"))
        assert type(moved) is Encoding and moved["ids"].sum() == 2**22
        return torch.accelerator.memory_reserved()

    reserved = [one_pass() for _ in range(40)]
    assert reserved[-1] == reserved[5]
