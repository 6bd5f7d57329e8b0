from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from ray_torchsource._reading.streams import Shard, find_split, read_shard
from tests._reading.streams.test_streams import Strided, in_two_workers, shards


def numbers(*bounds):
    return IterableWrapper(range(*bounds))


def set_by_hand():
    pipe = numbers(6).sharding_filter()
    pipe.apply_sharding(2, 1)
    return pipe


@settings(max_examples=20)
@given(length=st.integers(0, 40), count=st.integers(1, 5), seed=st.integers(0, 2**64 - 1))
def test_shuffles_around_the_filter_lose_and_repeat_nothing(length, count, seed):
    def pipe():
        return numbers(length).shuffle(buffer_size=7).sharding_filter().map(lambda n: -n).shuffle()

    parts = [read_shard(pipe(), Shard(index, count, seed), "auto") for index in range(count)]
    assert sorted(chain(*parts), reverse=True) == [-n for n in range(length)]


def test_the_order_follows_the_seed_and_the_epoch():
    pipe = numbers(30).shuffle()
    first, again = shards(pipe, 1, seed=1), shards(pipe, 1, seed=1)
    assert first == again
    assert shards(pipe, 1, seed=2) != first != shards(pipe, 1, seed=1, epoch=1)


def test_a_graph_is_split_when_every_branch_has_a_filter():
    left, right = numbers(4).sharding_filter().fork(2)
    pipe = left.zip(right).concat(numbers(10, 13).sharding_filter())
    assert shards(pipe, 2) == [[(0, 0), (2, 2), 10, 12], [(1, 1), (3, 3), 11]]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: numbers(6), "no sharding filter"),
        (lambda: numbers(3).sharding_filter().concat(numbers(3)), "no sharding filter"),
        (lambda: numbers(6).sharding_filter().sharding_filter(), "2 sharding filters"),
        (lambda: numbers(6).sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED), "has a group"),
        (set_by_hand, "already set"),
        (lambda: IterableWrapper([(n for n in [1])], deepcopy=False).map(list), "cannot be pickled"),
    ],
)
def test_other_graphs_are_read_whole(make, reason):
    split = find_split(make(), "auto")
    assert (split.kind, split.max_shards) == ("DataPipe", 1)
    assert reason in split.reason
    assert shards(make(), 1) == [list(make())]


def test_the_users_pipe_is_whole_afterwards():
    pipe = numbers(6).sharding_filter()
    shards(pipe, 2)
    assert list(pipe) == list(range(6))


def test_an_abandoned_pass_does_not_disturb_the_next():
    pipe = numbers(9).sharding_filter()
    old = read_shard(pipe, Shard(0, 2), "auto")
    next(old)
    new = read_shard(pipe, Shard(1, 3), "auto")
    first = next(new)
    old.close()
    assert [first, *new] == [1, 4, 7]


def test_a_source_that_shards_itself_is_not_split_twice():
    pipe = IterableWrapper(Strided()).sharding_filter()
    assert in_two_workers(pipe, "auto", lambda w: Shard(w, 4)) == [[0, 4, 8], [1, 5, 9]]
    assert shards(pipe, 2, "worker_info") == shards(IterableWrapper(Strided()), 2, "worker_info")


def test_torchdatas_pipes_are_split_too():
    from torchdata.datapipes.iter import IterableWrapper

    pipe = IterableWrapper(range(9))
    pipe = pipe.batch(3).in_batch_shuffle().unbatch().sharding_filter().flatmap(lambda n: [n, n + 10])
    assert sorted(chain(*shards(pipe, 2))) == [*range(9), *range(10, 19)]
