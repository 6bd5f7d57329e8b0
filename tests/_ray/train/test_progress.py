"""Loops that skip batches on resume, or hold some ahead, around a failure in mid-epoch."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from ray_torchsource._core.device import one_ahead
from tests._ray.train.test_course import ALL, Worker, ours, samples, slow

HELD = "starts again from its first row, since the loop takes batches before it has trained on the last"


class FailureError(Exception):
    pass


class Run:
    """A model that notes the rows that it trains on, and a checkpoint that is followed by a failure."""

    def __init__(self):
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained = []
        self.worker = Worker(samples())

    def loss(self, ids):
        self.trained += ids.flatten().tolist()
        return (self.weight * ids).mean()

    def fail(self):
        self.saved = self.worker.saved()
        raise FailureError

    def attempt(self, loop, *args):
        with pytest.raises(FailureError):
            loop(*args)
        self.worker = Worker(samples(), self.saved)


def skipping_by_islice(batches, done):
    return islice(batches, done, None)


def skipping_after_a_change(batches, done):
    for step, batch in enumerate(batches):
        batch["id"] += 1
        if step >= done:
            yield {"id": batch["id"] - 1}


def in_groups(batches, done):
    batches = iter(batches)
    while group := list(islice(batches, 2)):
        yield from group


def from_a_thread(batches, done):
    batches = iter(batches)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, None)
        while batch := coming.result():
            coming = pool.submit(next, batches, None)
            yield batch


def train(run, feed, done, fails_at=None):
    for step, batch in enumerate(feed(ours(run.worker.shard), done), done + 1):
        run.loss(batch["id"]).backward()
        if step == fails_at:
            run.fail()


@pytest.mark.parametrize(
    "feed", [skipping_by_islice, slow(skipping_after_a_change), slow(lambda batches, done: batches)]
)
def test_a_loop_in_step_trains_each_row_once_whether_or_not_it_skips(cluster, caplog, feed):
    run = Run()
    run.attempt(train, run, feed, 0, 3)
    run.attempt(train, run, feed, 3, 9)  # It then skips more batches than are left.
    train(run, feed, 9)
    assert sorted(run.trained) == ALL
    assert "Epoch 0" not in caplog.text


@pytest.mark.parametrize(
    "feed", [lambda batches, done: one_ahead(iter(batches)), slow(in_groups), slow(from_a_thread)]
)
def test_a_loop_that_holds_batches_starts_its_epoch_again(cluster, caplog, feed):
    run = Run()
    run.attempt(train, run, feed, 0, 3)
    train(run, feed, 3)
    assert sorted(run.trained[24:]) == ALL
    assert HELD in caplog.text


@pytest.mark.release
@pytest.mark.parametrize("steps", [0, 2])
def test_a_report_before_the_step_leaves_its_batch_unseen(cluster, steps):
    def loop(fails_at):
        for step, batch in enumerate(ours(run.worker.shard)):
            if step == fails_at:
                run.fail()
            run.loss(batch["id"]).backward()

    run = Run()
    run.attempt(loop, steps)
    loop(None)
    assert sorted(run.trained) == ALL


@pytest.mark.release
def test_a_batch_that_the_loop_always_refuses_does_not_hold_it_up(cluster):
    run = Run()
    run.attempt(train, run, skipping_by_islice, 0, 3)
    taken = [batch["id"].tolist() for batch in ours(run.worker.shard)]
    assert taken[:4] == [taken[0]] * 4
    assert sorted(run.trained + [number for batch in taken[3:] for number in batch]) == ALL


class Batches(IterableDataset):
    def __init__(self, run):
        self.batches = ours(run.worker.shard)

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.release
@pytest.mark.parametrize(("is_prepared", "accumulation"), [(True, 1), (True, 2), (False, 1)])
def test_transformers_trainer_trains_each_row_once(cluster, tmp_path, is_prepared, accumulation):
    transformers = pytest.importorskip("transformers")
    from ray.train.huggingface.transformers import prepare_trainer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = run.weight

        def forward(self, id, x):
            return {"loss": run.loss(id)}

    class Fail(transformers.TrainerCallback):
        def on_save(self, *args, **kwargs):
            run.fail()

    def loop(checkpoint):
        arguments = transformers.TrainingArguments(
            str(tmp_path),
            max_steps=-(-13 // accumulation),
            save_steps=3,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=accumulation,
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            Model(),
            arguments,
            train_dataset=run.worker.shard.iter_torch_batches(batch_size=8) if is_prepared else Batches(run),
            callbacks=[] if checkpoint else [Fail()],
        )
        if is_prepared:
            trainer = prepare_trainer(trainer)
        trainer.train(resume_from_checkpoint=checkpoint)

    run = Run()
    run.attempt(loop, None)
    loop(True)
    assert sorted(run.trained) == ALL


@pytest.mark.release
@pytest.mark.parametrize("is_prepared", [True, False])
def test_accelerates_skip_first_batches_trains_each_row_once(cluster, is_prepared):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True)

    def feed(batches, done):
        loader = DataLoader(Batches(run), batch_size=1)
        return accelerate.skip_first_batches(accelerator.prepare(loader) if is_prepared else loader, done)

    run = Run()
    run.attempt(train, run, feed, 0, 3)
    train(run, feed, 3)
    assert sorted(run.trained) == ALL


@pytest.mark.release
def test_lightning_loses_no_batch_that_it_has_fetched_ahead(cluster, caplog):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return run.loss(batch["id"])

        def on_train_batch_end(self, *args):
            if len(run.trained) == 24:
                run.fail()

        def configure_optimizers(self):
            return torch.optim.SGD([run.weight], lr=0.1)

    def loop():
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
        trainer.fit(Model(), ours(run.worker.shard))

    run = Run()
    run.attempt(loop)
    loop()
    assert sorted(run.trained[24:]) == ALL
    assert HELD in caplog.text
