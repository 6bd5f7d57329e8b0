"""Every two-rank scenario, for one torchrun launch. Each rank writes its results as JSON."""

import json
import logging
import sys
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import ray_torchsource as rts
from ray_torchsource._loader.source import say_once
from ray_torchsource.lightning import Fabric
from tests._loader.data import (
    Buckets,
    Ids,
    SelfSharding,
    ShuffledIds,
    SizedIds,
    batches,
    ids,
    pipe,
    setup,
    two_epochs,
)
from tests._loader.trainer import fit

FOLDER = Path(sys.argv[1])
FABRIC = Fabric(accelerator="cpu", devices=2, strategy="ddp")


class FailsAt(Ids):
    def __init__(self, bad):
        super().__init__(6)
        self.bad = bad

    def __iter__(self):
        for number in self.ids:
            if number == self.bad:
                raise OSError("the disk is gone")
            yield number


class Said(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def train(loader):
    """Takes a DDP step per batch, which hangs unless the ranks agree on their number."""
    model, seen = DistributedDataParallel(torch.nn.Linear(1, 1)), []
    for batch in loader:
        model(batch.float().reshape(-1, 1)).sum().backward()
        seen.append(batch.tolist())
    return seen


def own_rows(kind, counts=(7, 3)):
    start = 100 * dist.get_rank()
    stop = start + counts[dist.get_rank()]
    return Ids(stop, start) if kind == "stream" else range(start, stop)


def fabric():
    loaders = FABRIC.setup_dataloaders(
        DataLoader(range(24), batch_size=4, shuffle=True),
        DataLoader(ShuffledIds(24), batch_size=4, num_workers=2),
        DataLoader(pipe(24), batch_size=4),
    )
    model = FABRIC.setup(torch.nn.Linear(1, 1))

    def epoch(loader):
        seen = []
        for batch in loader:
            FABRIC.backward(model(batch.float().reshape(-1, 1)).sum())
            seen += batch.tolist()
        return seen

    return {
        name: [epoch(one), epoch(one)] for name, one in zip(("map", "stream", "pipe"), loaders, strict=True)
    }


def resumed(make, steps):
    """An epoch read whole, and read in two parts with rank 0's state in between."""
    whole, before, after = batches(make()), make(), make()
    begun = batches(islice(before, steps))
    state = [before.state_dict()]
    dist.broadcast_object_list(state)
    after.load_state_dict(state[0])
    return {"whole": whole, "parts": begun + batches(after)}


def own_groups():
    group = [dist.new_group([0]), dist.new_group([1])][dist.get_rank()]
    return [ids(rts.setup_dataloader(DataLoader(data), group=group)) for data in (range(4), Ids(4))]


def explicit_group():
    return ids(rts.setup_dataloader(DataLoader(Ids(5)), group=dist.new_group([0, 1])))


def dataloader2(*names):
    from torchdata import dataloader2 as dl2

    make = {
        "distributed": dl2.DistributedReadingService,
        "workers": lambda: dl2.MultiProcessingReadingService(2),
    }
    services = [make[name]() for name in names]
    service = services[0] if len(services) == 1 else dl2.SequentialReadingService(*services)
    loader = rts.setup_dataloader(dl2.DataLoader2(pipe(24), reading_service=service))
    return [ids(loader), ids(loader)]


def parquet():
    folder = FOLDER / "parquet"
    if dist.get_rank() == 0:
        folder.mkdir()
        pq.write_table(pa.table({"id": range(20)}), folder / "a.parquet", row_group_size=4)
        pq.write_table(pa.table({"id": range(20, 25)}), folder / "b.parquet")
    dist.barrier()
    loader = setup(rts.ParquetDataset(str(folder), shuffle=True), batch_size=4, num_workers=2)
    return train(batch["id"] for batch in loader)


def rank_0_alone():
    whole = DistributedSampler(range(4), num_replicas=1, rank=0, shuffle=False)
    loaders = [setup(range(4), sampler=whole), setup(Ids(4), sharding="none", uneven="exact")]
    return [ids(loader) for loader in loaders] if dist.get_rank() == 0 else None


def trainer(dataset):
    return fit(setup(dataset, batch_size=2), devices=2, strategy="ddp", default_root_dir=FOLDER)


SCENARIOS = {
    "torchrun": two_epochs,
    "fabric": fabric,
    "stream with workers": lambda: ids(setup(Ids(24), num_workers=2, batch_size=2)),
    **{
        f"7 and 3, {kind}, {uneven}": lambda kind=kind, uneven=uneven: train(
            setup(own_rows(kind), sharding="none", uneven=uneven)
        )
        for kind in ("stream", "map")
        for uneven in ("pad", "drop")
    },
    "2 and 0": lambda: train(setup(own_rows("stream", (0, 2)), sharding="none")),
    "11 exact": lambda: [ids(setup(data, uneven="exact", batch_size=2)) for data in (range(11), Ids(11))],
    "lengths": lambda: [
        (len(loader), len(batches(loader)))
        for loader in (setup(SizedIds(9), uneven=uneven, batch_size=2) for uneven in ("pad", "drop", "exact"))
    ],
    "one replica": lambda: ids(setup(range(8), sampler=DistributedSampler(range(8), num_replicas=1, rank=0))),
    "batch sampler": lambda: train(setup(range(14), batch_sampler=Buckets(14))),
    "split stream": lambda: ids(setup(own_rows("stream"))),
    "split by rank and worker": lambda: ids(
        setup(SelfSharding(10 * dist.get_rank() + 10, 10 * dist.get_rank()), sharding="worker_info")
    ),
    "split by worker": lambda: ids(setup(SelfSharding(10), sharding="worker_info")),
    "split sampler": lambda: ids(setup(range(8), sampler=range(dist.get_rank(), 8, 2))),
    "fails at once": lambda: ids(setup(FailsAt(0 if dist.get_rank() else None), sharding="none")),
    "fails later": lambda: ids(setup(FailsAt(3 if dist.get_rank() else None), sharding="none")),
    "resume stream": lambda: resumed(lambda: setup(ShuffledIds(21), batch_size=2, num_workers=2), 2),
    "resume pipe": lambda: resumed(lambda: setup(pipe(21), batch_size=2), 2),
    "resume while padding": lambda: resumed(lambda: setup(own_rows("stream"), sharding="none"), 5),
    "resume own map": lambda: resumed(lambda: setup(own_rows("map"), sharding="none", shuffle=True), 5),
    "own groups": own_groups,
    "explicit group": explicit_group,
    "rank 0 alone": rank_0_alone,
    "dataloader2 workers": lambda: dataloader2("workers"),
    "dataloader2 distributed": lambda: dataloader2("distributed"),
    "dataloader2 both": lambda: dataloader2("distributed", "workers"),
    "parquet": parquet,
    "trainer map": lambda: trainer(range(12)),
    "trainer stream": lambda: trainer(ShuffledIds(13)),
}


def main():
    FABRIC.launch()
    rank, results = dist.get_rank(), {}
    for name, scenario in SCENARIOS.items():
        print(f"rank {rank}: {name}", flush=True)
        say_once.cache_clear()
        logging.getLogger("ray_torchsource").handlers = [said := Said()]
        try:
            results[name] = {"value": scenario(), "said": said.lines}
        except (ValueError, RuntimeError, OSError) as error:
            results[name] = {"error": f"{type(error).__name__}: {error}"}
    (FOLDER / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
