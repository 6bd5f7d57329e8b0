"""One process here; tests/_loader/test_two_ranks.py has Fabric and the Trainer under DDP."""

import os
import signal
from unittest import mock

import pytest
from torch.utils.data import DataLoader

import ray_torchsource as rts
from tests._loader.data import ShuffledIds, SizedIds, batches, ids, setup

LOADERS = {
    "map": lambda: setup(range(6), batch_size=2, shuffle=True),
    "stream of unknown length": lambda: setup(ShuffledIds(6), batch_size=2),
    "stream with a length": lambda: setup(SizedIds(6), batch_size=2),
}


@pytest.fixture(autouse=True)
def _leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with mock.patch.dict(os.environ):
        yield
    for number, handler in handlers.items():
        if handler is not None:
            signal.signal(number, handler)


@pytest.fixture
def fabric():
    from ray_torchsource.lightning import Fabric

    return Fabric(accelerator="cpu", devices=1)


def test_fabric_returns_one_loader_or_a_list(fabric):
    one = fabric.setup_dataloaders(DataLoader(range(3)))
    two = fabric.setup_dataloaders(DataLoader(range(2)), DataLoader(SizedIds(4)), uneven="exact")
    assert isinstance(one, rts.Loader)
    assert [ids(loader) for loader in (one, *two)] == [[0, 1, 2], [0, 1], [0, 1, 2, 3]]
    with pytest.raises(ValueError, match="at least one"):
        fabric.setup_dataloaders()


def test_fabric_shuffles_by_the_seed_of_seed_everything(fabric):
    def order(seed):
        fabric.seed_everything(seed)
        return ids(fabric.setup_dataloader(DataLoader(range(20), shuffle=True)))

    assert order(7) == order(7) != order(8)


def test_fabric_saves_and_loads_the_loader_with_the_model(fabric):
    saved, restored = fabric.setup_dataloaders(DataLoader(range(5)), DataLoader(range(5)))
    next(iter(saved))
    fabric.save("run.ckpt", {"loader": saved})
    fabric.load("run.ckpt", {"loader": restored})
    assert ids(restored) == [1, 2, 3, 4]


def test_fabric_must_be_launched_first():
    from ray_torchsource.lightning import Fabric

    with pytest.raises(RuntimeError, match="launch"):
        Fabric(accelerator="cpu", devices=2, strategy="ddp").setup_dataloader(DataLoader(range(3)))


@pytest.mark.parametrize("name", LOADERS)
def test_the_trainer_resumes_from_every_step_and_from_an_epochs_end(name, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests._loader.trainer import fit

    reference = LOADERS[name]()
    expected = batches(reference) + batches(reference)
    callbacks = [
        ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(tmp_path, "{epoch}", every_n_epochs=1, save_top_k=-1),
    ]
    assert fit(LOADERS[name](), callbacks=callbacks) == expected
    for file, done in {**{f"step={step}": step for step in range(1, 6)}, "epoch=0": 3}.items():
        assert fit(LOADERS[name](), checkpoint=tmp_path / f"{file}.ckpt") == expected[done:], file
