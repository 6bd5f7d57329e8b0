"""Every two-rank scenario, for one torchrun launch. Each rank writes its results as JSON."""

import json
import logging
import os
import random
import sys
import threading
import time
from datetime import timedelta
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, get_worker_info, random_split

import ray_torchsource as rts
from ray_torchsource._loader import meeting
from ray_torchsource._loader.log import say_once
from ray_torchsource.lightning import Fabric
from tests._loader.data import (
    Buckets,
    Faulty,
    Ids,
    Noisy,
    SelfSharding,
    ShuffledIds,
    SizedIds,
    Stateful,
    batches,
    default,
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


class Mapped(SelfSharding):
    """This rank's half of 120, as `make` turns it, and perhaps shuffled by a generator of its own."""

    def __init__(self, make, *, by_rank=True, shuffles=False, stop=120):
        super().__init__(stop)
        self.make, self.by_rank, self.shuffles = make, by_rank, shuffles

    def __iter__(self):
        share = [n for n in super().__iter__() if not self.by_rank or n // 10 % 2 == int(os.environ["RANK"])]
        if self.shuffles:
            random.Random().shuffle(share)
        return map(self.make, share)


class Slotted:
    __slots__ = ("number",)

    def __init__(self, number):
        self.number = number


class Files(SelfSharding):
    """Three files of 100, dealt to the workers."""

    def __iter__(self):
        return (100 * file + n for file in super().__iter__() for n in range(100))


class OnlyNoise(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index)[1]


class Pictures(Noisy):
    def __getitem__(self, index):
        image = torch.full((1, 6, 6), index / 50) + torch.randn(1, 6, 6) + super().__getitem__(index)[1]
        return image, index % 3


def split_in_init(_):
    worker = get_worker_info()
    worker.dataset.ids = worker.dataset.ids[worker.id :: worker.num_workers]


def count(dataset, sharding="auto"):
    return sum(rts.setup_dataloader(DataLoader(dataset, 4, collate_fn=len), sharding=sharding))


def auto(dataset, sharding="auto", **arguments):
    return rts.setup_dataloader(DataLoader(dataset, **arguments), sharding=sharding, seed=0)


def marked(loader):
    return [(batch.tolist(), loader.repeated) for batch in loader]


def surpluses():
    """Every small pair of shares, as a stream and by index."""
    return [
        [counts, size, marked(auto(own_rows(kind, counts), "none", batch_size=size))]
        for kind in ("stream", "map")
        for counts in [(0, 0), (1, 0), (0, 2), (5, 0), (4, 5), (9, 9), (3, 14), (17, 6)]
        for size in (1, 2, 4)
    ]


def seeded_by_rank():
    torch.manual_seed(dist.get_rank())
    return ids(default(range(24), shuffle=True))


def split_by_rank():
    torch.manual_seed(dist.get_rank())
    return count(random_split(range(150), [120, 30])[0])


def peeks():
    """Rank 0 alone looks at a loader that it throws away, and at two that all ranks then read."""
    loaders = default(range(24), batch_size=4, shuffle=True), default(Ids(24), batch_size=4)
    patience, meeting.PATIENCE_SECONDS = meeting.PATIENCE_SECONDS, 0.05
    if dist.get_rank() == 0:
        next(iter(default(range(9), shuffle=True))), next(iter(loaders[0]))
    dist.barrier()
    seen = train(loaders[0])
    meeting.PATIENCE_SECONDS = patience
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    if dist.get_rank() == 0:
        next(iter(loaders[1])).zero_()
    streamed = []
    for batch in loaders[1]:
        model(torch.ones(1)).backward()
        streamed.append(batch.tolist())
    return seen, streamed


def timeout():
    group = dist.new_group([0, 1], timeout=timedelta(seconds=3))
    return ids(rts.setup_dataloader(DataLoader(Ids(4)), group=group)) if dist.get_rank() == 0 else None


def cnn():
    """The weights after two epochs: unbroken, and stopped in the middle of the second."""

    def run(seed, saved=None, stop=None):
        torch.manual_seed(seed + dist.get_rank())
        layers = torch.nn.Conv2d(1, 2, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(32, 3)
        model = DistributedDataParallel(torch.nn.Sequential(*layers))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        loader, steps = default(Pictures(33), batch_size=4, shuffle=True, num_workers=2), 0
        if saved:
            model.load_state_dict(saved[0]), loader.load_state_dict(saved[1])
        for _ in range(saved[1]["epoch"] if saved else 0, 2):
            for images, labels in loader:
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimiser.step()
                if (steps := steps + 1) == stop:
                    state = [loader.state_dict()]
                    dist.broadcast_object_list(state)
                    return model.state_dict(), state[0]
        return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()

    return run(1), run(99, saved=run(1, stop=7))


def stateful():
    """Rank 0's state serves both, from the middle and from among the batches that are handed over."""

    def make():
        loader = DataLoader(Stateful(203, uneven=True), 4, collate_fn=list)
        return rts.setup_dataloader(loader, sharding="worker_info", seed=0)

    found = []
    for steps in 10, 20:
        first, second = make(), make()
        list(islice(rest := iter(first), steps))
        dist.broadcast_object_list(state := [first.state_dict()])
        rest = list(rest)
        second.load_state_dict(state[0])
        Stateful.reads.value = 0
        found.append((list(second) == rest, Stateful.reads.value))
    return found


def bad_samples():
    loader = rts.setup_dataloader(DataLoader(Faulty(21, bad={0, 2, 7}, none={20}), 2), max_errors=3)
    return [batch[: len(batch) - loader.repeated].tolist() for batch in loader]


SCENARIOS = {
    "split subset": lambda: count(Subset(range(120), range(dist.get_rank(), 120, 2))),
    "split at random": split_by_rank,
    "split noise": lambda: count(Subset(OnlyNoise(120, ["unseeded"]), range(dist.get_rank(), 120, 2))),
    "split paths": lambda: count(Mapped(lambda n: Path(str(n)))),
    "split objects": lambda: count(Mapped(Slotted)),
    "split locks": lambda: count(Mapped(lambda _: threading.Lock())),
    "split and shuffled": lambda: count(Mapped(int, shuffles=True), "worker_info"),
    "whole data": lambda: [
        count(Noisy(120)),
        count(Noisy(120, ["unseeded"])),
        count(OnlyNoise(120, ["unseeded"])),
        count(Mapped(Slotted, by_rank=False)),
        count(Mapped(int, by_rank=False, shuffles=True), "worker_info"),
    ],
    "split in init": lambda: train(
        default(Ids(50), batch_size=4, num_workers=2, worker_init_fn=split_in_init)
    ),
    "seeded by rank": seeded_by_rank,
    "101": lambda: train(default(range(101), batch_size=10)),
    "101, distributed": lambda: train(
        default(range(101), batch_size=10, sampler=DistributedSampler(range(101)))
    ),
    "three files": lambda: train(auto(Files(3), "worker_info", batch_size=8, num_workers=1)),
    "surpluses": surpluses,
    "resume surplus": lambda: resumed(lambda: auto(own_rows("stream", (30, 7)), "none", batch_size=2), 6),
    "resume own surplus": lambda: resumed(
        lambda: auto(own_rows("map", (30, 7)), "none", batch_size=2, shuffle=True, num_workers=1), 6
    ),
    "peeks": peeks,
    "cnn": cnn,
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
    "stateful": stateful,
    "bad samples": bad_samples,
    "own groups": own_groups,
    "explicit group": explicit_group,
    "rank 0 alone": rank_0_alone,
    "dataloader2 workers": lambda: dataloader2("workers"),
    "dataloader2 distributed": lambda: dataloader2("distributed"),
    "dataloader2 both": lambda: dataloader2("distributed", "workers"),
    "parquet": parquet,
    "trainer map": lambda: trainer(range(12)),
    "trainer stream": lambda: trainer(ShuffledIds(13)),
    "timeout": timeout,
}


def seeded(seed):
    torch.manual_seed(seed)
    return ids(default(range(24), shuffle=True))


def skipping():
    stream = Ids(200)
    del stream.ids[150 : 150 + int(os.environ["RANK"])]
    if os.environ["RANK"] == "0":
        next(iter(default(Ids(9))))
    return ids(default(stream, batch_size=4))


BEFORE_THE_GROUP = {
    "no group, seeded": lambda: [seeded(1), seeded(2)],
    "no group, seeded by rank": lambda: seeded(int(os.environ["RANK"])),
    "no group, stream": lambda: ids(default(Ids(24), batch_size=4)),
    "no group, a skip": skipping,
}


def main():
    rank, results = int(os.environ["RANK"]), {}
    for name, scenario in (BEFORE_THE_GROUP | {"launch": FABRIC.launch} | SCENARIOS).items():
        print(f"{time.monotonic():.1f} rank {rank}: {name}", flush=True)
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
