"""Whatever the data, the sampler, the workers and the ranks: a plain DataLoader's samples, each once."""

import json
import random
from functools import partial
from itertools import islice
from typing import NamedTuple

import pytest
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

import ray_torchsource as rts
from tests._loader import streams
from tests._loader.data import flat
from tests._loader.ranks import Refused, from_rank_0
from tests._loader.streams import Skip


class Case(NamedTuple):
    kind: str
    length: int = 41
    shards: int = 1
    size: int = 4
    workers: int = 0
    persistent: bool = False
    ranks: int = 2
    skip: Skip = Skip()
    steps: int = 3  # The state is from epoch 1, after so many. If it has fewer, from its end.
    mode: str = "train"


class OwnShuffle:
    """It holds a generator, and shuffles its own batches in place."""

    def __init__(self, length, size):
        self.rng = random.Random(0)
        self.batches = [list(range(length)[start : start + size]) for start in range(0, length, size)]

    def __iter__(self):
        self.rng.shuffle(self.batches)
        return iter(self.batches)


def interleaved(case):
    import datasets

    parts = [streams.rows(case.length, case.shards), streams.rows(case.length + 9, 2, start=100)]
    return datasets.interleave_datasets([part.map(dict) for part in parts], [0.6, 0.4], seed=1)


def in_pairs(batch):
    """Its rows depend on where the batches begin."""
    return {"n": [1000 * one + other for one, other in zip(batch["n"][::2], batch["n"][1::2], strict=False)]}


def kept_rows(case):
    return streams.rows(case.length, case.shards).filter(lambda row: case.skip(row["n"]))


SAMPLERS = {
    "in order": lambda case, ranks, rank: {},
    "shuffled": lambda case, ranks, rank: {"shuffle": True},
    "subset": lambda case, ranks, rank: {"sampler": SubsetRandomSampler(range(0, case.length, 2))},
    "distributed": lambda case, ranks, rank: {"sampler": DistributedSampler(range(case.length), ranks, rank)},
    "batches": lambda case, ranks, rank: {
        "batch_sampler": OwnShuffle(case.length, case.size),
        "batch_size": 1,
    },
}
# Each rank reads all of these, and so notices if another skips a sample.
COPIED = {
    "plain": lambda case, tars: streams.Plain(case.length, case.skip),
    "plain, shuffled": lambda case, tars: streams.Shuffled(case.length, case.skip),
    "plain, shuffled in place": lambda case, tars: streams.InPlace(case.length, case.skip),
    "by worker": lambda case, tars: streams.ByWorker(case.length, case.skip),
    "generator": lambda case, tars: streams.generated(case.length, case.shards, case.skip).shuffle(
        buffer_size=5
    ),
}
SPLIT = {
    "by worker, on the user's word": lambda case, tars: streams.ByWorker(case.length, case.skip),
    "pipe": lambda case, tars: streams.pipe(case.length, case.skip),
    "WebDataset": lambda case, tars: streams.web_dataset(tars, case.shards, case.length, case.skip),
    "Hugging Face": lambda case, tars: kept_rows(case),
    "Hugging Face, shuffled": lambda case, tars: kept_rows(case).shuffle(seed=0, buffer_size=6),
    "Hugging Face, batched": lambda case, tars: streams.rows(case.length, case.shards).map(
        in_pairs, batched=True, batch_size=5
    ),
    "Hugging Face, taken": lambda case, tars: (
        streams.rows(case.length, case.shards).map(dict).skip(2).take(30)
    ),
}
STREAMS = COPIED | SPLIT | {"Hugging Face, interleaved": lambda case, tars: interleaved(case)}


def plain_loader(case, tars, ranks=1, rank=0):
    arguments = {"batch_size": case.size, "collate_fn": streams.numbers, "num_workers": case.workers}
    arguments |= {
        "persistent_workers": case.persistent and case.workers > 0,
        "worker_init_fn": streams.note_worker,
    }
    if case.kind in SAMPLERS:
        return DataLoader(range(case.length), **arguments | SAMPLERS[case.kind](case, ranks, rank))
    return DataLoader(STREAMS[case.kind](case, tars), **arguments)


def on_one_rank(case, tars, group):
    def make():
        sharding = "worker_info" if "user's word" in case.kind else "auto"
        loader = plain_loader(case, tars, case.ranks, dist.get_rank())
        return rts.setup_dataloader(loader, sharding=sharding, group=group, mode=case.mode)

    def steps(batches, loader):
        return [(batch, loader.repeated, loader.indices) for batch in batches]

    loader, resumed = make(), make()
    first = steps(loader, loader)
    batches = iter(loader)
    # In evaluation a rank may end a step sooner, and the state is from a step that all have taken.
    before = steps(islice(batches, min(case.steps, 10**9 if case.mode == "train" else 1)), loader)
    state = from_rank_0(json.dumps(loader.state_dict()), group)
    rest, third = steps(batches, loader), steps(loader, loader)
    resumed.load_state_dict(json.loads(state))
    expected = [rest, third] if len(before) == case.steps or case.mode == "eval" else [third]
    return [first, before + rest, third], expected, [steps(resumed, resumed) for _ in expected]


CASES = st.builds(
    Case,
    kind=st.sampled_from([*SAMPLERS, *STREAMS]),
    length=st.integers(6, streams.MOST),
    shards=st.sampled_from([1, 2, 5]),
    size=st.integers(1, 7),
    workers=st.sampled_from([0, 0, 1, 2]),
    persistent=st.booleans(),
    ranks=st.integers(1, 3),
    skip=st.builds(Skip, st.none() | st.integers(0, 30), st.integers(0, 2), st.integers(0, 1)),
    steps=st.integers(0, 12),
    mode=st.sampled_from(["train", "train", "eval"]),
)


def check(case, on_real_ranks, tars):
    results = on_real_ranks(case.ranks, partial(on_one_rank, case, tars))
    if any(isinstance(result, Refused) for result in results):
        assert case.ranks > 1 and case.kind in COPIED and case.skip.number is not None, results
        assert all(isinstance(result, Refused) and 'sharding="none"' in result for result in results)
        return
    oracle = sorted(flat(plain_loader(case._replace(workers=0, skip=Skip()), tars)))
    allowed = [oracle] if case.kind in SAMPLERS else [oracle, [n for n in oracle if n != case.skip.number]]
    for epoch in range(3):
        shares = [epochs[epoch] for epochs, _, _ in results]
        fresh = sorted(flat(batch[: len(batch) - repeated] for batch, repeated, _ in flat(shares)))
        # Its seed decides which rows an interleaved stream ends with, and a new epoch changes the seed.
        assert fresh in allowed or (epoch and "interleaved" in case.kind and len(set(fresh)) == len(fresh))
        assert max(map(len, shares)) - min(map(len, shares)) <= (case.mode == "eval")
        assert all(
            indices == (batch if case.kind in SAMPLERS else None) for batch, _, indices in flat(shares)
        )
    for epochs, expected, resumed in results:
        assert resumed == expected
        if case.mode == "eval":
            assert epochs[0] == epochs[1] == epochs[2] and not any(n for _, n, _ in epochs[0])


@settings(max_examples=20)
@given(CASES)
@example(Case("plain", length=60, workers=2, ranks=1, skip=Skip(20)))
@example(Case("plain, shuffled in place", workers=1, persistent=True, steps=12))
@example(Case("Hugging Face, taken", length=56, workers=2, steps=1))
@example(Case("by worker", workers=2, skip=Skip(30, rank=1, worker=1)))
def test_the_ranks_together_get_each_sample_once_and_resume(on_real_ranks, tars, case):
    check(case, on_real_ranks, tars)


@pytest.mark.release
@settings(max_examples=1000)
@given(CASES)
def test_many_more_cases(on_real_ranks, tars, case):
    check(case, on_real_ranks, tars)
