"""Stand-ins for GPUs, so that the code for them runs on the CPU too."""

import contextlib
import functools
import os
from types import SimpleNamespace

import pytest
import torch

from ray_torchsource._core import device

needs_streams = pytest.mark.skipif(device.gpu_type() == "mps", reason="MPS has no streams or pinned memory")


def pretend_gpus(monkeypatch, kind, count):
    """A build of torch for `kind`, on a machine with `count` of them. No tensor can go there."""
    module = torch.get_device_module(kind)
    monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: torch.device(kind))
    monkeypatch.setattr(module, "is_available", lambda: count > 0)
    monkeypatch.setattr(module, "device_count", lambda: count)
    if kind != "mps":
        monkeypatch.setattr(module, "current_device", lambda: 0)
        monkeypatch.setattr(module, "is_initialized", lambda: False)
        monkeypatch.setattr(module, "memory_reserved", lambda index: 0)
    monkeypatch.setattr(device, "_we_started_the_gpu", False)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE", raising=False)
    return kind


def pretend_mps(monkeypatch):
    """A tensor that goes to MPS stays where it is, and float64 is refused. Returns those that went."""
    pretend_gpus(monkeypatch, "mps", 1)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    real_to = torch.Tensor.to
    moved = []

    def to(tensor, *arguments, **options):
        if arguments[:1] != (torch.device("mps", 0),):
            return real_to(tensor, *arguments, **options)
        if tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        moved.append(tensor)
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", to)
    return moved


class _Stream:
    def __init__(self, name, log):
        self.name = name
        self._log = log

    def record_event(self):
        self._log.append(f"{self.name} records")
        return SimpleNamespace(name=self.name, synchronize=lambda: self._log.append("host waits"))

    def wait_event(self, other):
        self._log.append(f"{self.name} waits for {other.name}")

    wait_stream = wait_event


def pretend_streams(monkeypatch):
    """Gives the CPU streams and pinned memory, which only note their use in the list that this returns."""
    log = []
    current = [_Stream("main", log)]
    side = _Stream("side", log)

    @contextlib.contextmanager
    def stream(chosen):
        current.append(chosen)
        yield
        current.pop()

    def unpinned(make, *arguments, pin_memory=False, **options):
        if pin_memory:
            log.append(f"pin on {current[-1].name}")
        return make(*arguments, **options)

    monkeypatch.setattr(device, "_WITH_STREAMS", ("cpu",))
    for module in "_core.device", "_scoring.running":
        monkeypatch.setattr(f"ray_torchsource.{module}.side_stream", lambda _: side)
    monkeypatch.setattr(torch.cpu, "stream", stream)
    monkeypatch.setattr(torch.cpu, "current_stream", lambda _: current[-1])
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, by: log.append(f"memory is kept for {by.name}")
    )
    monkeypatch.setattr(torch, "empty", functools.partial(unpinned, torch.empty))
    monkeypatch.setattr(torch, "empty_like", functools.partial(unpinned, torch.empty_like))
    return log


def pretend_cuda_has_started(monkeypatch):
    """Torch's own flag is then set in each fork, where `use_cuda` raises torch's own error."""
    parent = os.getpid()
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: os.getpid() != parent)


def use_cuda():
    """What `.cuda()` does first, as far as that goes without a driver."""
    if torch.cuda._is_in_bad_fork():
        torch.cuda.init()


class OnCuda(torch.Tensor):
    """Claims to be on a GPU. Like a real one that a fork has inherited, it ends the fork that touches it."""

    device = torch.device("cuda", 0)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if torch.cuda._is_in_bad_fork():
            os._exit(1)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))
