import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from ray_torchsource import ParquetDataset
from tests import SAMPLES
from tests._columns.cases import assert_same, grid, target
from tests._datasets.parquet.pickles import KINDS, claiming, let_ray_unpickle, pickled_table

pytestmark = pytest.mark.usefixtures("with_ray")
CUBES = list(np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5))
RAGGED = [np.ones((1, 2), np.uint8), None, np.zeros((0, 3), np.uint8)]


def write(path, values):
    from ray_torchsource._ray.blocks.importing import from_batch

    pq.write_table(from_batch({"x": values}), path)


def column(path, name="x"):
    return [row[name] for row in ParquetDataset(path)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickled_column_is_refused_and_the_others_are_read(tmp_path, monkeypatch, kind):
    let_ray_unpickle(monkeypatch)
    table = pickled_table(kind, tmp_path / "ran")
    pq.write_table(table, tmp_path / "a.parquet")
    pq.write_metadata(table.schema, tmp_path / "_common_metadata")
    for options in ({}, {"columns": ["text"], "filters": [("x", "=", 1)]}):
        with pytest.raises(ValueError, match=r"Column 'x' of .*a\.parquet .*could run code.*`columns`"):
            ParquetDataset(tmp_path, **options)
    assert list(ParquetDataset(tmp_path, columns=["text"], filters=[("text", "!=", "")])) == [
        {"text": "safe"}
    ]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["cell", "shape"])
def test_those_pickles_do_run_under_pyarrow(tmp_path, monkeypatch, kind):
    let_ray_unpickle(monkeypatch)
    pq.write_table(pickled_table(kind, tmp_path / "ran"), tmp_path / "a.parquet")
    with pytest.raises(TypeError):
        len(pq.ParquetFile(tmp_path / "a.parquet").read()["x"][0].as_py())
    assert (tmp_path / "ran").exists()


def test_a_shape_that_an_older_ray_pickled_is_read_without_loading_it(tmp_path):
    field = claiming("ray.data.arrow_tensor", pa.list_(pa.int64()), pickle.dumps((2, 1)))
    pq.write_table(pa.table([[[1, 2]]], pa.schema([field])), tmp_path / "a.parquet")
    assert_same(column(tmp_path), [np.array([[1], [2]])])


def test_a_newer_nested_type_is_refused_and_an_unknown_type_is_its_storage(tmp_path):
    for name in ("ray_torchsource.nested", "theirs"):
        field = claiming(name, pa.int64(), b'{"version": 2}')
        pq.write_table(pa.table([[7]], pa.schema([field])), tmp_path / name)
    assert column(tmp_path / "theirs") == [7]
    with pytest.raises(ValueError, match="version 2 needs a newer ray-torchsource"):
        ParquetDataset(tmp_path / "ray_torchsource.nested")


def test_our_own_output_keeps_its_shapes_with_and_without_ray(tmp_path):
    nested = [{"boxes": [np.ones((n, 4))], "pair": (np.array(n, np.int8), "a")} for n in range(2)]
    expected = {tmp_path / "cubes": CUBES, tmp_path / "ragged": RAGGED, tmp_path / "nested": nested}
    for path, values in expected.items():
        write(path, values)
    expected[SAMPLES / "nested_v1.parquet"] = [(grid(i, 2) * 1j, target(i), {}) for i in range(3)]
    script = (
        "import pickle, sys, ray_torchsource as rts\n"
        "rows = [[row.popitem()[1] for row in rts.ParquetDataset(path)] for path in sys.argv[1:]]\n"
        "assert 'ray' not in sys.modules\n"
        "sys.stdout.buffer.write(pickle.dumps(rows))"
    )
    without = pickle.loads(subprocess.check_output([sys.executable, "-c", script, *expected]))
    here = [[row.popitem()[1] for row in pickle.loads(pickle.dumps(ParquetDataset(p)))] for p in expected]
    assert repr(here) == repr(without)
    for found, values in zip(here, expected.values(), strict=True):
        assert_same(found, values)
    (batch,) = DataLoader(ParquetDataset(tmp_path / "cubes"), batch_size=2)
    torch.testing.assert_close(batch["x"], torch.from_numpy(np.stack(CUBES)))


def test_rays_tensors_of_text_are_text(tmp_path):
    from ray.data.extensions import ArrowTensorArray

    pq.write_table(pa.table({"x": ArrowTensorArray.from_numpy(np.array([[["a", "éé"]]]))}), tmp_path / "a")
    assert column(tmp_path)[0].tolist() == [["a", "éé"]]


def test_a_column_may_start_null_or_of_one_shape(tmp_path):
    parts = [[None], [np.ones((2, 2), np.uint8), None], [np.ones((4, 1), np.uint8)], RAGGED]
    for number, values in enumerate(parts):
        write(tmp_path / f"{number}.parquet", values)
    assert_same(column(tmp_path), [value for values in parts for value in values])
