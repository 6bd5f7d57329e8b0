"""Which outputs of a stage get their input's row numbers."""

import numpy as np
import pyarrow as pa
import pytest

from ray_torchsource._ray.blocks.importing import from_batch
from ray_torchsource._ray.preprocess.tracing import RowTracer
from ray_torchsource._ray.row_numbers import UNKNOWN, split_numbers
from tests._columns.cases import CASES

BLOCK = pa.table({"x": [3, 1, 2, 4], "label": [0, 0, 1, 1], "text": list("abcd"), "source": [5] * 4})


def numbers_of(*outputs):
    tracer = RowTracer(BLOCK, np.arange(10, 14), keeps_rows=False)
    tables = [tracer.numbered(pa.table(output), is_last=output is outputs[-1]) for output in outputs]
    return split_numbers(pa.concat_tables(tables))[0].tolist()


@pytest.mark.parametrize(
    "outputs",
    [
        [{"x": [3.0, 1.0, 2.0, 4.0], "label": [7, 7, 8, 8]}],
        [{"text": list("abcd")}],
        [{"text": list("ab")}, {"text": list("cd")}],
    ],
)
def test_an_unchanged_column_that_differs_in_every_row_shows_that_rows_stayed_in_place(outputs):
    assert numbers_of(*outputs) == [10, 11, 12, 13]


@pytest.mark.parametrize(
    "output",
    [
        {"x": [1, 2, 3, 4]},
        {"x": [1, 3, 2, 4], "label": [0, 0, 1, 1]},
        {"x": [10, 30, 20, 40], "label": [0, 0, 1, 1]},
        {"x": [2, 4, 6, 8], "source": [5] * 4},
        {"label": [0, 0, 1]},
        {"text": list("abcdabcd")},
    ],
    ids=[
        "sorted",
        "swapped within a label",
        "swapped and rewritten",
        "only a constant is left",
        "filtered",
        "expanded",
    ],
)
def test_rows_that_may_have_moved_have_no_numbers(output):
    assert set(numbers_of(output)) == {UNKNOWN}


IMAGES = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("kept", "expected"),
    [
        ({"image": IMAGES}, [0, 1, 2, 3]),
        ({"image": IMAGES[[0, 1, 1, 2]]}, [UNKNOWN] * 4),
        ({"a": [0, 0, 1, 1], "b": list("xyxy")}, [0, 1, 2, 3]),
        ({"a": [0, 0, 1, 1], "b": list("xyxx")}, [UNKNOWN] * 4),
    ],
)
def test_the_unchanged_columns_together_must_tell_all_rows_apart(kept, expected):
    tracer = RowTracer(from_batch({**kept, "y": [1, 2, 3, 4]}), np.arange(4), keeps_rows=False)
    output = tracer.numbered(from_batch({**kept, "y": [5, 6, 7, 8]}), is_last=True)
    assert split_numbers(output)[0].tolist() == expected


KINDS = {name: make for name, (make, _) in CASES.items()} | {"flags": lambda i: [True, None, False][i % 3]}


@pytest.mark.parametrize("name", KINDS)
def test_no_kind_of_column_hides_that_rows_have_moved(name):
    values = [KINDS[name](i) for i in range(7)]
    block = from_batch({"x": values, "y": list(range(7))})
    moved = from_batch({"x": values[1:] + values[:1]})
    output = RowTracer(block, np.arange(7), keeps_rows=False).numbered(moved, is_last=True)
    assert set(split_numbers(output)[0]) == {UNKNOWN}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_column_can_be_passed_on(name):
    values = [KINDS[name](i) for i in range(7)]
    block = from_batch({"x": values, "text": [str(i) * 5000 for i in range(7)], "y": [0] * 7})
    output = RowTracer(block, np.arange(7), keeps_rows=False).numbered(block.drop_columns("y"), is_last=True)
    assert split_numbers(output)[0].tolist() == list(range(7))
