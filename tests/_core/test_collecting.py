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


@pytest.mark.usefixtures("freeze_again")
@pytest.mark.parametrize("user_froze", [False, True])
def test_many_new_objects_come_out_old_and_what_the_user_froze_stays_frozen(user_froze, request):
    request.addfinalizer(gc.unfreeze)
    (gc.freeze if user_froze else gc.unfreeze)()
    with collecting_rarely():
        made = [[] for _ in range(30_000)]
    assert (gc.get_freeze_count() > 0) == user_froze
    assert user_froze or any(old is made[0] for old in gc.get_objects(2))
