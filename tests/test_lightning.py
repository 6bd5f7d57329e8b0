"""One process here; tests/_loader/test_two_ranks.py has Fabric and the Trainer under DDP."""

import copy
import os
import pickle
import random
import signal
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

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


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_holds_no_generator_which_ddp_spawn_could_not_send(workers):
    class Refusing(ForkingPickler):
        def reducer_override(self, value):
            assert not isinstance(value, torch.Generator)
            return NotImplemented

    loader = setup(range(4), num_workers=workers)
    assert ids(pickle.loads(Refusing.dumps(loader))) == [0, 1, 2, 3]


class WithEpochs:
    """Each sample is its epoch and a random number."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([self.epoch, random.random()])


@pytest.mark.parametrize("sampler", [None, DistributedSampler(range(4), num_replicas=1, rank=0)])
def test_validation_repeats_its_draws_and_leaves_the_trainings_epoch(sampler):
    import lightning

    from tests._loader.trainer import Recorder

    class Validating(Recorder):
        def validation_step(self, batch):
            validated.append(batch.tolist())

    def new_loader():
        return rts.setup_dataloader(DataLoader(WithEpochs(), sampler=copy.copy(sampler)), seed=0)

    validated = []
    model, loader, alone = Validating(), new_loader(), new_loader()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, val_check_interval=2, num_sanity_val_steps=0, **quiet
    )
    trainer.fit(model, loader, loader)
    assert model.seen == [batch.tolist() for _ in range(3) for batch in alone]
    assert validated == validated[:4] * 6
