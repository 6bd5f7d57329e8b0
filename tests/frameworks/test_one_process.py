"""accelerate and transformers in one process."""

import copy
import os
import pickle
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import ray_torchsource as rts
from devtools.loopback import ROOT
from ray_torchsource._core.torch_compat import versions
from tests._loader.data import batches, flat, ids


@pytest.fixture(autouse=True)
def _leave_no_trace():
    from accelerate.state import AcceleratorState, GradientState

    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def accelerator():
    from ray_torchsource.huggingface import Accelerator

    return Accelerator(cpu=True, gradient_accumulation_steps=4)


class Counted:
    def __init__(self, length):
        self.length = length
        self.fetched = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.fetched.append(index)
        return index


def test_prepare_gives_our_loader_and_takes_its_options(accelerator):
    set_up = rts.setup_dataloader(DataLoader(range(3)))
    assert accelerator.prepare(set_up) is accelerator.prepare_data_loader(set_up) is set_up
    loader = accelerator.prepare_data_loader(DataLoader(range(20), shuffle=True), mode="eval")
    assert isinstance(loader, rts.Loader)
    assert ids(loader) == ids(loader) != list(range(20))


def test_a_prepared_loader_can_be_pickled_and_copied(accelerator):
    loader = accelerator.prepare(DataLoader(range(3)))
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(copy.deepcopy(loader)) == [0, 1, 2]


def test_looking_for_the_epochs_end_does_not_move_the_state(accelerator):
    loader = accelerator.prepare(DataLoader(range(6), batch_size=2))
    positions = []
    for _ in loader:
        with accelerator.accumulate():
            positions.append((loader.state_dict()["position"], loader.indices, accelerator.sync_gradients))
    assert positions == [(2, [0, 1], False), (4, [2, 3], False), (6, [4, 5], True)]


def test_a_loop_that_is_left_leaves_accelerate_as_it_was(accelerator):
    import accelerate

    before = dict(vars(accelerate.Accelerator))
    for _ in accelerator.prepare(DataLoader(range(6))):
        break
    assert dict(vars(accelerate.Accelerator)) == before
    assert not accelerator.gradient_state.in_dataloader


def test_a_loader_that_feeds_a_stock_loaders_loop_does_not_hide_its_end():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    extras = iter(rts.setup_dataloader(DataLoader(range(100))))
    synced = []
    for _ in accelerator.prepare(DataLoader(range(3))):
        next(extras)
        with accelerator.accumulate():
            synced.append(accelerator.sync_gradients)
    assert synced == [False, False, True]


def test_a_loader_inside_a_stream_is_not_taken_for_the_loops_own(accelerator):
    class Flattened(torch.utils.data.IterableDataset):
        def __iter__(self):
            for batch in rts.setup_dataloader(DataLoader(range(6), batch_size=6), mode="eval"):
                yield from batch

    synced = []
    for _ in accelerator.prepare(DataLoader(Flattened(), batch_size=2)):
        with accelerator.accumulate():
            synced.append(accelerator.sync_gradients)
    assert synced == [False, False, True]


def test_skipping_in_a_chosen_epoch_fetches_no_skipped_sample(accelerator):
    def new_loader(data):
        return accelerator.prepare_data_loader(DataLoader(data, batch_size=2, shuffle=True), seed=0)

    whole = new_loader(range(40))
    whole.set_epoch(3)
    expected = batches(whole)[15:]
    data = Counted(40)
    loader = new_loader(data)
    rest = accelerator.skip_first_batches(loader, 15)
    rest.set_epoch(3)
    assert len(rest) == 5
    assert batches(rest) == expected
    assert data.fetched == flat(expected)
    assert batches(loader) == batches(whole)


def test_a_state_of_other_data_stops_a_training_but_no_evaluation(accelerator, tmp_path):
    def prepare(length):
        accelerator.free_memory()
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
        return accelerator.prepare(DataLoader(range(length)), optimizer)[0]

    for _ in prepare(9):
        accelerator.save_state(tmp_path)
        break
    loader = prepare(3)
    accelerator.load_state(tmp_path)
    for training in loader, accelerator.skip_first_batches(loader, 1):
        with pytest.raises(ValueError, match="length was 9"):
            ids(training)
    with torch.no_grad():
        assert ids(loader) == [0, 1, 2]
    accelerator.load_state(tmp_path)
    loader.set_epoch(0)
    assert ids(loader) == [0, 1, 2]


def test_accelerates_functions_that_rebuild_a_loader_are_refused(accelerator):
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    loader = accelerator.prepare(DataLoader(range(9)))
    for target in loader, accelerator.skip_first_batches(loader, 1):
        with pytest.raises(TypeError, match=r"ray_torchsource\.huggingface\.Trainer"):
            skip_first_batches(target, 2)
    with pytest.raises(TypeError, match=r"ray_torchsource\.huggingface\.Accelerator"):
        prepare_data_loader(loader, put_on_device=True)


@pytest.mark.parametrize("name", ["cp_size", "sp_size"])
def test_splitting_sequences_is_refused_by_name(accelerator, name):
    config = SimpleNamespace(**{name: 2})
    with (
        mock.patch.object(type(accelerator), "parallelism_config", config),
        pytest.raises(ValueError, match=name),
    ):
        accelerator.prepare_data_loader(DataLoader(range(3)))


def train(folder, *, resume=None, **settings):
    from tests.frameworks.language_model import Rows, new_trainer

    defaults = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3}
    trainer = new_trainer(folder, Rows(11), **defaults | settings)
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{resume}"))
    return trainer.seen


def test_the_trainer_shuffles_by_data_seed_or_else_by_seed(tmp_path):
    by_seed = train(tmp_path, seed=1, save_strategy="no")
    assert by_seed == train(tmp_path, seed=2, data_seed=1, save_strategy="no")
    assert by_seed != train(tmp_path, seed=2, save_strategy="no")


def test_the_trainer_drops_the_last_batch_if_asked(tmp_path):
    assert list(map(len, train(tmp_path, dataloader_drop_last=True, save_strategy="no"))) == [2] * 10


def test_the_trainer_resumes_with_its_state_without_it_and_with_other_batches(tmp_path):
    whole = train(tmp_path)
    settings = {"save_strategy": "no"}
    for step in 3, 6, 9:
        assert train(tmp_path, resume=step, **settings) == whole[step:]
    assert train(tmp_path, resume=9, ignore_data_skip=True, **settings) == whole[6:9]
    assert flat(train(tmp_path, resume=3, per_device_train_batch_size=1, **settings)) == flat(whole[3:])
    (tmp_path / "checkpoint-9" / "torchsource_loader_0.json").unlink()
    assert train(tmp_path, resume=9, **settings) == whole[9:]


def test_the_evaluation_loss_is_the_stock_trainers(tmp_path):
    import transformers

    from tests.frameworks.language_model import Rows, Trainer, new_trainer

    ours, stock = (
        new_trainer(tmp_path, kind=kind).evaluate(Rows(21)) for kind in (Trainer, transformers.Trainer)
    )
    assert ours["eval_loss"] == stock["eval_loss"]


def test_the_tested_versions_are_those_of_the_extras():
    declared = re.findall(r'"(\w+)>=([\d.]+),<([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    tested = {(name, *bounds) for name, bounds in versions.TESTED.items() if name != "pytorch_lightning"}
    assert set(declared) == tested


def test_our_classes_refuse_an_untested_version(monkeypatch):
    import ray_torchsource.huggingface

    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="6.0.0.dev0"))
    with pytest.raises(ImportError, match=r"version 6\.0\.0\.dev0.*transformers>=5\.27,<5\.28"):
        _ = ray_torchsource.huggingface.Trainer


def test_a_plain_loop_goes_on_beside_an_untested_version_and_says_so(accelerator, monkeypatch, caplog):
    monkeypatch.setattr("accelerate.__version__", "1.2.0")
    versions.warn_if_untested.cache_clear()
    assert torch.cat(list(rts.setup_dataloader(DataLoader(range(3))))).tolist() == [0, 1, 2]
    assert "has not been tested with its version 1.2.0" in caplog.text
