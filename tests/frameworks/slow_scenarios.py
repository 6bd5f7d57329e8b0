"""Scenarios for four ranks, or with workers, for two_ranks.py."""

from functools import partial
from unittest import mock

import datasets
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from ray_torchsource.huggingface import Accelerator
from tests.frameworks.language_model import Rows, RowStream, new_trainer, weights_of


def shuffled_stream():
    rows = [{name: value.tolist() for name, value in sample.items()} for sample in RowStream(37)]
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=5)


DATA = {
    "map": partial(Rows, 37, noisy=True),
    "stream": partial(RowStream, 37, noisy=True),
    "Hugging Face stream": shuffled_stream,
}


def with_workers(name, folder):
    """An epoch has 3 steps, and an evaluation comes after step 4."""

    def trained(resume):
        trainer = new_trainer(
            folder / name,
            DATA[name](),
            gradient_accumulation_steps=2,
            max_steps=7,
            save_strategy="no" if resume else "steps",
            save_steps=1,
            eval_data=Rows(5),
            eval_strategy="steps",
            eval_steps=4,
            # Else DDP lays out its buckets anew after a run's first step, and sums in another order.
            ddp_find_unused_parameters=True,
            dataloader_num_workers=1,
            dataloader_persistent_workers=name == "map",
        )
        trainer.train(resume_from_checkpoint=resume and str(folder / name / f"checkpoint-{resume}"))
        dist.barrier()
        return {"weights": weights_of(trainer), "seen": trainer.seen}

    return [trained(step) for step in (None, 3, 4)]


def two_by_two(folder):
    """accelerate builds no mesh on CPUs, so it is given one."""
    torch.manual_seed(dist.get_rank())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
    with mock.patch.object(Accelerator, "torch_device_mesh", mesh):
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(DataLoader(range(9), batch_size=2, shuffle=True))
        return [[batch.tolist(), accelerator.gather_for_metrics(batch).tolist()] for batch in loader]


def evaluated(folder):
    def rows(data, **settings):
        trainer = new_trainer(folder, per_device_eval_batch_size=2, **settings)
        return trainer.predict(data).label_ids[:, 0].tolist()

    return {
        "three rows": rows(Rows(3)),
        "drop_last": rows(Rows(11), dataloader_drop_last=True),
        "stream with workers": rows(RowStream(11), dataloader_num_workers=2),
        "stream on each rank": sorted(rows(RowStream(11), accelerator_config={"dispatch_batches": False})),
        "not even": rows(Rows(11), accelerator_config={"even_batches": False}),
    }


SCENARIOS = {
    "two by two": two_by_two,
    "evaluated": evaluated,
    **{name: partial(with_workers, name) for name in DATA},
}
