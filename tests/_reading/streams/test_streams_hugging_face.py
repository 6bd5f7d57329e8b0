from itertools import chain

import pytest

from ray_torchsource._reading.streams import Shard, find_split
from tests._reading.streams.test_streams import in_two_workers, shards


def rows(parts):
    for part in parts:
        for n in range(part * 10, part * 10 + 10):
            yield {"n": n, "text": str(n)}


@pytest.fixture(params=["generator", "arrow", "parquet"])
def stream(request, tmp_path):
    """40 rows in 4 shards."""
    import datasets

    if request.param == "generator":
        return datasets.IterableDataset.from_generator(rows, gen_kwargs={"parts": [0, 1, 2, 3]})
    if request.param == "arrow":
        return datasets.Dataset.from_list(list(rows(range(4)))).to_iterable_dataset(num_shards=4)
    files = [str(tmp_path / f"{part}.parquet") for part in range(4)]
    for part, file in enumerate(files):
        datasets.Dataset.from_list(list(rows([part]))).to_parquet(file)
    return datasets.IterableDataset.from_parquet(files)


def ids(parts):
    return [int(row["n"]) for row in chain(*parts)]


def test_the_shards_hold_each_row_once_and_in_order(stream):
    assert find_split(stream, "auto").max_shards == 4
    for count in (1, 2, 3, 4, 8):
        assert ids(shards(stream, count)) == list(range(40))


def test_steps_that_see_one_row_at_a_time_keep_the_split(stream):
    stream = stream.map(lambda row: {"m": -row["n"]}).filter(lambda row: row["n"] % 3).remove_columns("text")
    stream = stream.rename_column("m", "minus").select_columns(["n", "minus"]).with_format("numpy")
    assert find_split(stream, "auto").max_shards == 4
    assert list(chain(*shards(stream, 3))) == [{"n": n, "minus": -n} for n in range(40) if n % 3]


# Hugging Face sleeps for seconds whenever a Parquet stream is left early.
@pytest.mark.parametrize("stream", ["generator", "arrow"], indirect=True)
def test_other_steps_are_named_and_give_the_rows_of_a_plain_loop(stream):
    from datasets import interleave_datasets
    from datasets.distributed import split_dataset_by_node

    cases = {
        "skip": stream.skip(30).map(lambda row: row),
        "take": stream.take(5),
        "shuffle": stream.shuffle(seed=1),
        "map(with_indices=True)": stream.map(lambda row, i: {"i": i}, with_indices=True),
        "map(batched=True)": stream.map(lambda b: {"n": b["n"][::-1]}, batched=True, batch_size=7),
        "filter(with_indices=True)": stream.filter(lambda row, i: i < 5, with_indices=True),
        "interleave_datasets": interleave_datasets([stream, stream]),
        "split_dataset_by_node": split_dataset_by_node(stream, 1, 3),
    }
    for step, stepped in cases.items():
        split = find_split(stepped, "auto")
        assert split.max_shards == 1
        assert f"its step {step} " in split.reason
        assert shards(stepped, 1) == [list(stepped)]


def test_the_user_can_vouch_for_a_step(stream):
    batched = stream.map(lambda batch: batch, batched=True)
    assert ids(shards(batched, 3, "worker_info")) == list(range(40))


def test_one_data_source_cannot_be_split(stream):
    assert "one data source" in find_split(stream.shard(4, 0), "auto").reason


def test_inside_real_workers_it_does_not_split_itself_again(stream):
    assert ids(in_two_workers(stream, "auto", lambda w: Shard(w, 2))) == list(range(40))


def test_the_epoch_survives_sharding_and_the_users_stream_keeps_its_own(stream):
    stream = stream.shuffle(seed=0, max_buffer_input_shards=1)
    at_three = ids(shards(stream, 2, "worker_info", epoch=3))
    assert stream.epoch == 0
    assert at_three != sorted(at_three) == list(range(40))
    whole = shards(stream, 1, epoch=3)
    stream.set_epoch(3)
    assert ids(shards(stream, 2, "worker_info")) == at_three
    assert whole == [list(stream)]


@pytest.mark.parametrize("stream", ["arrow"], indirect=True)
def test_a_new_epoch_never_changes_which_rows_are_held_out(stream):
    def later(row, position):
        return position >= 10

    kept_in_order = stream, stream.filter(later, with_indices=True)
    picked = (
        kept_in_order[1].shuffle(seed=0),
        stream.shuffle(seed=0).skip(10),
        stream.shuffle(seed=0).take(10),
    )
    for held in *kept_in_order, *picked:
        assert shards(held, 1, epoch=1) == shards(held, 1, epoch=2) == [list(held)]
    training = stream.skip(10).shuffle(seed=0)
    first, second = (ids(shards(training, 1, epoch=epoch)) for epoch in (1, 2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(10, 40))
