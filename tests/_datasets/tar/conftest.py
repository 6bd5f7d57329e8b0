import pytest

from ray_torchsource._datasets.tar.reading import ShardReader


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The folder of indexes, which starts empty."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RAY_TORCHSOURCE_CACHE", str(folder))
    return folder / "tar"


@pytest.fixture
def reads(monkeypatch):
    """The shard, start and length of each read that this process makes."""
    found = []
    read = ShardReader.read

    def noted(reader, start, length):
        found.append((reader._shard.file.path.rpartition("/")[2], start, length))
        return read(reader, start, length)

    monkeypatch.setattr(ShardReader, "read", noted)
    return found
