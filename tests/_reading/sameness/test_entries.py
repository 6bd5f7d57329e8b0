"""Two builds of a dataset are told apart by their lists, unless their data is really the same."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

import ray_torchsource as rts
from ray_torchsource._reading.sameness.entries import differing_entries, entry_digests
from tests._ray.read.datasets import Calls

COUNT = 5000
IN_ORDER = list(range(COUNT))
SWAPPED = [*range(2501), 2502, 2501, *range(2503, COUNT)]


class Holds(Dataset):
    def __init__(self, entries):
        self.entries = entries

    def __len__(self):
        return len(self.entries)

    def __getitem__(self, index):
        raise AssertionError(f"No sample of {self.entries} may be fetched.")


class Twice:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return 2 * len(self.inner)

    def __getitem__(self, index):
        return self.inner[index // 2]


class OneFile(Dataset):
    def __init__(self, path):
        self.path = path
        self.pid = os.getpid()

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.path, index


class Shards(Dataset):
    def __init__(self, names):
        self.names = names
        self.ends = np.cumsum([7] * len(names))

    def __len__(self):
        return int(self.ends[-1])

    def __getitem__(self, index):
        return self.names[np.searchsorted(self.ends, index, "right")]


@dataclass
class Record:
    path: str


def files(order, root="/data"):
    return [f"{root}/class{n % 7}/{n // 7}.jpg" for n in order]


def features(order):
    return np.random.default_rng(0).normal(size=(COUNT, 4)).astype(np.float32)[order]


def in_closure(names):
    class Closed(Dataset):
        def __len__(self):
            return len(names)

        def __getitem__(self, index):
            return names[index]

    return Closed()


def difference(one, other):
    return differing_entries(entry_digests(one), entry_digests(other))


LISTING_FILES = {
    "list": Holds,
    "paths": lambda names: Holds(tuple(map(Path, names))),
    "pairs": lambda names: Holds([(name, 0) for name in names]),
    "dicts": lambda names: Holds([{"file": name, "caption": None} for name in names]),
    "dataclasses": lambda names: Holds(list(map(Record, names))),
    "not UTF-8": lambda names: Holds([name + "\udce9" for name in names]),
    "array": lambda names: Holds(np.array(names)),
    "keys": lambda names: Holds(dict.fromkeys(names, 0)),
    "by index": lambda names: Holds(dict(enumerate(names))),
    "pandas": lambda names: Holds(pd.DataFrame({"file": names})),
    "series": lambda names: Holds(pd.Series(names)),
    "polars": lambda names: Holds(pl.DataFrame({"file": names})),
    "arrow": lambda names: Holds(pa.chunked_array([names[:9], names[9:]])),
    "Hugging Face": lambda names: Twice(datasets.Dataset.from_dict({"file": names})),
    "bare list": lambda names: names,
    "closure": in_closure,
    "a function's closure": lambda names: Calls(len(names), lambda index: names[index]),
    "shards of one size": lambda names: Calls(7 * len(names), lambda index: names[index // 7]),
    "wrapped": lambda names: Twice(Subset(Holds(names), range(100, 4000))),
    "joined": lambda names: ConcatDataset([Holds(names[:2000]), Holds(names[2000:])]),
    "a dataset per file": lambda names: ConcatDataset(map(OneFile, names)),
    "shards": Shards,
    "shards without a suffix": lambda names: Shards([name[-16:-4].partition("s")[2] for name in names]),
}
HOLDING_NUMBERS = {
    "indices": lambda order: Subset(Holds(range(COUNT)), order),
    "integers": lambda order: TensorDataset(torch.tensor(order)),
    "floats": lambda order: TensorDataset(torch.from_numpy(features(order))),
    "a list of floats": lambda order: Holds(features(order)[:, 0].tolist()),
    "a list of tensors": lambda order: Holds(list(torch.from_numpy(features(order)))),
    "tokens": lambda order: Holds([[n] * (n % 40 + 1) for n in order]),
    "Arrow's lists": lambda order: Holds(pa.table({"ids": [[n, 1] for n in order]})),
    "selected rows": lambda order: datasets.Dataset.from_dict({"n": IN_ORDER}).select(order),
}


@pytest.mark.parametrize("make", LISTING_FILES.values(), ids=LISTING_FILES)
def test_two_swapped_files_are_found_and_another_root_is_not(make):
    ours = make(files(IN_ORDER))
    assert difference(ours, make(files(SWAPPED))).startswith("dataset")
    assert difference(ours, make(files(IN_ORDER, "/mnt/host 2/copy"))) is None


@pytest.mark.parametrize("make", HOLDING_NUMBERS.values(), ids=HOLDING_NUMBERS)
def test_two_swapped_rows_are_found(make):
    assert difference(make(IN_ORDER), make(SWAPPED)).startswith("dataset")
    assert difference(make(IN_ORDER), make(IN_ORDER)) is None
    assert all(0 <= digest < 2**63 for digest in entry_digests(make(IN_ORDER)).values())


def test_the_list_is_named():
    one, other = (Twice(Holds(files(order))) for order in (IN_ORDER, SWAPPED))
    assert difference(one, other) == "dataset.inner.entries"


def test_an_image_folder_is_compared_by_its_keys_alone(tmp_path):
    for root, last in ("a", "dogs/9"), ("b", "dogs/9"), ("c", "cats/9"):
        for name in "cats/1", "dogs/2", last:
            (tmp_path / root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (2, 2)).save(tmp_path / root / f"{name}.png")
    a, b, c = (rts.ImageFolder(tmp_path / root) for root in "abc")
    assert difference(a, b) is None
    assert difference(a, c) == "dataset.keys"


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rounding_is_no_difference(dtype):
    values = features(IN_ORDER).astype(dtype)
    values[7] = np.nan
    assert difference(Holds(values), Holds(np.nextafter(values, dtype(9)))) is None


def test_signed_urls_are_compared_without_their_signatures():
    def signed(order, signature):
        return Holds([f"https://store/{n}.jpg?signature={signature}/{n}" for n in order])

    assert difference(signed(IN_ORDER, "a"), signed(IN_ORDER, "b")) is None
    assert difference(signed(IN_ORDER, "a"), signed(SWAPPED, "b"))


class Slots:
    def __init__(self):
        self.values = np.zeros(20)

    def keep(self, index):
        self.values[index] = index


class Caching(Dataset):
    def __init__(self):
        self.files = files(range(20))
        self.by_index = [None] * 20
        self.by_name = {}
        self.pixels = torch.zeros(20, 3)
        self.hits = [0] * 20
        self.aliased = np.zeros(20, bool)
        self.history = []
        self.slots = Slots()
        self.losses = np.zeros(20)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.by_index[index] = np.random.default_rng().random()
        self.by_name.setdefault(self.files[index], index)
        self.hits[index] += 1
        self.history.append(index)
        self.slots.keep(index)
        self._load(index)

    def _load(self, index):
        self.pixels[index].copy_(torch.rand(3))
        loaded = self.aliased
        loaded[index] = True


@pytest.mark.parametrize("fetched", [([], [3]), (range(10), range(10, 20)), (range(20), range(20)[::-1])])
def test_caches_are_no_difference(fetched):
    one, other = Caching(), Caching()
    for dataset, indices in zip((one, other), fetched, strict=True):
        for index in indices:
            dataset[index]
            dataset.losses[index] = np.random.default_rng().random()
    assert difference(one, other) is None
    other.files.reverse()
    assert difference(one, other) == "dataset.files"


def test_a_listing_that_was_sorted_afterwards_is_no_difference():
    class Sorted(Holds):
        def __init__(self, names):
            self.listed = names
            self.labels = dict.fromkeys(names, 0)
            self.entries = sorted(names)

        def __getitem__(self, index):
            return self.labels[self.entries[index]]

    assert difference(Sorted(files(IN_ORDER)), Sorted(files(SWAPPED))) is None
    tables = (datasets.Dataset.from_dict({"n": order}).sort("n") for order in (IN_ORDER, SWAPPED))
    assert difference(*tables) is None


def test_a_mapped_file_is_not_read(tmp_path):
    """Reading this sparse file of a terabyte through would take many minutes."""
    array = np.memmap(tmp_path / "huge", np.uint8, "w+", shape=(2**20, 2**20))
    column = pa.Array.from_buffers(pa.uint8(), array.size, [None, pa.py_buffer(array)])
    for entries in array, np.asarray(array), torch.from_numpy(array), column:
        assert entry_digests(Holds(entries)) == {}


def test_a_large_mapped_table_is_compared_by_its_files_and_indices(tmp_path):
    for name in "ab":
        datasets.Dataset.from_dict({"text": [name * 2**20] * 20}).save_to_disk(tmp_path / name)
    a, b = (datasets.load_from_disk(tmp_path / name) for name in "ab")
    joined = datasets.concatenate_datasets([a, b])
    assert difference(joined, datasets.concatenate_datasets([a, b])) is None
    assert difference(joined, datasets.concatenate_datasets([b, a])) == "dataset.cache_files"
    assert difference(joined.shuffle(seed=0), joined.shuffle(seed=1)) == "dataset.indices"


def test_another_process_gives_the_same_digests():
    script = (
        "import json; from torch.utils.data import *\n"
        "from ray_torchsource._reading.sameness.entries import *\n"
        "rows = [{key: f'{key}/{n}' for key in {'a', 'b', 'c'}} | {'set': {'x', 'y'}} for n in range(20)]\n"
        "print(json.dumps(entry_digests(ConcatDataset([Subset(rows, range(20))] * 2))))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    rows = [{key: f"{key}/{n}" for key in "cba"} for n in range(20)]
    ours = entry_digests(ConcatDataset([Subset(rows, range(20))] * 2))
    assert len(ours) == 5
    assert json.loads(printed) == ours
