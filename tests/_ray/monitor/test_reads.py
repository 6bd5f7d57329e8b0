import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._ray.monitor import reads
from ray_torchsource._ray.monitor.reads import Agree, GetSkipped, ReadServer, Skip


@given(st.lists(st.tuples(st.integers(0, 24), st.integers(0, 1)), min_size=60))
def test_the_first_value_wins_however_runs_interleave(sends):
    server, first = ReadServer(), {}
    for value, (run, key) in enumerate(sends):
        assert server.handle(Agree(str(run), key, value)) == first.setdefault((run, key), value)


def test_the_budget_counts_a_retried_skip_once_and_is_new_each_run(caplog):
    server = ReadServer()

    def skip(run, index):
        return server.handle(Skip(run, index, index, "bad file", budget=2))

    assert [skip("a", 7), skip("a", 7), skip("a", 3), skip("a", 9)] == [True, True, True, False]
    assert [skip("b", 3), skip("b", 1)] == [True, True]
    assert server.handle(GetSkipped()) == [1, 3, 7]
    assert caplog.messages[0] == "Skipped sample 7 (1 of max_errors=2): bad file"
    assert len(caplog.messages) == 4


def test_two_shards_may_skip_the_same_position_but_an_epoch_that_skips_it_again_adds_nothing():
    server = ReadServer()
    for shard in range(2):
        server.handle(Skip("a", (shard, 5), 5, "bad", budget=2))
    server.handle(Skip("b", ("another task", 5), 5, "bad", budget=2))
    assert server.handle(GetSkipped()) == [5, 5]


def test_a_paused_pass_keeps_its_records():
    server = ReadServer()
    server.handle(Agree("paused", 0, "first"))
    server.handle(Skip("paused", 0, 0, "bad", budget=1))
    for epoch in range(200):
        server.handle(Agree(f"epoch {epoch}", 0, "first"))
    assert server.handle(Agree("paused", 0, "replay")) == "first"
    assert not server.handle(Skip("paused", 1, 1, "bad", budget=1))


def test_many_epochs_take_no_more_memory_and_the_longest_silent_is_forgotten(monkeypatch):
    monkeypatch.setattr(reads, "MAX_OTHER_RECORDS", 10)
    server = ReadServer()
    tracemalloc.start()
    try:
        for epoch in range(200):
            server.handle(Agree(f"epoch {epoch}", 0, bytes(100_000)))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 200 * 100_000 / 4
    assert server.handle(Agree("epoch 0", 0, "second")) == "second"


def test_a_pass_of_any_length_keeps_its_own_records(monkeypatch):
    monkeypatch.setattr(reads, "MAX_OTHER_RECORDS", 10)
    server = ReadServer()
    for block in range(100):
        server.handle(Agree("long", block, "first"))
    assert server.handle(Agree("long", 0, "replay")) == "first"
