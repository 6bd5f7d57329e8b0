import gc

import pytest

from ray_torchsource._core.collecting import collecting_rarely


@pytest.fixture(autouse=True)
def usual():
    before = gc.get_threshold()
    yield before
    gc.set_threshold(*before)


def test_the_usual_pace_returns_after_the_outermost_block_even_on_an_error(usual):
    with pytest.raises(KeyError), collecting_rarely():
        with collecting_rarely():
            pass
        assert gc.get_threshold()[0] > usual[0]
        raise KeyError
    assert gc.get_threshold() == usual


def test_a_pace_that_the_users_code_sets_is_kept():
    with collecting_rarely():
        gc.set_threshold(0)
        with collecting_rarely():
            assert gc.get_threshold()[0] == 0
    assert gc.get_threshold()[0] == 0
