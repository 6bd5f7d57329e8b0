from itertools import chain

import pytest
import webdataset as wds
from torch.utils.data import ChainDataset

from ray_torchsource._reading.streams import Shard, find_split
from tests._reading.streams.test_streams import in_two_workers, shards


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    """12 samples in 3 files."""
    paths = [str(tmp_path_factory.mktemp("tars") / f"{part}.tar") for part in range(3)]
    for part, path in enumerate(paths):
        with wds.TarWriter(path) as writer:
            for n in range(part * 4, part * 4 + 4):
                writer.write({"__key__": f"sample{n}", "cls": n})
    return paths


@pytest.fixture
def launched(monkeypatch):
    """The environment of rank 1 of 2, with WebDataset's own worker overrides on top."""
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "WORKER": "1", "NUM_WORKERS": "2"}.items():
        monkeypatch.setenv(name, value)


def labels(tars, **options):
    return wds.WebDataset(tars, shardshuffle=False, **options).decode().map(lambda sample: sample["cls"])


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_each_sample_arrives_once_even_with_more_shards_than_files(tars, count):
    dataset = labels(tars)
    assert find_split(dataset, "worker_info").kind == "WebDataset"
    assert sorted(chain(*shards(dataset, count, "worker_info"))) == list(range(12))
    assert wds.compat.check_empty in dataset.pipeline


def test_a_dataset_that_is_really_empty_still_fails_its_own_check(tars):
    with pytest.raises(ValueError, match="No samples found"):
        shards(labels(tars, select_files=lambda name: False), 2, "worker_info")


@pytest.mark.parametrize("nodesplitter", [wds.single_node_only, wds.split_by_node, None])
def test_ranks_in_the_environment_do_not_split_it_again(tars, launched, nodesplitter):
    dataset = labels(tars, nodesplitter=nodesplitter)
    assert shards(dataset, 1) == [list(range(12))]
    assert list(chain(*shards(ChainDataset([dataset]), 3, "worker_info"))) == list(range(12))
    assert wds.utils.pytorch_worker_info() == (1, 2, 1, 2)


def test_inside_real_workers_of_a_rank(tars, launched):
    assert in_two_workers(labels(tars), "worker_info", lambda w: Shard(2 + w, 4)) == [[8, 9, 10, 11], []]


def test_sharding_none_leaves_its_own_split_by_rank(tars, launched):
    assert shards(labels(tars, nodesplitter=wds.split_by_node, workersplitter=None), 1, "none") == [
        [4, 5, 6, 7]
    ]


def test_without_a_worker_splitter_it_is_refused(tars):
    with pytest.raises(ValueError, match="every shard would repeat"):
        shards(labels(tars, workersplitter=None), 2, "worker_info")
