"""Lightning's loops, and a plain loop over a sharded model, for two_ranks.py."""

from functools import partial

import lightning
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, IterableDataset

import ray_torchsource as rts
from ray_torchsource.lightning import Fabric

# What the steps ran on. Unlike a module's own list, nothing takes a filler out of it again.
STEPS = []


class Numbers(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class Model(lightning.LightningModule):
    def __init__(self, *, talks=False):
        super().__init__()
        self.talks = talks  # Whether each step runs a collective.
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("sent_by_ddp", torch.ones(()))
        self.total = torchmetrics.SumMetric()
        self.trained = []
        self.evaluated = []

    def training_step(self, batch):
        self.trained += batch.tolist()
        self.log("trained", 1.0, on_step=False, on_epoch=True, sync_dist=True)
        return self.weight * batch.float().mean()

    def validation_step(self, batch):
        STEPS.append(batch.tolist())
        self.evaluated += batch.tolist()
        self.total.update(batch)
        self.log("one", 1.0, sync_dist=True)
        self.log("mean", batch.float().mean(), on_step=self.talks, on_epoch=True, sync_dist=True)
        self.log("rows", float(len(batch)), reduce_fx="sum", sync_dist=True)
        self.log("total", self.total)

    test_step = validation_step

    def predict_step(self, batch):
        if self.talks:
            dist.barrier()
        return batch * 10

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.batches = []

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *others):
        self.batches.append([batch_indices, prediction.tolist()])

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.epoch = [
            [indices, rows.tolist()] for indices, rows in zip(*batch_indices, predictions, strict=True)
        ]


def new_trainer(devices=2, **settings):
    return lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )


def validated(data, length, size, talks, folder):
    STEPS.clear()
    model = Model(talks=talks)
    loader = rts.setup_dataloader(DataLoader(data(length), batch_size=size))
    [metrics] = new_trainer().validate(model, loader, verbose=False)
    return {"metrics": metrics, "kept": model.evaluated, "steps": list(STEPS)}


def predicted(length, size, talks, folder):
    writer = Writer()
    loader = rts.setup_dataloader(DataLoader(range(length), batch_size=size))
    returned = new_trainer(callbacks=[writer]).predict(Model(talks=talks), loader)
    return {
        "batches": writer.batches,
        "epoch": writer.epoch,
        "returned": [rows.tolist() for rows in returned],
    }


def one_loader_for_both(folder):
    def new_loader():
        return rts.setup_dataloader(DataLoader(range(11), batch_size=2, shuffle=True), seed=1)

    model, loader, alone = Model(), new_loader(), new_loader()
    trainer = new_trainer(max_epochs=2, val_check_interval=2, num_sanity_val_steps=0)
    trainer.fit(model, loader, loader)
    return {
        "trained": model.trained,
        "alone": [index for _ in range(2) for batch in alone for index in batch.tolist()],
        "evaluated": model.evaluated,
        "logged": trainer.callback_metrics["trained"].item(),
    }


def fewer_rows_than_ranks(folder):
    model = Model()
    loaders = [rts.setup_dataloader(DataLoader(range(length))) for length in (4, 1)]
    trainer = new_trainer(max_epochs=2)
    trainer.fit(model, *loaders)
    return {"evaluated": model.evaluated, "rows": trainer.callback_metrics["rows"].item()}


def sharded(how, folder):
    model = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Linear(2, 1))
    if how == "fully_shard":
        mesh = init_device_mesh("cpu", (2,))
        for module in *model, model:
            fully_shard(module, mesh=mesh)
    elif how == "wrapper":
        wrap = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
        model = wrap(torch.nn.Sequential(*map(wrap, model)))
    loader = rts.setup_dataloader(DataLoader(range(7)), mode="eval")
    steps = []
    with torch.no_grad():
        for batch in loader:
            model(batch.float()[:, None])
            steps.append([batch.item(), loader.repeated])
    return steps


def fabric_steps(folder):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    plain = fabric.setup_dataloaders(DataLoader(range(7)), mode="eval")
    # Lightning's sharded strategies need GPUs, and ours are known by their names.
    fabric.strategy.__class__ = type("FSDPStrategy", (type(fabric.strategy),), {})
    for_shards = fabric.setup_dataloaders(DataLoader(range(7)), mode="eval")
    return [[loader.repeated for _ in loader] for loader in (plain, for_shards)]


# The rows, the batch size, and whether each step runs a collective.
VALIDATIONS = [(101, 8, False), (101, 1, False), (101, 1, True), (1, 4, False)]
PREDICTIONS = [(7, 1, False), (7, 1, True), (11, 4, False), (1, 1, False)]

SCENARIOS = {
    **{
        f"validated {data.__name__} {case}": partial(validated, data, *case)
        for data in (range, Numbers)
        for case in VALIDATIONS
    },
    **{f"predicted {case}": partial(predicted, *case) for case in PREDICTIONS},
    "one loader for both": one_loader_for_both,
    "fewer rows than ranks": fewer_rows_than_ranks,
    "fabric": fabric_steps,
    **{f"sharded by {how}": partial(sharded, how) for how in ("wrapper", "fully_shard", "nothing")},
}
