import pytest

from ray_torchsource._loader.log import say_once


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    say_once.cache_clear()
