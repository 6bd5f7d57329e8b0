import json
import pickle
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ray_torchsource import Nanoset
from tests._datasets.test_blend import nanotron_rule


def pairs(ds):
    return list(zip(ds.dataset_index.tolist(), ds.dataset_sample_index.tolist(), strict=True))


def test_a_tiny_weight_gets_its_share_and_no_index_is_out_of_range(source):
    ds = Nanoset({source("a", 10): 999, source("b", 10): 1}, sequence_length=4, num_samples=2000)
    assert np.bincount(ds.dataset_index).tolist() == [1998, 2]
    assert set(ds.dataset_sample_index.tolist()) == set(range(10))


@pytest.mark.parametrize("weights", [[0.9, 0.1], [9, 1], np.array([0.9, 0.1]), ["9e-1", "1e-1"]], ids=str)
def test_decimal_weights_are_exact(source, weights):
    paths = [source("a", 100), source("b", 30)]
    counts = Counter(pairs(Nanoset(paths, sequence_length=4, dataset_weights=weights, num_samples=1000)))
    assert [counts[0, sample] for sample in range(100)] == [9] * 100


def test_every_rank_sees_both_sources(source):
    ds = Nanoset({source("a", 500): 1, source("b", 500): 1}, sequence_length=4)
    assert all(0.35 < ds.dataset_index[rank::8].mean() < 0.65 for rank in range(8))


def test_a_billion_samples_need_no_index(source):
    paths = {source("a", 10): 0.7, source("b", 10, first=1000): 0.3}
    Nanoset(paths, sequence_length=4)[0]
    tracemalloc.start()
    ds = Nanoset(paths, sequence_length=4, num_samples=10**9)
    starts = [int(ds[i]["input_ids"][0]) for i in (0, 10**9 - 1)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22
    assert starts == [1000 * source + 4 * sample for source, sample in map(ds.source_of, (0, -1))]


@pytest.mark.parametrize("order", ["lazy", "nanotron"])
def test_samples_and_batches_hold_the_window_that_source_of_names(source, order):
    ds = Nanoset([source("a", 9), source("b", 5, first=1000)], sequence_length=4, order=order)
    expected = [[1000 * source + 4 * sample + i for i in range(5)] for source, sample in pairs(ds)]
    assert [ds.source_of(i) for i in range(14)] == pairs(ds)
    assert [sample["input_ids"].tolist() for sample in ds] == expected
    batches = torch.cat([batch["input_ids"] for batch in DataLoader(ds, batch_size=4)])
    assert (batches.dtype, batches.tolist()) == (torch.int64, expected)
    assert ds.__getitems__([]) == []
    for index in (14, -15, 2**70):
        with pytest.raises(IndexError, match="14 samples"):
            ds[index]


def test_nanotrons_order_index_for_index(source):
    paths, weights = [source("a", 40), source("b", 7), source("c", 19)], [0.1, 0.6, 0.3]
    ds = Nanoset(paths, sequence_length=4, dataset_weights=weights, num_samples=150, seed=7, order="nanotron")
    assert pairs(ds) == nanotron_rule([40, 7, 19], weights, 150, 7)


@pytest.mark.parametrize(("stride", "starts"), [(5, [0, 5]), (3, [0, 3, 6]), (8, [0, 8])])
def test_windows_start_every_stride_tokens(source, stride, starts):
    ds = Nanoset(source("a", 3), sequence_length=4, stride=stride)
    assert sorted(int(sample["input_ids"][0]) for sample in ds) == starts


def test_the_seed_picks_the_order(source):
    first, same, other = (pairs(Nanoset(source("a", 50), sequence_length=4, seed=s)) for s in (1, 1, 2))
    assert first == same != other


def test_another_process_builds_the_same_nanoset_without_ray(source):
    paths = {source("a", 30): 0.25, source("b", 9, first=1000): 0.75}
    script = (
        "import json, sys; from ray_torchsource import Nanoset\n"
        "paths = json.loads(sys.argv[1])\n"
        "sets = [Nanoset(paths, sequence_length=4, order=o) for o in ('lazy', 'nanotron')]\n"
        "print(json.dumps([[s['input_ids'].tolist() for s in ds] for ds in sets]))\n"
        "assert 'ray' not in sys.modules"
    )
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", script, json.dumps(paths)]))
    sets = [Nanoset(paths, sequence_length=4, order=order) for order in ("lazy", "nanotron")]
    assert theirs == [[sample["input_ids"].tolist() for sample in ds] for ds in sets]


@pytest.mark.parametrize("order", ["lazy", "nanotron"])
def test_it_pickles_small_after_use_and_reopens_its_files_anywhere(source, order, tmp_path, monkeypatch):
    source("a", 100_000)
    monkeypatch.chdir(tmp_path)
    ds = Nanoset("a.npy", sequence_length=4, order=order)
    expected = ds[5]["input_ids"].tolist(), len(ds.dataset_index)
    pickled = pickle.dumps(ds)
    monkeypatch.chdir(tmp_path.parent)
    assert len(pickled) < 2000
    assert (pickle.loads(pickled)[5]["input_ids"].tolist(), 100_000) == expected


def test_loader_workers_give_the_same_batches(source):
    ds = Nanoset(source("a", 20), sequence_length=4)
    alone, shared = ([b["input_ids"].tolist() for b in DataLoader(ds, 3, num_workers=n)] for n in (0, 2))
    assert alone == shared


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset_weights": [1, -1]}, r"b\.npy is -1.*not negative"),
        ({"dataset_weights": [float("nan"), 1]}, r"a\.npy is nan"),
        ({"dataset_weights": [1, "half"]}, r"b\.npy is 'half'"),
        ({"dataset_weights": [0, 0.0]}, r"a\.npy, .*b\.npy are all 0"),
        ({"dataset_weights": [1]}, r"1 weights for 2 sources .*a\.npy"),
        ({"dataset_weights": [1, 0], "order": "nanotron"}, r"b\.npy is 0.*lazy"),
        ({"sequence_length": 9}, r"b\.npy is too short for one sample: it has 9 tokens"),
        ({"order": "random"}, "order must be one of"),
        ({"dtype": "float32"}, "dtype must be an integer type"),
        ({"stride": 0}, "stride must be 1 or more"),
        ({"num_samples": 2**63}, "num_samples must be at most"),
    ],
)
def test_bad_arguments_are_named(source, options, message):
    with pytest.raises(ValueError, match=message):
        Nanoset([source("a", 5), source("b", 2)], **{"sequence_length": 4, **options})
