"""Real ranks whose data differs somewhere in the middle: each sample once, or a refusal on all of them."""

import multiprocessing.managers
import os
import random
import threading
import time
from argparse import Namespace
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import ray_torchsource as rts
from ray_torchsource._loader import meeting
from tests._loader import streams
from tests._loader.data import Ids, flat, ids
from tests._loader.ranks import Refused, from_rank_0
from tests._loader.streams import Skip
from tests._loader.test_unknown_streams import FromAQueue


def files():
    """Two of them are swapped on rank 1, far from any that a look would fetch."""
    names = [f"/data/{dist.get_rank()}/{number:04}.jpg" for number in range(3000)]
    if dist.get_rank():
        names[2101], names[2102] = names[2102], names[2101]
    return names


def number_of(name):
    return int(name[-8:-4])


class Listed:
    def __init__(self):
        self.files = files()

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return number_of(self.files[index])


class ListedStream(IterableDataset):
    def __init__(self):
        self.files = files()

    def __iter__(self):
        worker = get_worker_info()
        return map(number_of, self.files[worker.id :: worker.num_workers] if worker else self.files)


class ByRankAndWorker(Ids):
    def __iter__(self):
        worker, own = get_worker_info(), self.ids[dist.get_rank() :: 2]
        return iter(own[worker.id :: worker.num_workers] if worker else own)


def read(group, dataset, options=None, **arguments):
    loader = DataLoader(dataset, **{"batch_size": 50, "collate_fn": streams.numbers} | arguments)
    loader = rts.setup_dataloader(loader, group=group, **options or {})
    return flat(batch[: len(batch) - loader.repeated] for batch in loader)


class Grouped:
    def __init__(self):
        self.groups = list(map(number_of, files()))

    def __len__(self):
        return 2 * len(self.groups)

    def __getitem__(self, index):
        return 2 * self.groups[index // 2] + index % 2


def in_turn(stream, rank):
    return stream.filter(lambda row: row["n"] % 2 == rank)


def in_turn_by(stream, args):
    return stream.filter(lambda row: row["n"] % args.world_size == args.rank)


def own_splitter(tars):
    return streams.web_dataset(tars, 5, nodesplitter=lambda urls: islice(urls, dist.get_rank(), None, 2))


SKIP = Skip(150, rank=1)
REFUSED = {
    "files": (lambda group: read(group, Listed()), "differ in the list dataset.files (ranks 0 and 1)"),
    "a sampler's order": (
        lambda group: read(group, range(3000), sampler=list(map(number_of, files()))),
        "gives other indices on one rank",
    ),
    "a stream's files": (lambda group: read(group, ListedStream()), "gives other samples in one process"),
    "a stream's files, on the user's word": (
        lambda group: read(group, ListedStream(), {"sharding": "worker_info"}),
        "has another order on one rank",
    ),
    "a skip": (lambda group: read(group, streams.Plain(200, SKIP)), 'pass sharding="none"'),
    "a skip, in unequal steps": (
        lambda group: read(group, streams.Plain(200, SKIP), {"uneven": "exact"}),
        "gives other samples in one process",
    ),
    "a skip of the last sample": (
        lambda group: read(group, streams.Plain(201, Skip(200, rank=1))),
        "gives other samples in one process",
    ),
    "a skip before a pipe's filter": (
        lambda group: read(group, IterableWrapper(range(200)).filter(SKIP).sharding_filter()),
        "gives other samples in one process",
    ),
    "a skip in one generator": (
        lambda group: read(group, streams.generated(200, 1, SKIP).map(dict)),
        "gives other samples in one process",
    ),
    "a skip before take": (
        lambda group: read(group, streams.generated(200, 4, SKIP).map(dict).take(190)),
        "gives other samples in one process",
    ),
    "a filter by rank": (
        lambda group: read(group, in_turn(streams.rows(40, 4), dist.get_rank())),
        'pass sharding="none"',
    ),
    "a filter by the rank in an object": (
        lambda group: read(
            group, in_turn_by(streams.rows(40, 4), Namespace(rank=dist.get_rank(), world_size=2))
        ),
        'pass sharding="none"',
    ),
    "ids of groups": (lambda group: read(group, Grouped()), "differ in the list dataset.groups"),
    "other sources": (
        lambda group: read(group, streams.rows(40, 4, start=dist.get_rank())),
        "digest of its data sources",
    ),
    "split by rank": (lambda group: read(group, ByRankAndWorker(200)), 'pass sharding="none"'),
    "split by rank, on the user's word": (
        lambda group: read(group, ByRankAndWorker(200), {"sharding": "worker_info"}),
        'pass sharding="none"',
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_all_ranks_refuse(on_real_ranks, name):
    job, said = REFUSED[name]
    for result in on_real_ranks(2, job):
        assert isinstance(result, Refused) and said in result


def test_a_webdataset_with_a_splitter_of_the_users_is_not_split_twice(on_real_ranks, tars):
    for result in on_real_ranks(2, lambda group: read(group, own_splitter(tars))):
        assert isinstance(result, Refused) and 'pass sharding="none"' in result


def test_a_filter_that_only_mentions_its_rank_is_no_reason_to_refuse(on_real_ranks):
    def job(group):
        return read(group, streams.rows(40, 4).filter(lambda _: dist.get_rank() < 9), num_workers=2)

    assert sorted(flat(on_real_ranks(2, job))) == list(range(40))


@pytest.mark.parametrize("workers", [0, 2])
def test_evaluating_a_stream_drops_no_more_than_one_process_would(on_real_ranks, workers):
    def job(group):
        return read(group, Ids(11), {"mode": "eval"}, batch_size=4, drop_last=True, num_workers=workers)

    rows = flat(on_real_ranks(3, job))
    assert len(rows) == len(set(rows)) == 8


def test_two_passes_can_run_side_by_side(on_real_ranks):
    def job(group):
        loader = rts.setup_dataloader(DataLoader(Ids(24), 4), group=group)
        return [ids(side) for side in zip(*list(zip(loader, loader, strict=True)), strict=True)]

    for shares in zip(*on_real_ranks(2, job), strict=True):
        assert sorted(flat(shares)) == list(range(24))


def test_the_sharding_that_the_refusal_names_gives_the_rows(on_real_ranks):
    shares = on_real_ranks(
        2, lambda group: read(group, ByRankAndWorker(200), {"sharding": "none"}, num_workers=2)
    )
    assert sorted(flat(shares)) == list(range(200))


def test_a_skip_after_the_split_costs_one_sample(on_real_ranks, tars):
    def job(group):
        skips = Skip(20, rank=None)
        filtered = streams.rows(200, 1).filter(lambda row: skips(row["n"]))
        return read(group, filtered), read(group, streams.web_dataset(tars, 1, keeps=skips))

    for shares, length in zip(zip(*on_real_ranks(2, job), strict=True), (200, streams.MOST), strict=True):
        assert sorted(flat(shares)) == [number for number in range(length) if number != 20]


def test_ranks_may_list_a_known_streams_sources_in_any_order(on_real_ranks, tars):
    def job(group):
        import webdataset

        paths = sorted(map(str, (tars / "5").iterdir()), reverse=bool(dist.get_rank()))
        web = webdataset.WebDataset(paths, shardshuffle=False).map(lambda sample: int(sample["cls"]))
        return read(group, web), read(group, streams.rows(streams.MOST, 5).shuffle(seed=dist.get_rank()))

    for shares in zip(*on_real_ranks(2, job), strict=True):
        assert sorted(flat(shares)) == list(range(streams.MOST))


def test_generators_without_a_seed_are_taken_from_rank_0(on_real_ranks):
    class Sampler:
        def __init__(self):
            self.rng = random.Random()

        def __iter__(self):
            return iter(self.rng.sample(range(200), 200))

    def job(group):
        stream = streams.InPlace(200)
        stream.rng.seed()
        return read(group, range(200), sampler=Sampler()), read(group, stream)

    for shares in zip(*on_real_ranks(2, job), strict=True):
        assert sorted(flat(shares)) == list(range(200))


def test_ranks_that_share_a_queue_get_all_of_it(on_real_ranks):
    with multiprocessing.managers.SyncManager(("127.0.0.1", 0)) as manager:
        items = manager.Queue()
        for number in range(600):
            items.put(number)
        shares = on_real_ranks(2, lambda group: read(group, FromAQueue(items), {"sharding": "worker_info"}))
    assert sorted(flat(shares)) == list(range(600))


class FromPartitions(FromAQueue):
    def __init__(self, partitions):
        super().__init__(partitions)
        self.connection = threading.local()
        self.connection.descriptor = os.getpid()

    def __iter__(self):
        worker = get_worker_info()
        for items in self.items[worker.id :: worker.num_workers] if worker else self.items:
            yield from FromAQueue(items)


def test_ranks_that_divide_a_queues_partitions_lose_nothing_to_a_look(on_real_ranks):
    with multiprocessing.managers.SyncManager(("127.0.0.1", 0)) as manager:
        queues = [manager.Queue(), manager.Queue()]
        for number in range(200):
            queues[number % 2].put(number)
        options = {"sharding": "worker_info"}
        shares = on_real_ranks(2, lambda group: read(group, FromPartitions(queues), options, batch_size=10))
    assert sorted(flat(shares)) == list(range(200)), shares


@pytest.mark.parametrize("peeker", [0, 1])
@pytest.mark.parametrize("dataset", [range(24), Ids(24)], ids=["map", "stream"])
def test_any_rank_may_peek_alone_before_and_inside_a_pass(on_real_ranks, dataset, peeker):
    def job(group):
        meeting.PATIENCE_SECONDS = 0.05
        loader, seen = rts.setup_dataloader(DataLoader(dataset, 4), group=group), []
        if dist.get_rank() == peeker:
            next(iter(loader))
        dist.barrier(group)
        meeting.PATIENCE_SECONDS = 5
        for batch in loader:
            seen += batch.tolist()
            if dist.get_rank() == peeker:
                next(iter(loader))
            dist.barrier(group)
        return seen + ids(loader)

    assert sorted(flat(on_real_ranks(2, job))) == sorted([*range(24)] * 2)


def test_a_peek_by_all_ranks_counts_in_the_state(on_real_ranks):
    def job(group):
        torch.manual_seed(dist.get_rank())
        loader, resumed = (
            rts.setup_dataloader(DataLoader(range(24), 4, True), group=group) for _ in range(2)
        )
        time.sleep(0.2 * dist.get_rank())
        seen = next(iter(loader)).tolist()
        resumed.load_state_dict(from_rank_0(loader.state_dict(), group))
        return seen + ids(islice(resumed, 9))

    assert sorted(flat(on_real_ranks(2, job))) == list(range(24))
