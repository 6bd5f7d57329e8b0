import pytest

from ray_torchsource._loader.log import say_once


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    say_once.cache_clear()


@pytest.fixture(scope="package")
def on_real_ranks():
    from tests._loader.ranks import RankPool

    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="package")
def tars(tmp_path_factory):
    from tests._loader.streams import write_tars

    return write_tars(tmp_path_factory.mktemp("tars"))
