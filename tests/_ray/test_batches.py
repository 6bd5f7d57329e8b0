from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ray_torchsource as rts
from ray_torchsource._ray.blocks.importing import from_batch
from ray_torchsource._ray.blocks.joining import concat
from tests._columns.cases import assert_same, grid


def block(start, stop):
    numbers = np.arange(start, stop)
    return from_batch({"n": numbers, "x": np.stack([numbers, -numbers], 1), "s": list(map(str, numbers))})


@given(
    st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=3), max_size=5),
    st.integers(1, 9),
    st.booleans(),
)
def test_batches_equal_slices_of_all_rows(chunk_lengths, size, drop_last):
    blocks, rows = [], 0
    for lengths in chunk_lengths:
        bounds = np.cumsum([rows, *lengths])
        blocks.append(concat(map(block, bounds[:-1], bounds[1:])))
        rows = bounds[-1]
    expected = [list(range(rows))[start : start + size] for start in range(0, rows, size)]
    expected = [numbers for numbers in expected if len(numbers) == size or not drop_last]
    data = SimpleNamespace(iter_batches=lambda **_: blocks)
    batches = list(rts.iter_torch_batches(data, batch_size=size, drop_last=drop_last))
    assert [batch["n"].tolist() for batch in batches] == expected
    assert [batch["x"].tolist() for batch in batches] == [[[n, -n] for n in numbers] for numbers in expected]
    assert [batch["s"] for batch in batches] == [list(map(str, numbers)) for numbers in expected]


@pytest.fixture
def data(cluster):
    data = cluster.data.from_arrow([block(0, 5), block(5, 6), block(6, 11)])
    data.context.execution_options.preserve_order = True
    return data


def test_each_pass_gives_fresh_tensors_that_are_safe_to_write_to(data):
    batches = rts.iter_torch_batches(data, batch_size=4, device=None)
    for _ in range(2):
        seen = []
        for batch in batches:
            seen.append(batch["x"][:, 0].tolist())
            batch["x"].zero_()
        assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]


def test_iterators_whole_blocks_and_dropping_the_last(data):
    def sizes(source, **options):
        return [len(batch["s"]) for batch in rts.iter_torch_batches(source, **options)]

    assert sizes(data.iterator(), batch_size=4, drop_last=True) == [4, 4]
    assert sizes(data, batch_size=None) == [5, 1, 5]
    assert sizes(data.limit(0)) == []


def test_dtypes_and_device_apply_to_ragged_columns_too(cluster):
    data = cluster.data.from_arrow(from_batch({"n": [1, 2], "r": [grid(0, 1), grid(0, 2)], "s": ["a", "b"]}))
    (batch,) = rts.iter_torch_batches(data, dtypes=torch.float16, device="meta")
    assert {(t.dtype, t.device.type) for t in [batch["n"], *batch["r"]]} == {(torch.float16, "meta")}
    assert batch["s"] == ["a", "b"]
    (batch,) = rts.iter_torch_batches(data, dtypes={"n": torch.uint8})
    assert (batch["n"].dtype, batch["r"][0].dtype) == (torch.uint8, torch.float32)
    with pytest.raises(ValueError, match=r"dtypes names \['m'\], but the batch has \['n', 'r', 's'\]"):
        list(rts.iter_torch_batches(data, dtypes={"m": torch.uint8}))


def test_collate_fn_gets_exact_numpy_arrays(cluster):
    data = cluster.data.from_arrow(pa.table({"id": [2**63 - 1, None], "n": [1, 2]}))
    (batch,) = rts.iter_torch_batches(data, collate_fn=lambda arrays: arrays)
    assert_same(batch, {"id": np.array([2**63 - 1, None]), "n": np.array([1, 2])})
    assert all(isinstance(array, np.ndarray) and array.flags.writeable for array in batch.values())


def test_pandas_blocks_are_read(cluster):
    (batch,) = rts.iter_torch_batches(cluster.data.from_pandas(pd.DataFrame({"n": [1, 2], "s": ["a", "b"]})))
    assert_same(batch, {"n": torch.tensor([1, 2]), "s": ["a", "b"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be 1 or more, but got 0"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"dtypes": "float32"}, "dtypes must be a torch.dtype"),
        ({"dtypes": torch.float32, "collate_fn": dict}, "cannot be combined"),
        ({"collate_fn": "pad"}, "collate_fn must be a function"),
        ({"device": "gpu"}, "device must be"),
    ],
)
def test_bad_arguments_are_refused_before_any_reading(options, message):
    data = mock.Mock(spec=["iter_batches"])
    with pytest.raises((TypeError, ValueError), match=message):
        rts.iter_torch_batches(data, **options)
    data.iter_batches.assert_not_called()


def test_a_torch_dataset_is_refused():
    with pytest.raises(TypeError, match=r"got list.*from_torch"):
        rts.iter_torch_batches([1, 2])


def test_an_iterator_that_ray_train_checkpoints_counts_only_the_rows_handed_over(data):
    module = pytest.importorskip(
        "ray.data.checkpoint.iterator", reason="an older Ray has no data checkpoints"
    )
    checkpointer = mock.create_autospec(module.RowIDBasedDataIteratorCheckpointer, instance=True)
    checkpointer._id_column = "n"
    checkpointer._checkpoint_config = mock.Mock(generate_id_column=None)
    iterator = data.iterator()
    iterator._enable_checkpointing(checkpointer)
    handed_over = []
    for batch in rts.iter_torch_batches(iterator, batch_size=2):
        handed_over += batch["n"].tolist()
        recorded = [call.args[0].metadata.row_ids for call in checkpointer.record_yielded_batch.mock_calls]
        assert [n for ids in recorded for n in ids["n"].to_pylist()] == handed_over
    assert handed_over == list(range(11))
