import copy
import datetime
import pickle
import threading
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from ray_torchsource._store.digests import digests_of_samples, digests_of_stacked


@dataclass
class Point:
    x: int


class Plain:
    def __init__(self, x):
        self.x = x


def large(last):
    return torch.zeros(100_000).index_fill(0, torch.tensor([99_999]), last)


DISTINCT = [
    *(None, 0, 1, -1, 2**70, 2**71, True, False, 0.0, 1.0, "", "1", "\udc80", b"", b"1", Path("1")),
    *(
        [],
        [[]],
        [1, 2],
        [2, 1],
        [[1], 2],
        [1, [2]],
        {},
        {"a": 1},
        {"b": 1},
        {"a": 1, "b": 2},
        {"a": 2, "b": 1},
    ),
    *(
        {1, 2},
        {1, 3},
        Decimal("1.5"),
        datetime.date(2020, 1, 1),
        datetime.date(2020, 1, 2),
        Point(7),
        Point(8),
    ),
    *(
        Plain(1),
        Plain(2),
        torch.zeros(0),
        torch.zeros(()),
        torch.zeros(2, 3),
        torch.zeros(3, 2),
        large(1),
        large(2),
    ),
    *(
        torch.zeros(2, 3, dtype=torch.int32),
        torch.zeros(2, 3, dtype=torch.bfloat16),
        torch.eye(2).to_sparse(),
    ),
    *(np.zeros(3), np.zeros(3, np.int64), np.array(["a"]), np.array([None, 1]), np.float32(1), np.ones(5000)),
    *(np.ma.array([1, 2], mask=[0, 1]), pd.Series([1, 2]), pd.Series([1, 3]), pd.DataFrame({"a": ["x"]})),
    *(Image.new("L", (2, 2), 1), Image.new("L", (2, 2), 2), Image.new("L", (4, 1), 1)),
]


def test_different_values_have_different_digests_and_copies_the_same():
    digests = digests_of_samples(DISTINCT).tolist()
    assert len(set(digests)) == len(DISTINCT) and all(digests)
    assert digests_of_samples(pickle.loads(pickle.dumps(DISTINCT))).tolist() == digests
    assert [digests_of_samples([value, copy.deepcopy(value)]).tolist() for value in DISTINCT] == [
        [digest] * 2 for digest in digests
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"a": 1, "__url__": "here", "__local_path__": "here"}, {"a": 1, "__url__": "there"}),
        (torch.arange(6).view(2, 3).t(), torch.arange(6).view(2, 3).t().contiguous()),
        (torch.arange(6)[::2][:1], torch.tensor([0])),
        (np.asfortranarray(np.eye(99)[::-1]), np.eye(99)[::-1].copy()),
        (float("nan"), -float("nan")),
    ],
)
def test_how_a_value_lies_in_memory_is_no_part_of_it(one, other):
    assert digests_of_samples([one]) == digests_of_samples([other]) != 0


def test_a_sample_that_cannot_be_seen_has_no_stamp():
    (endless := []).append(endless)
    assert [bool(d) for d in digests_of_samples([1, {"a": threading.Lock()}, endless])] == [
        True,
        False,
        False,
    ]


LEAVES = (
    st.none()
    | st.integers()
    | st.floats()
    | st.text(max_size=2)
    | arrays.arrays(
        st.sampled_from(["u1", "f4"]), st.sampled_from([(), (0,), (2,), (3,), (1100,)]), fill=st.just(1)
    )
)
VALUES = st.recursive(
    LEAVES | LEAVES.map(lambda leaf: torch.from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.sampled_from("ab"), inner)
    ),
    max_leaves=6,
)


@given(st.lists(VALUES, min_size=1, max_size=6))
def test_a_digest_does_not_depend_on_the_other_samples(samples):
    alone = [digests_of_samples([sample])[0] for sample in samples]
    assert digests_of_samples(samples).tolist() == alone and all(alone)


def test_stacked_fields_have_the_digests_of_their_samples():
    fields = (
        torch.rand(5, 3),
        torch.arange(5),
        torch.rand(5, 2000).bfloat16(),
        torch.rand(5, 0),
        torch.rand(3, 5).t(),
    )
    assert digests_of_stacked(fields).tolist() == digests_of_samples(list(zip(*fields, strict=True))).tolist()
