"""What a script gets that passes no option: its own seeds, each sample once, and a DataLoader's habits."""

import contextlib
import json
import random
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import ray_torchsource as rts
from tests import SAMPLES
from tests._loader.data import Ids, Noisy, ShuffledIds, batches, default, flat, ids, on_ranks, setup


def pairs(loader):
    return [pair for index, draw in loader for pair in zip(index.tolist(), draw.tolist(), strict=True)]


def generator(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: (default(Noisy(20), shuffle=True), torch.manual_seed(seed))[0],
        lambda seed: default(Noisy(20), shuffle=True, generator=generator(seed)),
        lambda seed: default(
            Noisy(20), sampler=WeightedRandomSampler([1] * 20, 20, generator=generator(seed))
        ),
    ],
    ids=["global", "loader's", "sampler's"],
)
def test_the_users_seed_decides_the_order_and_the_draws(make):
    one, same, other = (pairs(make(seed)) for seed in (1, 1, 2))
    assert one == same and [index for index, _ in one] != [index for index, _ in other]
    assert len({draw for _, draw in one + other}) == 40


def test_two_loaders_have_different_orders():
    assert ids(default(range(20), shuffle=True)) != ids(default(range(20), shuffle=True))


@pytest.mark.parametrize("every", [1, 7])
@pytest.mark.parametrize("kind", ["random", "numpy", "torch", "held"])
def test_a_samples_draws_depend_on_nothing_else_and_leave_the_loops_alone(kind, every):
    def loop_draws(steps):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        return [(random.gauss(), np.random.randn(), torch.rand(()).item()) for _ in steps]

    def make(**arguments):
        return setup(Noisy(21, [kind], every), uneven="exact", **arguments)

    expected = pairs(make(batch_size=21))
    assert sorted(flat(on_ranks(2, lambda: pairs(make(batch_size=2, shuffle=True))))) == expected
    assert pairs(make(batch_size=3, num_workers=2)) == expected
    assert loop_draws(make(batch_size=3)) == loop_draws(range(7))


@pytest.mark.parametrize("dataset", [Noisy(12), ShuffledIds(12)], ids=["map", "stream"])
def test_a_resumed_run_repeats_the_draws_of_samples_collate_and_loop(dataset):
    def make():
        return default(dataset, batch_size=3, collate_fn=lambda samples: (samples, random.random()))

    torch.manual_seed(0)
    loader, seen, saved = make(), [], []
    saved.append((loader.state_dict(), torch.get_rng_state()))
    for _ in range(2):
        for batch in loader:
            seen.append((batch, torch.rand(()).item()))
            saved.append((loader.state_dict(), torch.get_rng_state()))
    for done, (state, rng) in enumerate(saved):
        loader = make()
        loader.load_state_dict(state), torch.set_rng_state(rng)
        assert [(b, torch.rand(()).item()) for _ in range(state["epoch"], 2) for b in loader] == seen[done:]


def test_a_stream_that_draws_late_does_not_share_the_loops_generator():
    class Late(Ids):
        def __iter__(self):
            return (random.getrandbits(30) if number > 9 else number for number in self.ids)

    assert ids(setup(Late(14))) == ids(setup(Late(14)))


@given(
    length=st.integers(0, 40),
    count=st.integers(1, 5),
    size=st.integers(1, 5),
    kind=st.sampled_from(["shuffle", "sampler", "distributed", "batches"]),
    stop=st.integers(0, 9),
)
def test_auto_gives_each_sample_once_in_equal_steps_and_resumes(length, count, size, kind, stop):
    def make(rank):
        data = range(length)
        arguments = {
            "shuffle": {"batch_size": size, "shuffle": length > 0},
            "sampler": {"batch_size": size, "sampler": list(data)},
            "distributed": {"batch_size": size, "sampler": DistributedSampler(data, count, rank)},
            "batches": {"batch_sampler": [list(data[at : at + size]) for at in data[::size]]},
        }
        return setup(data, uneven="auto", **arguments[kind])

    def read():
        rank = next(ranks)
        loader, stopped, resumed = make(rank), make(rank), make(rank)
        steps = [(batch.tolist(), loader.repeated) for batch in loader]
        begun = batches(islice(stopped, min(stop, len(steps))))
        resumed.load_state_dict(stopped.state_dict())
        assert begun + batches(resumed) == [batch for batch, _ in steps] and len(steps) == len(loader)
        return steps

    ranks = iter(range(count))
    shares = on_ranks(count, read)
    assert len(set(map(len, shares))) == 1
    assert sorted(flat(batch[: len(batch) - n] for batch, n in flat(shares))) == list(range(length))
    assert size == 1 or length < 2 * count or not any(n for _, n in flat(shares))


def test_exact_leaves_out_a_distributed_samplers_padding():
    samplers = [DistributedSampler(range(101), 2, rank) for rank in range(2)]
    assert sorted(flat(ids(setup(range(101), sampler=s, uneven="exact")) for s in samplers)) == [*range(101)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [range(20), Ids(20)], ids=["map", "stream"])
def test_a_pass_goes_on_after_an_error(dataset, workers):
    def collate(samples):
        if 8 in samples:
            raise KeyError("bad sample")
        return samples

    loader, seen = default(dataset, batch_size=2, num_workers=workers, collate_fn=collate), []
    steps = iter(loader)
    with pytest.raises(KeyError, match="bad sample"):
        seen.extend(steps)
    seen.append(next(steps))
    state, rest = loader.state_dict(), list(steps)
    assert len(set(flat(seen + rest))) == 18
    loader.load_state_dict(state)
    assert list(loader) == rest


@pytest.mark.parametrize("dataset", [range(10), Ids(10)], ids=["map", "stream"])
def test_a_peek_keeps_a_restored_position(dataset):
    saved, loader = default(dataset), default(dataset)
    assert ids(islice(saved, 4)) == [0, 1, 2, 3]
    loader.load_state_dict(saved.state_dict())
    assert next(iter(loader)).tolist() == [4]
    assert ids(loader) == [4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("bad", [1, 9])
def test_a_stream_that_is_its_own_iterator_goes_on_after_an_error_as_in_a_dataloader(bad):
    class Own(Ids):
        def __iter__(self):
            self.rest = iter(self.ids)
            return self

        def __next__(self):
            if (number := next(self.rest)) == bad:
                raise OSError("bad sample")
            return number

    steps, seen = iter(default(Own(20), batch_size=2, collate_fn=list)), []
    with pytest.raises(OSError, match="bad sample"):
        seen.extend(steps)
    assert flat(seen + list(steps)) == [n for n in range(20) if n // 2 != bad // 2]


def test_a_script_that_only_peeks_gets_new_batches():
    loader = setup(range(10**6), shuffle=True)
    assert len({int(next(iter(loader))) for _ in range(10)}) == 8


def test_a_state_fits_its_data_despite_rounding_and_noise_and_no_other_data():
    values = torch.randn(20, 5)
    state = default(TensorDataset(values)).state_dict()
    default(TensorDataset(values * (1 + 2e-7))).load_state_dict(state)
    default(Noisy(20, ["unseeded"])).load_state_dict(default(Noisy(20, ["unseeded"])).state_dict())
    other = default(TensorDataset(values.flip(0)))
    with pytest.raises(ValueError, match=r"other data.*sample\[0\] differs"):
        other.load_state_dict(state)
    other.load_state_dict(state, verify=False)


def test_it_has_the_attributes_of_its_dataloader():
    loader = default(range(7), num_workers=1, collate_fn=list, drop_last=True)
    assert (loader.num_workers, loader.collate_fn, loader.drop_last, len(loader.sampler)) == (
        1,
        list,
        True,
        7,
    )
    assert not hasattr(loader, "missing")


def test_set_epoch_and_the_worker_init_fn_reach_the_dataset_in_persistent_workers():
    class Epochs(Noisy):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch + self.offset

    def init(_):
        get_worker_info().dataset.datasets[0].offset = 10

    loader = default(ConcatDataset([Epochs(1)]), num_workers=1, persistent_workers=True, worker_init_fn=init)
    assert ids(loader) + ids(loader) == [10, 11]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_seed_and_the_epoch_reach_a_wrapped_parquet_dataset(workers, tmp_path):
    pq.write_table(pa.table({"n": range(20)}), tmp_path / "rows.parquet")

    def epochs(seed):
        chained = rts.ParquetDataset(tmp_path, shuffle=True) + rts.ParquetDataset(tmp_path, shuffle=True)
        loader = DataLoader(chained, 40, num_workers=workers, persistent_workers=bool(workers))
        loader = rts.setup_dataloader(loader, seed=seed)
        return [tuple(batch["n"].tolist()) for _ in range(2) for batch in loader]

    assert len(set(epochs(1) + epochs(2) + epochs(1))) == 4


def test_a_dataset_that_ignores_its_index_is_read_plainly_but_never_saved():
    class InTurn:
        def __init__(self):
            self.lines = iter(range(100))

        def __len__(self):
            return 40

        def __getitem__(self, index):
            return next(self.lines)

    loader = rts.setup_dataloader(DataLoader(InTurn(), batch_size=None))
    assert list(loader) == list(range(40))
    with pytest.raises(ValueError, match="another sample each time for one index"):
        loader.state_dict()


def test_workers_agree_on_a_shuffle_that_comes_before_their_split_and_then_draw_their_own():
    class Files(IterableDataset):
        def __iter__(self):
            worker, files = get_worker_info(), random.sample(range(40), 40)
            return ((file, random.random()) for file in files[worker.id :: worker.num_workers])

    loader = rts.setup_dataloader(DataLoader(Files(), None, num_workers=2), sharding="worker_info")
    first, second = ([*zip(*loader, strict=True)] for _ in range(2))
    assert sorted(first[0]) == sorted(second[0]) == list(range(40))
    assert first[0] != second[0]
    assert len({*first[1][2:], *second[1][2:]}) == 76


def test_a_streams_own_error_in_a_worker_costs_only_its_batch():
    class Flaky(IterableDataset):
        def __iter__(self):
            return map(lambda n: n + 0 // (n - 9), range(20))  # noqa: C417 (a generator could not go on)

    batches, rows = iter(rts.setup_dataloader(DataLoader(Flaky(), 2, num_workers=1))), []
    for _ in range(10):
        with contextlib.suppress(ZeroDivisionError):
            rows += next(batches).tolist()
    assert rows == [n for n in range(20) if n not in (8, 9)]


@pytest.mark.parametrize("sharding", ["auto", "none"])
def test_rows_that_a_hugging_face_stream_holds_out_stay_out_in_every_epoch(sharding):
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(num_shards=4)
    training = stream.filter(lambda row, position: position >= 10, with_indices=True)
    loader = rts.setup_dataloader(DataLoader(training, None), sharding=sharding)
    assert [[row["n"] for row in loader] for _ in range(3)] == [list(range(10, 40))] * 3


def test_a_version_1_state_finishes_a_hugging_face_epoch_in_the_order_that_it_had():
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(12)}).to_iterable_dataset(num_shards=4)
    loader = rts.setup_dataloader(DataLoader(stream, 2))
    saved = json.loads((SAMPLES / "loader-state-v1-hugging-face.json").read_text())
    loader.load_state_dict(saved["state"])
    assert [n for batch in loader for n in batch["n"].tolist()] == saved["rest"]
