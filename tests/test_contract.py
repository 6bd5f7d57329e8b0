"""What every kind of dataset promises, under `from_torch` and under `setup_dataloader` alike.

A kind is a function of a folder that builds a dataset of the numbers 0 to N - 1, shuffled where it is a
stream. To add one, add its line to KINDS.
"""

from functools import partial

import pytest
from torch.utils.data import DataLoader

import ray_torchsource as rts
from ray_torchsource._datasets.kinds import is_map_style
from ray_torchsource._datasets.streams import ADAPTERS, adapter_for
from tests import kinds
from tests.kinds import N

KINDS = {
    "map-style": (kinds.map_style, "auto"),
    "TensorDataset": (kinds.tensors, "auto"),
    "Nanoset": (kinds.nanoset, "auto"),
    "ParquetDataset": (kinds.parquet, "auto"),
    "Hugging Face stream": (kinds.hugging_face, "auto"),
    "DataPipe": (kinds.datapipe, "auto"),
    "WebDataset": (kinds.web_dataset, "worker_info"),
    "stream that shards itself": (kinds.SelfSharding, "worker_info"),
    "plain stream": (kinds.Plain, "auto"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kinds.write_files(tmp_path_factory.mktemp("kinds"))


@pytest.fixture(params=KINDS)
def kind(request, folder):
    build, sharding = KINDS[request.param]
    return partial(build, folder), sharding


def assert_two_whole_epochs(first, second):
    assert sorted(first) == sorted(second) == list(range(N))
    assert first != second


def test_every_adapter_has_a_kind(folder):
    streams = [(build(folder), sharding) for build, sharding in KINDS.values()]
    assert {adapter_for(*stream) for stream in streams if not is_map_style(stream[0])} == set(ADAPTERS)


def test_from_torch(cluster, kind):
    build, sharding = kind

    def read(**options):
        shuffle = is_map_style(build())
        return rts.from_torch(build, shuffle=shuffle, sharding=sharding, seed=3, **options)

    def epoch(data):
        return [kinds.number(row) for row in data.iter_rows()]

    data = read()
    first, second = epoch(data), epoch(data)
    assert_two_whole_epochs(first, second)
    # A read resumes by running its tasks again, so every step of a second attempt must be the first's.
    assert epoch(read(epoch=1)) == second


@pytest.mark.parametrize("workers", [0, 2])
def test_setup_dataloader(kind, workers, monkeypatch):
    build, sharding = kind

    def setup():
        dataset = build()
        loader = DataLoader(
            dataset, 5, shuffle=is_map_style(dataset) or None, num_workers=workers, collate_fn=kinds.numbers
        )
        return rts.setup_dataloader(loader, sharding=sharding, uneven="exact", seed=3)

    def epoch(loader):
        return [number for batch in loader for number in batch]

    loader = setup()
    first, seen, saved = epoch(loader), [], [([], loader.state_dict())]
    for batch in loader:
        seen = seen + batch
        saved.append((seen, loader.state_dict()))
    assert_two_whole_epochs(first, seen)
    assert epoch(setup()) == first
    for before, state in saved:
        resumed = setup()
        resumed.load_state_dict(state)
        assert before + epoch(resumed) == seen

    shares = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        shares.append(epoch(setup()))
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == list(range(N))
