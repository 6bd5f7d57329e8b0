"""Trainings and evaluations under transformers' Trainer, for two_ranks.py."""

import os
import signal
from contextlib import suppress
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

import ray_torchsource as rts
from tests.frameworks.language_model import Rows, RowStream, Trainer, new_trainer, weights_of

# An epoch has 10 batches on each rank, and so 4 steps. The checkpoint is in the middle of the second.
TRAINING = {"gradient_accumulation_steps": 3, "max_steps": 10, "save_strategy": "steps", "save_steps": 6}
DATA = {"map": partial(Rows, 37, noisy=True), "stream": partial(RowStream, 37, noisy=True)}


class StockTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        is_map = isinstance(self.train_dataset, Rows)
        return rts.setup_dataloader(DataLoader(self.train_dataset, batch_size=2, shuffle=is_map))

    def get_eval_dataloader(self, eval_dataset=None):
        return rts.setup_dataloader(DataLoader(eval_dataset, batch_size=self.args.eval_batch_size))


class EndsAtStep7(transformers.TrainerCallback):
    def __init__(self, end):
        self.end = end

    def on_step_end(self, args, state, control, **others):
        if state.global_step == 7:
            dist.barrier()
            self.end()


def trained(folder, name, data, *, resume=None, **settings):
    trainer = new_trainer(folder / name, DATA[data](), **TRAINING | settings)
    trainer.train(resume_from_checkpoint=resume)
    dist.barrier()
    return {"weights": weights_of(trainer), "seen": trainer.seen}


def interrupt():
    raise InterruptedError


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def ended_early(data, end, folder):
    with suppress(InterruptedError):
        trained(folder, f"ended {data}", data, callbacks=[EndsAtStep7(end)])


def with_strategy(strategy, folder):
    whole = trained(folder, strategy, "map", train_sampling_strategy=strategy)
    rest = trained(folder, strategy, "map", train_sampling_strategy=strategy, resume=True)
    return whole, rest


def stock_resumed(data, step, folder):
    name = f"stock {data} {step}"
    settings = {"kind": StockTrainer, "save_steps": step}
    whole = trained(folder, name, data, **settings)
    try:
        return whole, trained(
            folder, name, data, resume=str(folder / name / f"checkpoint-{step}"), **settings
        )
    except ValueError as error:
        return str(error)


def evaluated(kind, data, size, folder):
    rows = []

    def note_rows(prediction):
        rows.extend(prediction.label_ids[:, 0].tolist())
        return {"predictions": len(prediction.predictions)}

    trainer = new_trainer(folder, kind=kind, compute_metrics=note_rows, per_device_eval_batch_size=size)
    return {"metrics": trainer.evaluate(data(101)), "rows": rows}


def in_parquet(length, folder):
    path = folder / f"rows-{dist.get_rank()}" / "rows.parquet"
    path.parent.mkdir()
    rows = [{name: value.tolist() for name, value in sample.items()} for sample in RowStream(length)]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)
    return rts.ParquetDataset(str(path))


def hugging_face_stream(length, folder):
    import datasets

    rows = [{name: value.tolist() for name, value in sample.items()} for sample in RowStream(length)]
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=4)


def own_share(folder):
    class OwnShare(RowStream):
        def __iter__(self):
            return islice(super().__iter__(), dist.get_rank(), None, 2)

    try:
        return new_trainer(folder).evaluate(OwnShare(20))
    except ValueError as error:
        return str(error)


def predicted(data, folder):
    trainer = new_trainer(folder, per_device_eval_batch_size=5)
    rows = data(11) if isinstance(data, type) else data(11, folder)
    return trainer.predict(rows).label_ids[:, 0].tolist()


def in_batches(folder):
    calls = []

    def note_call(prediction, compute_result):
        calls.append([prediction.label_ids[:, 0].tolist(), compute_result])
        return {}

    settings = {"per_device_eval_batch_size": 1, "batch_eval_metrics": True}
    new_trainer(folder, compute_metrics=note_call, **settings).evaluate(Rows(3))
    return calls


SCENARIOS = {
    **{
        f"evaluated, {name}, {data.__name__}, {size}": partial(evaluated, kind, data, size)
        for name, kind in {"ours": Trainer, "stock": StockTrainer}.items()
        for data in (Rows, RowStream)
        for size in (1, 10)
    },
    **{
        f"predicted, {data.__name__}": partial(predicted, data)
        for data in (Rows, RowStream, in_parquet, hugging_face_stream)
    },
    "own share": own_share,
    "metrics in batches": in_batches,
    **{name: partial(with_strategy, name) for name in ("group_by_length", "batch_rebalance")},
    **{
        f"stock resumed, {data}, {step}": partial(stock_resumed, data, step)
        for data, step in [("map", 6), ("map", 4), ("stream", 2), ("stream", 6)]
    },
    **{f"whole, {data}": partial(trained, name=f"whole {data}", data=data) for data in DATA},
    "interrupted": partial(ended_early, "stream", interrupt),
    "killed": partial(ended_early, "map", kill),
}

AFTER_THE_KILL = {
    f"resumed, {data}": partial(trained, name=f"ended {data}", data=data, resume=True) for data in DATA
}
