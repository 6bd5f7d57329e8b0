import threading
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import pytest
import torch
from PIL import Image

from ray_torchsource._core.fingerprint import checksum, differences, fingerprint, unknown

KINDS = [
    lambda n: n,
    lambda n: f"text {n}",
    lambda n: Path(f"{n}.jpg"),
    lambda n: torch.full((2, 2), n / 3, dtype=torch.bfloat16),
    lambda n: np.arange(n, n + 3),
    lambda n: Image.new("L", (2, 2), n),
    lambda n: UUID(int=n),
    lambda n: deque([n]),
    lambda n: np.array([str(n), None]),
    lambda n: {"a", str(n)},
    lambda n: SimpleNamespace(inner=[{"n": n}]),
]


@pytest.mark.parametrize("make", KINDS)
def test_values_count_and_addresses_and_the_order_of_keys_do_not(make):
    one, same, other = (
        {"x": make(1), "y": object()},
        {"y": object(), "x": make(1)},
        {"x": make(2), "y": object()},
    )
    assert checksum(one) == checksum(same) != checksum(other)
    assert not differences(fingerprint(one), fingerprint(same))
    (path,) = differences(fingerprint(one), fingerprint(other))
    assert path.startswith("sample['x']")


def test_a_value_that_shows_nothing_is_unknown():
    sample = {"n": 1, "lock": threading.Lock(), "make": lambda: 1, "path": Path("a")}
    assert unknown(fingerprint(sample)) == {"sample['lock']", "sample['make']"}


def test_a_huge_array_is_never_read_whole():
    one, other = (fingerprint(np.broadcast_to(np.float32(n), (2**20, 2**20))) for n in (1, 2))
    assert differences(one, other) == {"sample"}


def test_rounding_is_no_difference_but_changes_the_checksum():
    one, rounded = np.ones(100), np.ones(100) + 1e-9
    assert not differences(fingerprint(one), fingerprint(rounded))
    assert checksum(one) != checksum(rounded)
