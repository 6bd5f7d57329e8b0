import functools
import gc
import itertools
import multiprocessing
import random
import threading
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split

from ray_torchsource import SampleError
from ray_torchsource._ray.read import sizing
from ray_torchsource._ray.read.building import build
from ray_torchsource._ray.read.planning import make_plan
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._reading.streams import Shard
from tests._ray.read.datasets import Calls, Halving, Stream, cropped, draws
from tests._ray.read.local import column, read_pass


@given(st.integers(0, 300), st.integers(1, 9), st.booleans(), st.integers(1, 40), st.sampled_from([1, 3]))
def test_rows_equal_a_plain_loops(length, tasks, shuffle, block_rows, io_threads):
    read = read_pass(
        lambda: Calls(length), tasks, block_rows=block_rows, shuffle=shuffle, io_threads=io_threads, seed=1
    )
    rows = column(read)
    assert (sorted(rows) if shuffle else rows) == list(range(length))


@pytest.mark.parametrize(("rate", "width", "rows"), [(10**6, 1, 1500), (10**3, 1, 256), (10**6, 2**16, 15)])
def test_only_small_and_quick_samples_come_in_long_chunks(rate, width, rows):
    read = read_pass(lambda: Calls(10**4, lambda _: bytes(width)), block_rows=rate)
    assert sizing.chunk_rows(replace(read.plan, steady_rows=1500), read.options) == rows


def test_long_chunks_give_every_row_and_leave_the_collector_at_work():
    class Cycle:
        pass

    def sample(index):
        alive.add(cycle := Cycle())
        cycle.itself, most[0] = cycle, max(most[0], len(alive))
        return 1 // (index != 3001) * index

    alive, most = weakref.WeakSet(), [0]
    read = read_pass(lambda: Calls(30_000, sample), block_rows=10**6, max_errors=1)
    assert column(read) == [index for index in range(30_000) if index != 3001]
    assert most[0] < 5000
    with pytest.raises(SampleError, match="3001"):
        column(read_pass(lambda: Calls(30_000, sample), block_rows=10**6))
    assert gc.isenabled()


def test_the_first_blocks_of_the_first_tasks_are_short():
    read = replace(read_pass(lambda: Calls(4096), 2, block_rows=1024), awaited_tasks=1)
    sizes = [[block.num_rows for block in read.blocks(task)] for task in range(2)]
    assert sizes == [[256, 256, 512, 1024], [1024, 1024]]


def test_shuffled_order_depends_on_seed_and_epoch_alone():
    def order(tasks, **options):
        return column(read_pass(lambda: Calls(50), tasks, shuffle=True, **options))

    assert order(1, seed=3) == order(7, seed=3) != list(range(50))
    assert order(1, seed=3) not in (order(1, seed=4), order(1, seed=3, epoch=1))


@pytest.mark.parametrize("generator", ["python", "numpy", "torch"])
def test_seeded_draws_do_not_depend_on_the_task_count(generator):
    def drawn(tasks, **options):
        return column(read_pass(lambda: Calls(20, draws), tasks, **options), generator)

    assert drawn(1, seed=5) == drawn(3, seed=5) != drawn(1, seed=5, epoch=1)
    assert len(set(drawn(2, seed=5))) == len(set(drawn(2))) == 20


def test_generators_do_not_draw_each_others_numbers():
    read = read_pass(lambda: Calls(5, draws), seed=5)
    assert not set(column(read, "python")) & set(column(read, "numpy"))


def test_a_draw_that_no_probe_met_is_seeded_too():
    def rare(index):
        return random.random() if index in (17, 33) else 0.0

    first, second = (column(read_pass(lambda: Calls(40, rare), tasks, seed=2)) for tasks in (1, 4))
    assert first == second
    assert len(set(first)) == 3


def test_a_later_stage_neither_sees_nor_moves_the_draws():
    read = read_pass(lambda: Calls(12, draws), block_rows=2)
    undisturbed, disturbed, own = column(read, "numpy"), [], []
    np.random.seed(0)
    for block in read.blocks(0):
        disturbed += block["numpy"].to_pylist()
        own.append(np.random.rand())
    assert disturbed == undisturbed
    assert own == np.random.RandomState(0).rand(len(own)).tolist()


def test_an_unseeded_split_agrees_between_reads_with_other_seeds():
    def part(number, seed):
        return column(read_pass(lambda: random_split(Calls(30), [20, 10])[number], 4, seed=seed))

    assert sorted(part(0, seed=1) + part(1, seed=2)) == list(range(30))


def test_probing_does_not_change_what_is_read():
    assert column(read_pass(Halving, 3)) == [4] * 12


@pytest.mark.parametrize("buffers", [1, 2, 3, 64, 200, 300, 1500, 2000])
def test_a_dataset_that_refills_its_buffers_keeps_each_value(buffers):
    ring, length = itertools.cycle(np.zeros((buffers, 2))), 4 * buffers + 30

    def refill(index):
        (buffer := next(ring))[:] = index
        return buffer

    def shard(shard_index, num_shards):
        return Stream(lambda: map(refill, range(shard_index, length, num_shards)))

    expected = [[i, i] for i in range(length)]
    assert column(read_pass(lambda: Calls(length, refill))) == expected
    assert column(read_pass(lambda: Stream(lambda: map(refill, range(length))))) == expected
    assert sorted(column(read_pass(shard, 2))) == expected


@pytest.mark.parametrize(
    ("second", "cause"),
    [(list("acb"), r"differ at index [12]"), (list("ab"), "one has 3 samples and another 2")],
)
def test_builds_that_disagree_fail_the_read(second, cause):
    builds = iter([list("abc"), second])
    with pytest.raises(ValueError, match=f"(?s){cause}.*os.listdir"):
        column(read_pass(lambda: next(builds)))


def test_verify_false_turns_the_probes_off():
    builds = iter([list("abc"), list("xyz")])
    assert column(read_pass(lambda: next(builds), verify=False)) == list("xyz")


def test_rounding_and_private_generators_are_no_disagreement():
    noise = iter([0.0, 1e-7, 1e-7])

    def factory():
        rng, error = np.random.default_rng(), next(noise)
        return Calls(9, lambda i: {"x": np.full(3, 1.0 + error), "jitter": rng.random(), "i": i})

    assert column(read_pass(factory), "i") == list(range(9))


def tensors(start, stop):
    return TensorDataset(torch.arange(start, stop)[:, None].repeat(1, 2).float(), torch.arange(start, stop))


@pytest.mark.parametrize("shuffle", [False, True])
def test_nested_tensor_datasets_are_sliced_to_the_same_rows(shuffle):
    dataset = Subset(ConcatDataset([tensors(0, 7), Subset(tensors(7, 20), [4, -1, 0])]), [9, 0, 1, 2, 7, -2])
    read = read_pass(lambda: dataset, 2, shuffle=shuffle, index_column="index")
    assert read.plan.sliced
    assert column(read, "item_0") == [dataset[i][0].tolist() for i in column(read, "index")]
    assert sorted(column(read, "index")) == list(range(6))


def test_a_subclass_getitem_is_never_bypassed():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    class Batched(Calls):
        def __getitems__(self, indices):
            return list(indices)

    class Negated(Batched):
        def __getitem__(self, index):
            return -index

    assert column(read_pass(lambda: Doubled(torch.arange(3)))) == [0, 2, 4]
    assert column(read_pass(lambda: Subset(Negated(3), [1, 2]))) == [-1, -2]


def test_getitems_is_used_unless_it_collates():
    class Batched(Calls):
        def __getitems__(self, indices):
            return [(i, "batched") for i in indices]

    class Collating(Calls):
        def __getitems__(self, indices):
            return [torch.tensor(indices), ["collated"] * len(indices)]

    assert column(read_pass(lambda: Batched(9, lambda i: (i, "alone"))), "item_1") == ["batched"] * 9
    assert column(read_pass(lambda: Collating(2, lambda i: (i, "alone"))), "item_1") == ["alone"] * 2


def test_threads_fetch_at_once_and_keep_the_order():
    barrier, planner = threading.Barrier(4, timeout=120), threading.get_ident()

    def meet(index):
        if threading.get_ident() != planner:
            barrier.wait()
        return index

    assert column(read_pass(lambda: Calls(16, meet), block_rows=5, io_threads=4)) == list(range(16))


def failing(bad, error=OSError):
    def sample(index):
        if index in bad:
            raise error("broken file")
        return {"i": index}

    return lambda: Calls(30, sample)


@pytest.mark.parametrize("error", [OSError, StopIteration, IndexError])
def test_a_bad_sample_names_its_index_and_cause(error):
    with pytest.raises(SampleError, match=r"(?s)sample 13 of Calls .*broken file.*max_errors") as caught:
        column(read_pass(failing({13}, error)), "i")
    assert caught.value.index == 13
    assert isinstance(caught.value.__cause__, error)


def test_the_error_budget_spans_tasks_and_counts_a_replay_once():
    read = read_pass(failing({0, 29}), 3, max_errors=2)
    assert column(read, "i") == column(read, "i") == list(range(1, 29))
    with pytest.raises(SampleError, match="already skipped max_errors=2"):
        column(read_pass(failing({0, 13, 29}), 3, max_errors=2), "i")


def test_retries_are_counted_per_sample():
    def flaky():
        failures = itertools.count()
        return Calls(3000, lambda i: 1 // (i != 2900 or next(failures) >= 2) * i)

    assert column(read_pass(flaky, retries=2)) == list(range(3000))
    with pytest.raises(SampleError, match="sample 2900"):
        column(read_pass(flaky, retries=1))


def test_none_is_a_value_among_plain_samples_and_a_failure_among_structured_ones():
    assert column(read_pass(lambda: [None, 1, None])) == [None, 1, None]
    assert column(read_pass(lambda: [None, None])) == [None, None]
    late = [None] * 2100 + [{"i": 1}]  # Past all that planning looks at.
    assert column(read_pass(lambda: iter(late), max_errors=2100), "i") == [1]
    with pytest.raises(SampleError, match=r"sample 0 .*it is None"):
        column(read_pass(lambda: iter(late)), "i")


def test_a_stream_that_raises_fails_whatever_the_budget():
    with pytest.raises(SampleError, match=r"(?s)sample 3 .*ZeroDivisionError.*cannot go on"):
        column(read_pass(lambda: (1 // (3 - i) for i in range(9)), max_errors=5))


@pytest.mark.parametrize(
    "odd", [{"y": torch.zeros(2)}, {"x": torch.zeros(2, dtype=torch.int32)}, {"x": torch.zeros(2, 2)}]
)
def test_a_sample_that_does_not_fit_names_its_index(odd):
    with pytest.raises(SampleError, match="3501") as caught:
        column(read_pass(lambda: Calls(4001, lambda i: odd if i == 3501 else {"x": torch.zeros(2)}), 4), "x")
    assert caught.value.index == 3501


def test_tasks_cannot_type_a_late_column_differently():
    late = {2400: np.zeros(2), 7900: np.zeros((2, 2))}
    with pytest.raises(SampleError, match=r"column 'x' is .*rank 2, but elsewhere it is .*rank 1"):
        column(read_pass(lambda: Calls(8001, lambda i: {"x": late.get(i)}), 2), "x")


def test_a_replay_with_random_crops_gives_the_same_blocks():
    read = read_pass(lambda: Calls(40, cropped), block_rows=7)
    assert list(read.blocks(0)) == list(read.blocks(0))


@pytest.mark.parametrize("replay", [[0, 1, 3, 2], [0, 1], [0, 1, 2, 3, 4]])
def test_a_stream_that_replays_otherwise_fails(replay):
    rows = [0, 1, 2, 3]
    read = read_pass(lambda: iter(rows), block_rows=2)
    assert column(read) == rows
    rows = replay
    with pytest.raises(RuntimeError, match="replay differs at block"):
        column(read)


def test_sizes_from_a_generator_that_cannot_be_seeded_fail_a_replay():
    rng = random.SystemRandom()
    read = read_pass(lambda: Calls(40, lambda i: "x" * rng.randrange(1, 10**4)))
    assert len(column(read)) == 40
    with pytest.raises(RuntimeError, match="replay differs"):
        column(read)


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (lambda: None, {}, "returned a NoneType, which is not a dataset"),
        (lambda: DataLoader([1]), {}, r"\.dataset"),
        (lambda: {"train": [1]}, {}, "keys begin with .'train'"),
        (lambda root: [1], {}, r"requires \['root'\]"),
        (lambda: [(1, 2)], {"column_names": ["a"]}, "column_names"),
        (lambda: iter([1]), {"shuffle": True}, "shuffle needs a map-style dataset"),
        (lambda: [1], {"num_shards": 2}, "override_num_blocks"),
        (lambda: [1], {"io_threads": 0}, "io_threads must be 1 or more, but got 0"),
        (lambda: [1], {"sharding": "rank"}, "sharding must be one of"),
    ],
)
def test_bad_input_is_refused_while_planning(factory, options, message):
    with pytest.raises((TypeError, ValueError, SampleError), match=message):
        make_plan(factory, ReadOptions(**options))


def test_a_partial_that_fixes_its_shard_is_not_sharded_again():
    def shard(shard_index, num_shards):
        return iter(range(shard_index, 9, num_shards))

    assert column(read_pass(functools.partial(shard, shard_index=1, num_shards=3))) == [1, 4, 7]


def test_a_waiting_dataset_gets_advice():
    plan = make_plan(lambda: Calls(50, lambda i: time.sleep(0.03) or i), ReadOptions())
    assert "io_threads=" in plan.advice[0]


def test_queueing_for_a_core_is_not_taken_for_the_samples_own_wait(monkeypatch):
    queued = [0]

    def crowded_out(index):
        began = time.perf_counter_ns()
        time.sleep(0.03)
        queued[0] += time.perf_counter_ns() - began
        return index

    monkeypatch.setattr("ray_torchsource._core.timing._scheduled", lambda: (0, queued[0]))
    plan = make_plan(lambda: Calls(50, crowded_out), ReadOptions())
    assert plan.seconds_per_row < 0.03 and not plan.advice


def test_the_first_build_on_a_machine_runs_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)  # A fork would hang on its parent's connection.

    def download():
        if not (tmp_path / "data").exists():
            with open(tmp_path / "downloads", "a") as log:
                log.write("x")
            time.sleep(0.3)
            (tmp_path / "data").touch()
        return [1]

    factory = Factory(download)
    workers = [
        multiprocessing.get_context("fork").Process(target=build, args=(factory, Shard(0, 1)))
        for _ in range(4)
    ]
    for step in ("start", "join"):
        for worker in workers:
            getattr(worker, step)()
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert (tmp_path / "downloads").read_text() == "x"


@pytest.mark.parametrize(("seconds", "tasks"), [(0.001, 4), (15, 4), (600, 120), (10**7, 1000)])
def test_tasks_last_seconds_and_fill_whole_waves(seconds, tasks):
    plan = read_pass(lambda: Calls(10**6), block_rows=10**6 / seconds).plan
    assert sizing.task_count(plan, ReadOptions(), 2) == tasks
