import dataclasses
import datetime as dt
import enum
import logging
import pickle
import threading
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from decimal import Decimal
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource import SampleError
from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.dense import Recycler
from ray_torchsource._columns.layout import is_structured
from ray_torchsource._columns.types import PICKLED
from tests._columns.cases import PARIS, assert_same, grid, target

Pair = namedtuple("Pair", ["a", "b"])


@dataclasses.dataclass
class Record:
    a: object
    b: object


class Colour(enum.IntEnum):
    RED = 1


def fill(builder, samples, run=3, first=0):
    for start in range(0, len(samples), run):
        part = samples[start : start + run]
        builder.add(part, range(first + start, first + start + len(part)))
    return builder


def values_of(builder):
    return {name: list(c) if isinstance(c, np.ndarray) else decode(c) for name, c in builder.finish().items()}


def columns(samples, run=3, **options):
    return values_of(fill(BlockBuilder(**options), samples, run))


def column(values, run=3):
    return columns([(value,) for value in values], run)["item_0"]


@pytest.mark.parametrize(
    "make",
    [dict, OrderedDict, UserDict, Pair, Record],
)
def test_keys_and_fields_become_columns(make):
    assert is_structured(make(a=1, b="x"))
    assert columns([make(a=1, b="x"), make(b="y", a=2)]) == {"a": [1, 2], "b": ["x", "y"]}


def test_tuples_lists_and_single_values_get_their_names():
    assert columns([(1, "x"), [2, "y"]]) == {"item_0": [1, 2], "item_1": ["x", "y"]}
    assert columns([(1, "x")], column_names=("n", "s"), index_column="i") == {"n": [1], "s": ["x"], "i": [0]}
    assert columns([None, "ab"]) == {"item": [None, "ab"]}
    assert columns(["ab"], column_names=["text"]) == {"text": ["ab"]}
    assert not any(map(is_structured, ["ab", None, torch.ones(2), Record]))


def test_without_unpacking_samples_stay_whole():
    samples = [(grid(i, 3, 2 + i), target(i)) for i in range(5)]
    assert_same(columns(samples, unpack=False), {"item": samples})
    assert columns([Pair(1, 2)], unpack=False)["item"][0].b == 2


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        ((1, 2), {"column_names": ["a"]}, r"column_names=\['a'\] has 1 names, but each sample has 2 fields"),
        ((1, 2), {"column_names": ["a", "b"], "unpack": False}, "has 2 names.*a single value"),
        ((1, 2), {"column_names": ["a", "a"]}, "repeat"),
        ({"a": 1}, {"column_names": ["b"]}, "rename_columns"),
        ({"index": 1}, {"index_column": "index"}, "index_column='index' collides"),
        ({1: 1, "1": 2}, {}, "repeat"),
        ({"a": 1}, {"select": ["b"]}, r"\['b'\] were selected"),
        ({}, {}, "no fields"),
    ],
)
def test_names_that_do_not_fit_are_refused(sample, options, message):
    with pytest.raises(ValueError, match=message):
        columns([sample], **options)


@pytest.mark.parametrize("run", [1, 4, 100])
@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        ({"a": 1}, None, "is None"),
        ((1, 2), (1, 2, 3), "3 fields, but other samples have 2 fields"),
        ((1, 2), "ab", "a single value"),
        (1, (1, 2), "2 fields"),
        (grid(0, 2), grid(0, 2).double(), "float64, rank 1 in column 'item', but.*float32, rank 1"),
        (grid(0, 2), grid(0, 2).half(), "float16"),
        (grid(0, 2), grid(0, 2).bool(), "bool"),
        (np.ones(2), np.ones(2, "f4"), "float32"),
        (grid(0, 2, 2), grid(0, 3, 2, 2), "rank 3.*rank 2"),
        (grid(0, 1), torch.tensor(1.0), "rank 0.*rank 1"),
        (grid(0, 2), "text", "string"),
        (grid(0, 2), PurePosixPath("a"), "a Python object"),
        (1, True, "bool"),
        (1.5, True, "bool"),
        ("a", b"a", "binary"),
        (1, "1", "string"),
        (np.float32(1), 0.1, "float64"),
        (0.5, 2**53 + 1, "9007199254740993"),
        (2**53 + 1, 0.5, "9007199254740993"),
        (2**64 - 1, -1, "-1"),
        (dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=PARIS), "Europe/Paris"),
        (([1],), ([[1]],), "list of"),
        (({"boxes": grid(0, 1, 4)},), ({"boxes": grid(0, 0)},), r"rank 1 in column 'item_0'\['boxes'\]"),
        ((PurePosixPath("a"),), (threading.Lock(),), "could not be stored.*lock"),
    ],
)
def test_a_sample_that_does_not_fit_is_named(usual, odd, message, run):
    builder = BlockBuilder()
    builder.reserve(100)
    with pytest.raises(SampleError, match=f"sample 1006 .*{message}") as caught:
        fill(builder, [usual] * 6 + [odd, usual], run, first=1000)
    assert caught.value.index == 1006
    assert builder.rows == 6 // run * run
    assert {len(values) for values in builder.finish().values()} == {6 // run * run}


@pytest.mark.parametrize("run", [1, 4, 100])
def test_a_key_that_a_sample_lacks_is_null_until_a_block_has_shown_the_columns(run):
    samples = [{"a": grid(0, 2)}] * 4 + [{"b": 1}, defaultdict(int, c="x"), {"b": 2, "a": grid(0, 2)}]
    builder = fill(BlockBuilder(index_column="i"), samples, run)
    block = builder.finish()
    assert list(block) == ["a", "b", "c", "i"]
    assert block["a"].is_valid().to_pylist() == [True] * 4 + [False, False, True]
    assert block["b"].to_pylist() == [None] * 4 + [1, None, 2]
    assert block["c"].to_pylist() == [None] * 5 + ["x", None]
    with pytest.raises(SampleError, match=r"sample 8 has the keys \['d'\], which the first samples lack"):
        fill(builder, [{"b": 1}, {"d": 1}], run, first=7)


def test_the_layout_holds_across_blocks_and_builders():
    builder = fill(BlockBuilder(index_column="i"), [{"x": grid(0, 2, 2), "y": None, "z": []}])
    builder.finish()
    layout = pickle.loads(pickle.dumps(builder.layout))
    assert layout == builder.layout
    assert layout.signatures() == {"x": "float32, rank 2", "y": None, "z": None, "i": "64-bit number, rank 0"}
    for later in (builder, BlockBuilder(index_column="i", layout=layout)):
        with pytest.raises(SampleError, match="rank 1"):
            later.add([{"x": grid(0, 2), "y": None, "z": []}], [7])


@pytest.mark.parametrize("run", [7, 128])
@pytest.mark.parametrize(
    ("early", "late"),
    [
        (None, grid(1, 2, 2)),
        (None, 2**63 - 1),
        (None, target(2)),
        (grid(0, 2, 2), grid(1, 3, 2)),
        (grid(0, 2, 2), grid(1, 1, 4)),
        (grid(0, 2, 2), None),
        (grid(0, 0), grid(1, 3)),
        ([], ["a"]),
        ({"a": None}, {"a": grid(0, 2)}),
        (Decimal("1.5"), Decimal("0.123456789012345678901234567890")),
    ],
)
def test_a_column_may_change_after_a_thousand_rows(early, late, run):
    values = [early] * 1000 + [late, early, late]
    assert_same(column(values, run), values)


def test_integers_join_floats_where_that_is_exact():
    assert_same(column([1, 2, 3, 2.5, None, 2**53]), [1.0, 2.0, 3.0, 2.5, None, float(2**53)])
    assert_same(column([[1, 2], [0.5, 3]], run=1), [[1.0, 2.0], [0.5, 3.0]])
    assert_same(column([1, np.int64(2), torch.tensor(3), 2**64 - 1]), [1, 2, 3, 2**64 - 1])


@pytest.mark.parametrize("run", [1, 3])
@pytest.mark.parametrize(
    "values",
    [
        [PurePosixPath("a"), None],
        [1, 2**70],
        [Colour.RED],
        ["a", "\ud800"],
        [[1, "a"]],
        [[2**60 + 1, 0.5]],
        [{"a": 1}, {"b": 2}],
        [{"a": [1]}, {"a": {"b": 1}}],
        [{1: 2}],
        [{"__0__": 1}],
        [(1,), (1, 2)],
        [Decimal("1"), Decimal("Infinity")],
        [dt.datetime(2020, 1, 1, tzinfo=PARIS), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)],
    ],
)
def test_what_arrow_cannot_hold_is_pickled_exactly(values, run):
    (stored,) = fill(BlockBuilder(), [(value,) for value in values], run).finish().values()
    assert stored.type == PICKLED
    assert_same(decode(stored), values)


def test_values_of_numpy_pandas_and_torchvision_are_stored_without_pickling():
    import pandas as pd
    from torchvision import tv_tensors

    boxes = tv_tensors.BoundingBoxes(grid(0, 1, 4), format="XYXY", canvas_size=(9, 9))
    stamp = pd.Timestamp("2024-07-01 12:00:00.000000001", tz="Europe/Paris")
    moment = dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=PARIS)
    for value, expected in [
        (boxes, grid(0, 1, 4)),
        (stamp, stamp),
        (np.datetime64("2024-07-01T12:00:00"), dt.datetime(2024, 7, 1, 12)),
        (np.array(["a", "bc"]), ["a", "bc"]),
        (np.str_("a"), "a"),
        (torch.Size([3, 4]), [3, 4]),
        (torch.tensor([1j]).conj(), torch.tensor([-1j])),
        (torch.ones(2).to(torch.float8_e4m3fn), torch.ones(2)),
        (dt.timedelta(days=-1, microseconds=1), dt.timedelta(days=-1, microseconds=1)),
    ]:
        builder = fill(BlockBuilder(), [(value,)] * 4)
        assert builder.layout.types != (PICKLED,)
        assert_same(values_of(builder)["item_0"], [expected] * 4)
    assert column([moment])[0].timestamp() == moment.timestamp()


def test_sparse_and_masked_arrays_are_pickled_whole():
    sparse, masked = torch.eye(3).to_sparse(), np.ma.masked_equal([1, 2], 2)
    assert [value.to_dense().tolist() for value in column([sparse] * 2)] == [torch.eye(3).tolist()] * 2
    assert column([masked])[0].tolist() == [1, None]


def test_a_nested_column_is_pickled_from_the_block_where_its_inside_changes():
    builder = fill(BlockBuilder(unpack=False), [(grid(0, 2), None)])
    assert builder.finish()["item"].type != PICKLED
    later = fill(builder, [(grid(0, 2), 7)]).finish()["item"]
    assert later.type == PICKLED
    assert_same(decode(later), [(grid(0, 2), 7)])


def test_a_pickled_column_is_warned_of_once_by_name(caplog):
    samples = [{"odd paths": PurePosixPath("a"), "n": 1}] * 9
    with caplog.at_level(logging.WARNING):
        builder = fill(BlockBuilder(), samples)
        builder.finish()
        fill(builder, samples)
        fill(BlockBuilder(), samples)
    assert ["'odd paths'" in record.getMessage() for record in caplog.records] == [True]


def test_a_pickled_view_leaves_its_storage_behind():
    store = torch.arange(100_000.0)
    builder = fill(BlockBuilder(unpack=False), [Record(store[5:7], 1)])
    assert builder.nbytes < 2000
    assert values_of(builder)["item"][0].a.tolist() == [5, 6]


def test_nesting_has_a_limit():
    value = grid(0, 2)
    for _ in range(16):
        value = [value]
    assert_same(column([value]), [value])
    endless = []
    endless.append(endless)
    for too_deep in ([value], endless):
        with pytest.raises(SampleError, match="sample 0 nests more than 16 levels"):
            column([too_deep])


def test_columns_that_are_not_selected_are_not_converted():
    samples = [{"a": i, "lock": threading.Lock(), "b": -i} for i in range(2)]
    built = columns(samples, select=["i", "b"], index_column="i")
    assert list(built.items()) == [("i", [0, 1]), ("b", [0, -1])]


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_samples_are_copied_before_add_returns_and_blocks_stay_apart(make):
    reused, tags = make(2), [0]
    builder, blocks = BlockBuilder(), []
    for i in range(6):
        reused[:], tags[0] = i, i
        builder.add([(reused, tags, {"t": reused})], [i])
        if i % 2:
            blocks.append(builder.finish())
    assert [row[0] for block in blocks for row in block["item_0"]] == list(range(6))
    assert [row[0] for block in blocks for row in decode(block["item_1"])] == list(range(6))
    assert [row["t"][0] for block in blocks for row in decode(block["item_2"])] == list(range(6))


@pytest.mark.parametrize("unpack", [True, False])
def test_stacked_fields_give_the_same_block_as_their_rows(unpack):
    fields = [grid(0, 6, 2, 3), torch.arange(6), grid(0, 2, 6).T.bfloat16(), grid(0, 6) * 1j, grid(0, 6) > 2]
    by_row = fill(BlockBuilder(unpack=unpack, index_column="i"), list(zip(*fields, strict=True)))
    stacked = BlockBuilder(unpack=unpack, index_column="i")
    for rows in (range(4), range(4, 6)):
        stacked.add_stacked([field[rows.start : rows.stop] for field in fields], rows)
    assert (stacked.layout, stacked.rows, stacked.nbytes) == (by_row.layout, 6, by_row.nbytes)
    assert_same(values_of(stacked), values_of(by_row))
    with pytest.raises(SampleError, match=r"sample 6 .*float64"):
        stacked.add_stacked([fields[0].double(), *fields[1:]], range(6, 12))


def test_stacked_fields_are_not_copied():
    images = grid(0, 6, 2, 3)
    builder = BlockBuilder()
    builder.add_stacked([images[2:5]], range(2, 5))
    assert np.shares_memory(builder.finish()["item_0"], images.numpy())


shapes = st.none() | st.sampled_from([(2, 2), (2, 2), (2, 2), (0, 2), (1, 4)])
rows = st.tuples(
    shapes, st.none() | st.text(max_size=3), st.lists(st.none() | st.integers(-(2**63), 2**63 - 1))
)


@given(st.lists(rows, min_size=1, max_size=12), st.integers(1, 12), st.integers(0, 12))
def test_rows_and_size_do_not_depend_on_runs_or_hints(drawn, run, hint):
    samples = [(shape and grid(i, *shape), text, ints) for i, (shape, text, ints) in enumerate(drawn)]
    builder = BlockBuilder()
    builder.reserve(hint)
    assert fill(builder, samples, run).nbytes == fill(BlockBuilder(), samples, 1).nbytes
    assert_same(list(zip(*values_of(builder).values(), strict=True)), samples)


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | st.binary(max_size=2)
documents = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.sampled_from("ab"), inner)
    ),
    max_leaves=6,
)


@given(st.lists(documents, min_size=1, max_size=4), st.integers(1, 4))
def test_any_values_come_back_equal_or_are_refused(values, run):
    try:
        stored = column(values, run)
    except SampleError:
        assert len(values) > 1
        return
    assert stored == values or repr(stored) == repr(values) or "nan" in repr(values)


def test_a_blocks_memory_is_lent_again_only_once_nothing_refers_to_it():
    memory, shape, dtype = Recycler(), (2048, 1024), np.dtype("float32")
    first = memory.empty(shape, dtype)
    address, row = first.ctypes.data, pa.array(first[7])
    del first
    second = memory.empty(shape, dtype)
    assert second.ctypes.data != address
    del row
    assert memory.empty(shape, dtype).ctypes.data == address
