import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from ray_torchsource import ParquetDataset


@pytest.fixture
def folder(tmp_path):
    for name in "ab":
        table = pa.table({"id": range(100), "x": [0.5] * 100})
        pq.write_table(table, tmp_path / f"{name}.parquet", compression=None, write_page_checksum=True)
    return tmp_path


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: b"", lambda data: b"id,x\n1,0.5\n"])
def test_a_file_that_is_not_whole_is_named_at_once(folder, damage):
    file = folder / "b.parquet"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(OSError, match=r"b\.parquet could not be read \(.*(magic bytes|0 bytes)"):
        ParquetDataset(folder)


def test_a_damaged_page_is_named_when_it_is_reached(folder):
    file = folder / "b.parquet"
    data = bytearray(file.read_bytes())
    data[200] ^= 1
    file.write_bytes(data)
    dataset = ParquetDataset(folder)
    with pytest.raises(OSError, match=r"b\.parquet could not be read \(.*checksum"):
        list(dataset)


def test_a_file_that_changes_or_goes_after_opening_is_named(folder):
    dataset = ParquetDataset(folder)
    pq.write_table(pa.table({"id": range(100, 200), "x": [0.5] * 100}), folder / "b.parquet")
    with pytest.raises(OSError, match=r"b\.parquet has changed"):
        list(dataset)
    (folder / "a.parquet").unlink()
    with pytest.raises(OSError, match=r"a\.parquet could not be read"):
        list(dataset)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [7], "x": ["7"]}, r"c\.parquet holds column 'x' as string, but earlier files as double"),
        (
            {"id": [7], "x": [2**60 + 1]},
            r"c\.parquet holds column 'x' as int64, .* double, .* change a value",
        ),
    ],
)
def test_a_column_that_differs_between_files_fails_only_when_it_is_used(folder, columns, message):
    pq.write_table(pa.table(columns), folder / "c.parquet")
    for options in ({}, {"columns": ["id"], "filters": pc.field("x") > 0}):
        with pytest.raises(ValueError, match=message):
            ParquetDataset(folder, **options)
    assert list(ParquetDataset(folder, columns=["id"]))[-1] == {"id": 7}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": ["ID"]}, ValueError, r"a\.parquet has no column 'ID'. Choose from \['id', 'x'\]"),
        ({"columns": "id"}, TypeError, "a list of names, but got 'id'"),
        ({"columns": []}, ValueError, "one or more columns"),
        ({"columns": ["id", "id"]}, ValueError, "each once"),
        ({"filters": [("y", "=", 1)]}, ValueError, r"a\.parquet \(No match .*\(y\).* are: id \(int64\)"),
        ({"filters": [("id", "=", "1")]}, ValueError, r"cannot be applied .*\(int64, string\)"),
        ({"filters": "id > 3"}, ValueError, "filters must be .* but got 'id > 3'"),
        ({"filters": ("id", ">", 3)}, ValueError, "filters must be"),
        ({"filters": [("id", "~", 3)]}, ValueError, "filters must be"),
        ({"seed": 0.5}, TypeError, "seed must be"),
    ],
)
def test_bad_arguments_are_named(folder, options, error, message):
    with pytest.raises(error, match=message):
        ParquetDataset(folder, **options)


def test_a_link_to_a_part_that_is_not_there_is_named(folder):
    (folder / "c.parquet").symlink_to("never fetched")
    for path in (folder, folder / "*.parquet"):
        with pytest.raises(OSError, match=r"c\.parquet could not be read"):
            ParquetDataset(path)


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        ParquetDataset(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="holds no Parquet files"):
        ParquetDataset(tmp_path)
    with pytest.raises(TypeError, match="or a list of them"):
        ParquetDataset({tmp_path})
