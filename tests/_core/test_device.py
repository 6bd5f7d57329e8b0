from collections import UserDict

import pytest
import torch

from ray_torchsource._core.device import one_ahead, prefetch_to_device, resolve_device


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 0)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE", raising=False)


def test_without_cuda_auto_is_the_cpu_and_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_device("auto") == resolve_device(None) == resolve_device("cpu") == torch.device("cpu")
    with pytest.raises(ValueError, match=r"'cuda:1' needs CUDA.*'auto'"):
        resolve_device("cuda:1")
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
        monkeypatch.setenv(name, value)
    assert resolve_device("auto") == resolve_device("cuda") == torch.device("cuda", index)
    assert resolve_device("cuda:3") == torch.device("cuda", 3)


def test_a_device_that_the_process_chose_wins(four_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert resolve_device("auto") == torch.device("cuda", 3)


def test_choosing_device_0_counts_unless_the_model_is_on_the_launchers_device(four_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 0)
    assert resolve_device("auto") == torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: index == 1)
    assert resolve_device("auto") == torch.device("cuda", 1)


def test_a_ray_train_worker_without_a_gpu_stays_on_the_cpu(four_gpus, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    assert resolve_device("auto") == torch.device("cpu")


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
def test_sparse_packed_and_empty_tensors_reach_the_gpu():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    batch = [torch.eye(3).to_sparse(), packed, torch.empty(0, 4)]
    ((sparse, packed, empty),) = prefetch_to_device([batch], resolve_device("auto"))
    assert sparse.is_cuda and packed.data.is_cuda and empty.is_cuda
    assert packed.batch_sizes.is_cpu
    assert torch.equal(sparse.to_dense().cpu(), torch.eye(3))


@pytest.mark.gpu
def test_a_mapping_with_its_own_to_is_pinned_and_every_pass_shares_one_stream():
    class Encoding(UserDict):
        def to(self, device):
            assert self["ids"].is_cuda
            return self

    def one_pass():
        (moved,) = prefetch_to_device([Encoding(ids=torch.ones(2**22))], resolve_device("auto"))
        assert type(moved) is Encoding and moved["ids"].sum() == 2**22
        return torch.cuda.memory_reserved()

    reserved = [one_pass() for _ in range(40)]
    assert reserved[-1] == reserved[5]
