import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._ray.pools import Cluster, Pool, size_pool


def machine(cpus, gpus=0, *, free=None, local=True):
    resources = {"CPU": cpus, "GPU": gpus}
    return Cluster([resources], resources | (free or {}), local)


def test_as_many_actors_start_as_fit_now_beside_a_cpu_for_later_stages():
    assert size_pool(Pool(1, None, 1, 0), machine(8), {}) == Pool(1, 7, 1, 0, first=7)
    assert size_pool(Pool(1, 3, 1, 0), machine(8), {}).first == 3
    assert size_pool(Pool(1, None, 2, 0), machine(8), {"CPU": 1}).first == 3
    assert size_pool(Pool(1, None, 1, 0), machine(8, free={"CPU": 5}), {}).first == 4
    assert size_pool(Pool(1, None, 0, 0.5), machine(8, 2), {"CPU": 1}).first == 4
    assert size_pool(Pool(1, None, 0, 1), machine(8, 2), {"GPU": 1}).first == 1


def test_the_minimum_is_lowered_only_for_an_unfused_stage(caplog):
    assert size_pool(Pool(4, 4, 1, 0), machine(4), {}) == Pool(4, 4, 0, 0, first=4)
    assert not caplog.text
    assert size_pool(Pool(4, 4, 1, 0), machine(4), {"CPU": 1}) == Pool(3, 3, 1, 0, first=3)
    assert "min_scoring_workers is lowered from 4 to 3" in caplog.text


def test_an_actor_that_would_take_the_last_cpu_reserves_none(caplog):
    assert size_pool(Pool(1, None, 1, 0), machine(1), {"CPU": 1}) == Pool(1, 1, 0, 0, first=1)
    assert "reserves no CPU" in caplog.text


def test_actors_that_ask_for_nothing_are_bounded():
    assert size_pool(Pool(1, None, 0, 0), machine(4), {}) == Pool(1, 4, 0, 0, first=1)


@given(st.integers(1, 16), st.data())
def test_the_first_actors_always_leave_room(total, data):
    cpus, room, least = (data.draw(st.integers(1, total)) for _ in range(3))
    pool = size_pool(Pool(least, None, cpus, 0), machine(total), {"CPU": room})
    assert pool.first * pool.cpus + room <= total
    assert 1 <= pool.least <= pool.first <= (pool.most or total)


@pytest.mark.parametrize(
    ("pool", "cause"),
    [
        (Pool(3, None, 0, 1), "need 3 GPUs, but the cluster has 2"),
        (Pool(1, None, 8, 0), "No node has the 8 CPUs"),
    ],
)
def test_an_impossible_request_fails_on_a_local_ray_and_is_logged_on_a_cluster(pool, cause, caplog):
    with pytest.raises(ValueError, match=cause):
        size_pool(pool, machine(4, 2), {})
    assert size_pool(pool, machine(4, 2, local=False), {}).least == pool.least
    assert cause in caplog.text


def test_busy_gpus_are_logged(caplog):
    assert size_pool(Pool(1, None, 0, 1), machine(4, 2, free={"GPU": 0}), {}).first == 1
    assert "only 0 are free now" in caplog.text
