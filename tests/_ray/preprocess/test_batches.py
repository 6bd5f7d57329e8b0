"""Sizes, formats and errors, in this process."""

import decimal
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray.data.preprocessor import PreprocessorNotFittedException
from ray.data.preprocessors import Chain as RayChain
from ray.data.preprocessors import StandardScaler

from ray_torchsource import BatchMapper, Chain, Preprocessor
from ray_torchsource._ray.preprocess import stages
from ray_torchsource._ray.preprocess.stages import plan_stages


class Spy(Preprocessor):
    def __init__(self, **options):
        super().__init__(**options)
        self.seen = []

    def _transform_arrow(self, table):
        self.seen.append(table.num_rows)
        return table


def run(preprocessor, rows, **sizes):
    table = pa.table({"x": pa.array(range(rows), pa.int64())})
    for stage in plan_stages(preprocessor, **sizes):
        table = pa.concat_tables(stage.start()(table))
    return table["x"].to_pylist()


@pytest.mark.parametrize(
    ("caller", "own", "chain", "fallback", "seen"),
    [
        (100, 200, 300, 400, [100] * 6),
        (None, 200, 300, 400, [200] * 3),
        (None, None, 300, 400, [300, 300]),
        (None, None, None, 400, [400, 200]),
        (None, None, None, None, [256, 256, 88]),
        ("block", 200, None, None, [600]),
        (None, "block", 300, 400, [600]),
    ],
)
def test_the_first_size_that_is_set_wins(caller, own, chain, fallback, seen):
    spy = Spy(transform_batch_size=own)
    run(Chain(Chain(spy), transform_batch_size=chain), 600, caller_size=caller, fallback_size=fallback)
    assert spy.seen == seen


@given(st.integers(1, 60), st.lists(st.integers(1, 70) | st.just("block"), min_size=1, max_size=4))
def test_each_member_gets_full_batches_of_its_own_size_and_the_rows_keep_their_order(rows, sizes):
    spies = [Spy(transform_batch_size=size) for size in sizes]
    assert run(Chain(*spies), rows) == list(range(rows))
    for spy, size in zip(spies, sizes, strict=True):
        size = rows if size == "block" else size
        assert spy.seen == [min(size, rows - start) for start in range(0, rows, size)]


def test_the_setter_changes_and_clears_the_size():
    spy = Spy(transform_batch_size=5)
    for size in (200, None):
        spy.set_transform_batch_size(size)
        run(spy, 300)
    assert spy.seen == [200, 100, 256, 44]


def test_the_default_size_warns_once_and_names_the_members_that_take_it(recwarn):
    chain = Chain(Spy(), BatchMapper(len), BatchMapper(sum, batch_size=4))
    plan_stages(chain)
    plan_stages(chain, warn=True, caller_size=3)
    plan_stages(chain, warn=True, fallback_size=3)
    assert not recwarn.list
    plan_stages(chain, warn=True)
    (warning,) = recwarn.list
    assert "for Spy, len, so preprocessing takes 256 rows" in str(warning.message)


def test_resources_of_its_own_give_a_preprocessor_its_own_stage():
    shared = Chain(Spy(), Spy(), Spy(num_gpus=1), num_cpus=2)
    planned = plan_stages(
        Chain(Spy(), BatchMapper(Counter), Spy(concurrency=1), Spy(concurrency=1), shared, Spy())
    )
    assert [
        (len(stage.steps), stage.standalone, stage.pool.cpus if stage.pool else 0) for stage in planned
    ] == [
        (2, False, 1),
        (1, True, 0),
        (1, True, 0),
        (2, True, 0),
        (1, True, 2),
        (1, False, 0),
    ]


def test_a_stage_yields_once_for_a_block_unless_the_output_is_large(monkeypatch):
    (stage,) = plan_stages(Spy(transform_batch_size=10))
    block = pa.table({"x": np.arange(95)})
    assert [table.num_rows for table in stages._Worker(stage, None)(block)] == [95]
    monkeypatch.setattr(stages, "_OUTPUT_BYTES", 40 * 8)
    assert [table.num_rows for table in stages._Worker(stage, None)(block)] == [40, 40, 15]


BATCHES = {
    "numpy": (dict, lambda: {"x": np.array([1, 2, 3])}),
    "torch": (dict, lambda: {"x": torch.tensor([1, 2, 3])}),
    "pandas": (pd.DataFrame, lambda: pd.DataFrame({"x": [1, 2, 3]})),
    "pyarrow": (pa.Table, lambda: pa.table({"x": [1, 2, 3]})),
}


@pytest.mark.parametrize("given_format", BATCHES)
@pytest.mark.parametrize("batch_format", BATCHES)
def test_the_function_gets_its_format_and_the_caller_gets_theirs(batch_format, given_format):
    def double(batch):
        assert type(batch["x"]) is type(BATCHES[batch_format][1]()["x"])
        if batch_format == "pyarrow":
            return pa.table({"x": batch["x"].to_numpy() * 2})
        batch["x"] *= 2
        return batch

    kind, make = BATCHES[given_format]
    batch = make()
    result = BatchMapper(double, batch_format, 2).transform_batch(batch)
    assert isinstance(result, kind)
    assert type(result["x"]) is type(batch["x"])
    assert ([int(x) for x in result["x"]], [int(x) for x in batch["x"]]) == ([2, 4, 6], [1, 2, 3])


class Halve(Preprocessor):
    def _transform_numpy(self, array):
        return array / 2


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize(
    "halve",
    [
        Halve(),
        BatchMapper(lambda array: array / 2, batch_size=1),
        BatchMapper(lambda tensor: tensor.div(2), "torch"),
        BatchMapper(lambda array: {"__value__": array / 2}),
        BatchMapper(lambda frame: frame[["__value__"]] / 2, "pandas"),
        Chain(Halve(), Spy(concurrency=1), BatchMapper(lambda array: array * 2), Halve()),
        Chain(
            BatchMapper(lambda array: {"a": array, "b": -array / 2}), BatchMapper(lambda b: b["a"] + b["b"])
        ),
    ],
)
def test_a_bare_array_stays_bare(halve, make):
    for given_rows, expected in ([2.0, 4.0], [1, 2]), ([[2.0, 4.0], [6.0, 8.0]], [[1, 2], [3, 4]]):
        result = halve.transform_batch(make(given_rows))
        assert type(result) is type(make(given_rows))
        assert result.tolist() == expected


def test_a_function_cannot_alter_the_callers_bare_array():
    array = np.array([2.0, 4.0])
    assert BatchMapper(lambda a: np.divide(a, 2, out=a)).transform_batch(array).tolist() == [1, 2]
    assert array.tolist() == [2, 4]


def test_a_function_of_dicts_that_is_given_a_bare_array_names_the_fix():
    mapper = BatchMapper(lambda batch: {"__value__": batch["__value__"] + 1})
    with pytest.raises(IndexError, match=r"bare numpy array of 2 rows.*\{'__value__': array\}"):
        mapper.transform_batch(np.zeros(2))
    assert mapper.transform_batch({"__value__": np.zeros(2)})["__value__"].tolist() == [1, 1]


def test_a_bare_array_is_no_answer_to_a_caller_who_gave_columns():
    with pytest.raises(TypeError, match=r"must return a dict of columns.*ndarray"):
        BatchMapper(lambda batch: batch["x"]).transform_batch({"x": np.zeros(2)})


def test_a_chain_names_the_columns_that_it_reads_and_writes_as_rays_does():
    one = Chain(StandardScaler(["a"]))
    assert one.get_input_columns() == one.get_output_columns() == ["a"]
    members = [
        StandardScaler(["a", "b"], output_columns=["c", "b"]),
        BatchMapper(len),
        Chain(StandardScaler(["c", "d", "a"]), RayChain(StandardScaler(["e"], output_columns=["f"]))),
    ]
    for chain in (Chain(*members), RayChain(*members)):
        assert chain.get_input_columns() == ["a", "b", "d", "e"]
        assert chain.get_output_columns() == ["c", "b", "d", "a", "f"]


@pytest.mark.parametrize("batch_format", BATCHES)
def test_columns_that_a_function_leaves_alone_stay_exact(batch_format):
    table = pa.table(
        {
            "big": [2**62 + 1, None, None],
            "text": ["é", None, ""],
            "bytes": [b"a\0", b"", None],
            "money": [decimal.Decimal("1.10"), None, decimal.Decimal("2.25")],
            "when": pa.array([1, 2, None], pa.timestamp("ns", "Asia/Tokyo")),
            "nested": [{"a": [2**62 + 1, None]}, None, {"a": []}],
        }
    )
    assert BatchMapper(lambda batch: batch, batch_format, 2).transform_batch(table).equals(table)


def test_a_function_may_drop_rows_and_change_shapes_between_batches():
    drop = BatchMapper(lambda batch: {"x": batch["x"][batch["x"] > 1]}, batch_size=2)
    widen = BatchMapper(lambda batch: {"y": np.ones((1, batch["x"].item()))}, batch_size=1)
    result = Chain(drop, widen).transform_batch({"x": np.arange(5)})
    assert [row.shape for row in result["y"]] == [(2,), (3,), (4,)]
    assert len(drop.transform_batch({"x": np.arange(2)})["x"]) == 0


class Counter:
    def __init__(self, start):
        self.calls = start

    def __call__(self, batch):
        self.calls += 1
        return {"x": np.full(len(batch["x"]), self.calls)}


def test_a_class_is_built_once_and_its_instance_is_never_pickled():
    mapper = BatchMapper(partial(Counter, 10), batch_size=1)
    calls = [mapper.transform_batch({"x": np.zeros(2)})["x"].tolist() for _ in range(2)]
    assert calls == [[11, 12], [13, 14]]
    assert pickle.loads(pickle.dumps(mapper)).transform_batch({"x": np.zeros(1)})["x"].tolist() == [11]


@pytest.mark.parametrize(
    "allocate", [partial(np.empty, dtype="uint8"), partial(torch.empty, dtype=torch.uint8)]
)
def test_running_out_of_memory_names_the_stage_and_the_argument(allocate):
    def greedy(batch):
        allocate(2**60)

    with pytest.raises(
        MemoryError, match=r"preprocessing stage .* greedy, .* 7 rows. Lower preprocess_batch_size"
    ):
        run(BatchMapper(greedy), 20, caller_size=7)


def test_a_failing_function_is_named_with_the_columns_that_it_got():
    with pytest.raises(KeyError, match=r"(?s)image.*preprocessor <lambda>.*columns \['x'\]"):
        run(BatchMapper(lambda batch: batch["image"]), 3)
    with pytest.raises(TypeError, match=r"<lambda> must return a dict of columns.*NoneType"):
        run(BatchMapper(lambda batch: None), 3)


def test_an_unfitted_member_is_named():
    chain = Chain(BatchMapper(len), StandardScaler(["x"]))
    assert chain.fit_status() == "NOT_FITTED"
    with pytest.raises(PreprocessorNotFittedException, match="StandardScaler has not been fitted"):
        chain.transform_batch({"x": np.zeros(1)})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BatchMapper(len, batch_size=0), "batch_size must be 1 or more"),
        (lambda: BatchMapper(len, batch_size="default"), "or 'block'.*'default'"),
        (lambda: BatchMapper(len, batch_size=2, transform_batch_size=3), "two names for one setting"),
        (lambda: BatchMapper(len, "arrow"), "batch_format must be one of"),
        (lambda: BatchMapper(dict), "dict must define __call__"),
        (lambda: BatchMapper("len"), "fn must be a function or a class"),
        (lambda: Spy().set_transform_batch_size(2.5), "transform_batch_size must be a whole number"),
        (lambda: Spy(num_cpus=-1), "num_cpus must be 0 or more"),
        (lambda: Spy(num_gpus="1"), "num_gpus must be a number"),
        (lambda: Spy(concurrency=(3, 2)), "second number of concurrency must be 3 or more"),
        (lambda: Spy().transform({"x": [1]}), "call transform_batch"),
        (lambda: Spy().transform_batch([1]), "but got list"),
        (lambda: Chain(len), "wrap it in BatchMapper"),
        (lambda: run(Preprocessor(), 1), "must define one of"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_stop_iteration_from_a_function_is_an_error():
    def stops(batch):
        return next(iter([])) if 5 in batch["id"] else batch

    with pytest.raises(RuntimeError, match="stops raised StopIteration"):
        BatchMapper(stops, batch_size=2).transform_batch({"id": np.arange(10)})
