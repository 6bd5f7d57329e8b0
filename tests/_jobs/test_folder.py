import click
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from ray_torchsource._jobs import folder as output
from ray_torchsource._jobs.folder import new_folder, write_parquet

TABLES = [pa.table({"n": pa.array(range(start, start + 10))}) for start in range(0, 110, 10)]


@pytest.fixture(params=["local", "s3"])
def out(request, tmp_path):
    if request.param == "local":
        return str(tmp_path / "new parent" / "out")
    return request.getfixturevalue("s3").uri(f"cli/{tmp_path.name}/out")


def opened(out):
    return fs.FileSystem.from_uri(out) if "://" in out else (fs.LocalFileSystem(), out)


def test_rows_keep_their_order_across_files_and_are_never_overwritten(out, monkeypatch):
    monkeypatch.setattr(output, "FILE_BYTES", 160)
    with new_folder(out) as folder:
        assert write_parquet(TABLES, folder) == (110, 6)
    with pytest.raises(click.BadParameter, match="already exists"), new_folder(out):
        pass
    filesystem, path = opened(out)
    assert pq.read_table(path, filesystem=filesystem)["n"].to_pylist() == list(range(110))
    assert filesystem.get_file_info(f"{path}/_SUCCESS").is_file


def test_an_interrupted_write_leaves_nothing(out, tmp_path):
    with pytest.raises(KeyboardInterrupt), new_folder(out) as folder:
        write_parquet(TABLES, folder)
        raise KeyboardInterrupt
    filesystem, path = opened(out)
    assert filesystem.get_file_info(path).type == fs.FileType.NotFound
    assert list(tmp_path.glob("*/*")) == []


def test_a_folder_that_appears_meanwhile_is_kept_and_so_is_the_output(tmp_path):
    with (
        pytest.raises(click.ClickException, match="It is complete"),
        new_folder(str(tmp_path / "out")) as folder,
    ):
        write_parquet(TABLES, folder)
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "theirs").touch()
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["_SUCCESS", "part-000000.parquet", "theirs"]


@pytest.mark.parametrize("name", ["{}/file/out", "nonsense://bucket/out"])
def test_a_place_that_cannot_be_written_is_refused_at_once(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(click.BadParameter, match="cannot be written"), new_folder(name.format(tmp_path)):
        pass
