"""Hugging Face streams and WebDatasets: the plain loader's rows, with each costly step run once."""

import multiprocessing
from itertools import islice

import pytest
from torch.utils.data import DataLoader, get_worker_info

import ray_torchsource as rts
from tests._loader import streams
from tests._loader.data import flat, on_ranks
from tests._loader.streams import MOST, generated, numbers, rows

MAPPED = multiprocessing.Value("i", 0)


def costly(row):
    with MAPPED.get_lock():
        MAPPED.value += len(row["n"]) if isinstance(row["n"], list) else 1
    return row


def less_the_first(batch):
    return {"n": costly(batch)["n"][1:]}


def interleave(parts, **options):
    import datasets

    features = datasets.Features(n=datasets.Value("int64"))
    return datasets.interleave_datasets([part.map(costly, features=features) for part in parts], **options)


def interleave_tables(**options):
    import datasets

    return datasets.interleave_datasets([rows(20, 4), rows(31, 2, 100), rows(9, 1, 200)], **options)


def concatenate(*parts):
    import datasets

    return datasets.concatenate_datasets(list(parts))


STREAMS = {
    "map": lambda: rows(48, 8).map(costly),
    "one source": lambda: rows(48, 1).map(costly),
    "one generator": lambda: generated(48, 1).map(costly),
    "shuffle": lambda: rows(48, 8).shuffle(seed=1, buffer_size=9).map(costly),
    "shuffle with no seed": lambda: rows(48, 8).map(costly).shuffle(buffer_size=9),
    "shuffle of one source": lambda: rows(48, 1).map(costly).shuffle(seed=1, buffer_size=9),
    "batched": lambda: rows(48, 8).map(less_the_first, batched=True, batch_size=5),
    "batched after map": lambda: (
        rows(48, 8).map(costly).map(lambda b: {"n": b["n"][1:]}, batched=True, batch_size=5)
    ),
    "batched, then shuffle": lambda: (
        rows(48, 3).map(less_the_first, batched=True, batch_size=5).shuffle(seed=0)
    ),
    "batched, dropping": lambda: rows(48, 8).map(costly, batched=True, batch_size=5, drop_last_batch=True),
    "batched in Arrow": lambda: (
        rows(48, 8)
        .with_format("arrow")
        .map(lambda table: costly(table.to_pydict()) and table[1:], batched=True, batch_size=5)
        .with_format(None)
    ),
    "indices": lambda: rows(48, 8).map(lambda row, at: {"n": 100 * at + costly(row)["n"]}, with_indices=True),
    "filter by indices": lambda: rows(48, 8).filter(lambda row, at: at % 3, with_indices=True).map(costly),
    "take": lambda: rows(48, 8).shuffle(seed=1, buffer_size=9).take(30).map(costly),
    "take after map": lambda: rows(48, 8).map(costly).shuffle(seed=1, buffer_size=9).skip(5),
    "concatenate": lambda: concatenate(rows(20, 3), rows(28, 1, 100)).shuffle(seed=0).map(costly),
    "repeat": lambda: rows(12, 1).map(costly).repeat(3),
    "interleave": lambda: interleave([rows(20, 4), rows(40, 2, 100)]),
    "interleave at random": lambda: interleave(
        [rows(30, 4), rows(40, 2, 100)], probabilities=[0.3, 0.7], seed=2
    ),
    "interleave until all end": lambda: interleave(
        [rows(10, 4), rows(25, 2, 100)], stopping_strategy="all_exhausted"
    ),
    "interleave each once": lambda: interleave(
        [rows(10, 4), rows(25, 1, 100)], stopping_strategy="all_exhausted_without_replacement"
    ),
    "interleave, then map": lambda: interleave_tables().map(costly),
    "interleave tables": lambda: interleave_tables(stopping_strategy="all_exhausted").with_format("numpy"),
    "interleave tables at random": lambda: interleave_tables(probabilities=[0.5, 0.4, 0.1], seed=0),
    "torch format": lambda: rows(48, 1).map(costly).with_format("torch"),
}


def loader_of(dataset, workers, **options):
    return rts.setup_dataloader(
        DataLoader(dataset, 3, num_workers=workers, collate_fn=numbers), seed=0, **options
    )


@pytest.mark.parametrize("name", STREAMS)
def test_four_readers_give_a_streams_own_rows_and_map_each_once(name):
    plain, shares = STREAMS[name](), [STREAMS[name]() for _ in range(2)]
    MAPPED.value = 0
    expected = sorted(map(int, numbers(plain)))
    in_one_process, MAPPED.value = MAPPED.value, 0
    found = on_ranks(2, lambda: flat(loader_of(shares.pop(), 2)))
    assert sorted(map(int, flat(found))) == expected and all(found)
    # An interleave reads a row or two ahead in each branch.
    assert MAPPED.value <= in_one_process + 4 * 2 * 2 * ("interleave" in name)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_resumes_in_a_later_epoch(name):
    def read():
        loader, resumed = (loader_of(STREAMS[name](), 0) for _ in range(2))
        loader.set_epoch(1)
        list(islice(rest := iter(loader), 2))
        resumed.load_state_dict(loader.state_dict())
        assert list(resumed) == list(rest)

    on_ranks(2, read)


def test_one_reader_gives_a_streams_own_order_in_each_epoch():
    stream, loader = STREAMS["shuffle"](), loader_of(STREAMS["shuffle"](), 0)
    for epoch in range(2):
        stream.set_epoch(epoch)
        assert flat(loader) == numbers(stream)


@pytest.mark.parametrize("sharding", ["auto", "worker_info"])
@pytest.mark.parametrize("shards", [1, 5])
@pytest.mark.parametrize("options", [{}, {"detshuffle": True}, {"shardshuffle": False}], ids=str)
def test_a_shuffled_webdataset_gives_each_sample_once_and_resumes(tars, shards, options, sharding):
    def read():
        datasets = (streams.web_dataset(tars, shards, **options) for _ in range(2))
        loader, resumed = (loader_of(dataset, 2 * (not options), sharding=sharding) for dataset in datasets)
        first, rest = flat(loader), iter(loader)
        begun = flat(islice(rest, 3))
        resumed.load_state_dict(loader.state_dict())
        rest = flat(rest)
        assert flat(resumed) == rest
        return first, begun + rest

    (a0, a1), (b0, b1) = on_ranks(2, read)
    assert sorted(a0 + b0) == sorted(a1 + b1) == list(range(MOST)) and a0 != a1 and a0 and b0


def test_other_shapes_of_webdataset_give_a_plain_loaders_samples(tars):
    import webdataset as wds

    paths = sorted(map(str, (tars / "5").iterdir()))

    def shuffled_first():
        stages = (
            wds.shuffle(9),
            wds.split_by_worker,
            wds.tarfile_to_samples(),
            wds.map(lambda s: int(s["cls"])),
        )
        return wds.DataPipeline(wds.SimpleShardList(paths), *stages)

    def in_order():
        return wds.WebDataset(paths, shardshuffle=False).map(lambda sample: int(sample["cls"]))

    for make in (
        shuffled_first,
        lambda: in_order().slice(17),
        lambda: in_order().with_epoch(70),
        lambda: in_order().repeat(2),
        lambda: wds.RandomMix([streams.web_dataset(tars, 2)]),
    ):
        assert sorted(flat(on_ranks(2, lambda: flat(loader_of(make(), 2))))) == sorted(make())  # noqa: B023


def test_the_users_functions_see_their_worker(tars):
    for stream in rows(20, 4), streams.web_dataset(tars, 5):
        assert set(flat(loader_of(stream.map(lambda _: {"n": get_worker_info().id}), 2))) == {0, 1}


def test_a_count_holds_for_each_reader_where_the_user_has_split_by_node(tars):
    from webdataset import split_by_node

    def read():
        return flat(loader_of(streams.web_dataset(tars, 2, nodesplitter=split_by_node).with_epoch(30), 0))

    assert sorted(flat(on_ranks(2, read))) == list(range(MOST))


def test_a_webdataset_that_caches_its_samples_resumes(tars):
    loader, resumed = (loader_of(streams.web_dataset(tars, 5).mcached().shuffle(9), 0) for _ in range(2))
    list(loader), list(islice(rest := iter(loader), 3))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(rest)


def test_a_resampled_webdataset_draws_other_files_in_each_reader_and_resumes(tars):
    def make():
        return loader_of(streams.web_dataset(tars, 5, resampled=True, shardshuffle=False).with_epoch(30), 0)

    def read():
        loader, resumed = make(), make()
        begun = flat(islice(rest := iter(loader), 3))
        resumed.load_state_dict(loader.state_dict())
        rest = flat(rest)
        assert flat(resumed) == rest
        return begun + rest

    one, other = on_ranks(2, read)
    assert len(one) == len(other) == 30 and sorted(one) != sorted(other)
