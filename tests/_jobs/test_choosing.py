"""What `engine="auto"` picks on a machine that says it has two GPUs."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ray_torchsource._jobs import choosing
from ray_torchsource._jobs.local.engine import LocalEngine
from ray_torchsource._jobs.settings import Job
from ray_torchsource._scoring.adapters.base import Calling


class Placed(nn.Module):
    """It says that it has a weight on each of these devices."""

    def __init__(self, *devices):
        super().__init__()
        self.devices = devices

    def parameters(self):
        return [SimpleNamespace(device=torch.device(device)) for device in self.devices]


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    if "ray" in sys.modules:
        monkeypatch.setattr(sys.modules["ray"], "is_initialized", lambda: False)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(choosing, "gpu_type", lambda: "cuda")


def is_local(model, device="auto"):
    job = Job(call="predict", data=[1.0], model=model, calling=Calling(device=device))
    return choosing.automatic_engine(job) is LocalEngine


@pytest.mark.parametrize("home", ["cpu", "cuda:0"])
def test_a_model_that_is_where_it_was_built_gets_every_gpu(home):
    assert not is_local(Placed(home))


@pytest.mark.parametrize("has_a_cluster", [False, True])
def test_a_chosen_gpu_is_kept(has_a_cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local" if has_a_cluster else "")
    second = Placed("cuda:1")
    assert is_local(second)
    assert is_local(Placed("cuda:0", "cuda:1"))
    assert is_local(SimpleNamespace(model=second))
    assert is_local(lambda batch: second(batch))
    assert is_local(Placed("cpu"), device="cuda:0")


def test_a_process_that_has_set_its_device_keeps_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert is_local(Placed("cpu"))


@pytest.mark.parametrize("count", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_rank_leaves_the_other_gpus_to_the_other_ranks(count, monkeypatch):
    monkeypatch.setenv(count, "2")
    assert is_local(Placed("cpu"))
