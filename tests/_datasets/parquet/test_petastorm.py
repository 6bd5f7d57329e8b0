"""The sample store was encoded by Petastorm's own codecs: see devtools/petastorm_store.py."""

import io
import pickle
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from devtools.petastorm_store import SAMPLE, sample_rows
from ray_torchsource import ParquetDataset
from ray_torchsource._datasets.parquet.petastorm import parse_schema
from tests._datasets.parquet.pickles import MakesFolder

KEY = b"dataset-toolkit.unischema.v1"
PICKLED = pq.read_metadata(SAMPLE / "_common_metadata").metadata[KEY]
PROTOCOL_0 = SAMPLE.with_name("petastorm_schema_protocol_0.pickle").read_bytes()


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "store")


def set_schema(store, pickled):
    pq.write_metadata(pa.schema([("id", pa.int64())], {KEY: pickled}), store / "_common_metadata")


def set_cells(store, name, cell):
    file = store / "part=1" / "part-0.parquet"
    table = pq.ParquetFile(file).read()
    pq.write_table(table.set_column(table.column_names.index(name), name, [[cell] * len(table)]), file)


def assert_holds_the_sample(dataset):
    for row, expected in zip(dataset, sample_rows(), strict=True):
        assert np.abs(row.pop("jpeg") - expected.pop("jpeg").astype(int)).max() <= 3
        assert {name: type(value) for name, value in row.items()} == {n: type(v) for n, v in expected.items()}
        for name, value in expected.items():
            np.testing.assert_array_equal(row[name], value, strict=True, err_msg=name)
            assert not isinstance(value, np.ndarray) or row[name].flags.writeable


@pytest.mark.parametrize("threads", [1, 3])
def test_every_codec_gives_back_what_was_written(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_holds_the_sample(pickle.loads(pickle.dumps(ParquetDataset(SAMPLE))))
    assert "petastorm" not in sys.modules and "pyspark" not in sys.modules


def test_threads_keep_the_order_when_there_are_more_runs_than_they_read_ahead(store, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    file = store / "part=1" / "part-0.parquet"
    pq.write_table(pq.ParquetFile(file).read().take([0, 1, 1] * 7), file, row_group_size=1)
    rows = ParquetDataset(store, columns=["png"])
    assert [row["png"].item(0) for row in rows] == [0, 1, 2, 3, *[4, 5, 5] * 7]


@pytest.mark.parametrize("package", [b"petastorm", b"av.ml.dataset_toolkit"])
def test_a_schema_in_the_old_form_and_under_a_former_name(store, package):
    set_schema(store, PROTOCOL_0.replace(b"petastorm", package).replace(b"\nstr_\n", b"\nunicode_\n"))
    assert_holds_the_sample(ParquetDataset(store))


def test_a_schema_whose_fields_pyspark_pickled():
    field = b"cpyspark.serializers\n_restore\n(S'UnischemaField'\n(t(S'n'\ncnumpy\nuint8\n(tNI00\nttR"
    fields = b"ccollections\nOrderedDict\n((l(lS'n'\na" + field + b"aatR"
    schema = b"cpetastorm.unischema\nUnischema\n(tR(dS'_fields'\n" + fields + b"sb."
    assert [(f.name, f.dtype, f.codec) for f in parse_schema(schema, "").values()] == [("n", "uint8", None)]


def test_filters_columns_and_the_default_collate():
    dataset = ParquetDataset(SAMPLE, columns=["png16", "small", "words"], filters=[("part", "=", 1)])
    (batch,) = DataLoader(dataset, batch_size=2)
    expected = np.stack([row["png16"] for row in sample_rows()[4:]])
    np.testing.assert_array_equal(batch["png16"].numpy(), expected, strict=True)
    assert (batch["small"].dtype, batch["small"].tolist()) == (torch.uint8, [254, 255])
    assert batch["words"][0].tolist() == ["aaaa", "bc"]


def test_an_unknown_codec_is_named_and_the_other_columns_still_read(store):
    set_schema(store, PROTOCOL_0.replace(b"petastorm.codecs\nCompressedNdarrayCodec", b"ours\nZstdCodec"))
    with pytest.raises(ValueError, match=r"_common_metadata gives column 'packed' .* codec ours\.ZstdCodec"):
        ParquetDataset(store)
    assert [row["id"] for row in ParquetDataset(store, columns=["id"])] == list(range(6))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_schema_runs_no_code(store, protocol):
    set_schema(store, pickle.dumps(MakesFolder(store / "ran"), protocol))
    with pytest.raises(ValueError, match=r"_common_metadata could not be read .*mkdir, not a Unischema"):
        ParquetDataset(store)
    assert not (store / "ran").exists()


def test_a_cell_runs_no_code(store):
    cell = io.BytesIO()
    np.save(cell, np.array([MakesFolder(store / "ran")]))
    set_cells(store, "matrix", cell.getvalue())
    with pytest.raises(OSError, match=r"column 'matrix'.* pickled objects"):
        list(ParquetDataset(store))
    assert not (store / "ran").exists()


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (PICKLED[:200], "Error"),
        (b"N" * (4 * 2**20 + 1), "the limit is"),
        (b"Nr\xff\xff\xff\x7f.", "LONG_BINPUT"),
        (b"\x82\x01.", "EXT1"),
    ],
    ids=["cut", "huge", "huge memo", "extension"],
)
def test_a_damaged_schema_is_refused(store, pickled, cause):
    set_schema(store, pickled)
    with pytest.raises(ValueError, match=f"_common_metadata could not be read .*{cause}"):
        ParquetDataset(store)


@pytest.mark.parametrize("name", ["matrix", "packed", "png"])
def test_a_cut_cell_names_its_file_and_column(store, name):
    cell = pq.ParquetFile(store / "part=1" / "part-0.parquet").read()[name][0].as_py()
    set_cells(store, name, cell[: len(cell) * 7 // 8 - 10])
    with pytest.raises(OSError, match=rf"part=1/part-0\.parquet could not be read \(column '{name}'"):
        list(ParquetDataset(store))


def test_a_store_that_lacks_a_file_is_refused(store):
    shutil.rmtree(store / "part=1")
    with pytest.raises(FileNotFoundError, match=r"part=1/part-0\.parquet is missing"):
        ParquetDataset(store)


def test_only_images_need_opencv(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[petastorm\]"):
        ParquetDataset(SAMPLE)
    assert len(list(ParquetDataset(SAMPLE, columns=["matrix", "packed"]))) == 6
