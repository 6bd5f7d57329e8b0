"""A column of each type, and what it must come back as."""

import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import torch
from PIL import Image

PARIS = ZoneInfo("Europe/Paris")


def grid(i, *shape, dtype=torch.float32):
    return (torch.arange(int(np.prod(shape))) + i).reshape(shape).to(dtype)


def target(i):
    return {"boxes": grid(i, i % 3, 4), "labels": grid(i, i % 3, dtype=torch.int64), "id": torch.tensor(i)}


def palette_image(i):
    image = Image.new("P", (3, 2), i % 2)
    image.putpalette([10, 20, 30, 40, 50, 60])
    return image


def same(make):
    return make, make


# name: (the value of sample i, the value that must come back)
CASES = {
    "float32": same(lambda i: grid(i, 2, 3)),
    "float16": same(lambda i: grid(i, 2, dtype=torch.float16)),
    "uint16": same(lambda i: np.full((2, 2), 65535 - i, np.uint16)),
    "transposed": same(lambda i: grid(i, 2, 3).T),
    "permuted_image": same(lambda i: grid(i, 2, 4, 3, dtype=torch.uint8).permute(2, 0, 1)),
    "big_endian": (lambda i: np.array([i, 258], ">i4"), lambda i: np.array([i, 258], np.int32)),
    "with_grad": (lambda i: grid(i, 2).requires_grad_(), lambda i: grid(i, 2)),
    "bfloat16": (lambda i: grid(i % 9, 2, dtype=torch.bfloat16), lambda i: grid(i % 9, 2)),
    "mask": same(lambda i: grid(i, 3) % 2 == 0),
    "ragged_mask": same(lambda i: grid(i, i % 4) % 2 == 0),
    "complex": same(lambda i: grid(i, 2, 2) * (1 + 2j)),
    "ragged_complex": same(lambda i: grid(i, i % 3, 2, dtype=torch.float64) * 1j),
    "complex_number": same(lambda i: complex(i, 1)),
    "zero_dim": same(lambda i: torch.tensor(i, dtype=torch.int16)),
    "numpy_scalar": same(lambda i: np.float32(i / 4)),
    "empty": same(lambda i: np.empty(0, np.float32)),
    "audio": same(lambda i: grid(i, 1, 3 + i % 5)),
    "tensor_or_null": same(lambda i: None if i % 3 == 0 else grid(i, 2, 2)),
    "image": (
        lambda i: Image.new("RGB", (3, 2), (i % 9, 2, 3)),
        lambda i: np.full((2, 3, 3), (i % 9, 2, 3), "u1"),
    ),
    "palette": (palette_image, lambda i: np.full((2, 3), i % 2, "u1")),
    "bitmap": (lambda i: Image.new("1", (3, 2), i % 2), lambda i: np.full((2, 3), bool(i % 2))),
    "flag": same(lambda i: i % 2 == 0),
    "text": same(lambda i: f"naïve {i} \0 文"),
    "bytes": same(lambda i: bytes([i % 256, 0, 255, 0])),
    "big_int_or_null": same(lambda i: None if i % 2 else 2**63 - 1 - i),
    "hash": same(lambda i: 2**64 - 1 - i),
    "float_or_null": same(lambda i: [None, float("nan"), 0.1][i % 3]),
    "decimal": same(lambda i: Decimal(f"{i}1234567890123.10")),
    "zoned": same(lambda i: dt.datetime(2024, 1 + i % 12, 1, 12, 0, 0, i, tzinfo=PARIS)),
    "naive": same(lambda i: dt.datetime(2024, 1, 1, 12, 0, 0, i)),
    "date": same(lambda i: dt.date(2024, 1, 1 + i % 28)),
    "token_ids": same(lambda i: list(range(1 + i % 4))),
    "words": same(lambda i: ["a", None, "b"][: 1 + i % 3]),
    "record": same(lambda i: {"id": 2**60 + i if i % 2 else None, "tags": [{"k": "v", "n": [[i], []]}]}),
    "target": same(target),
    "pair": same(lambda i: (grid(i, 2, 2), "label", {})),
    "crops": same(lambda i: [grid(i, 2, n + 1) for n in range(1 + i % 2)]),
}


def assert_same(got, want, where=""):
    """Equal values; for arrays, an equal dtype and shape too. A list of numbers may come as an array."""
    if isinstance(want, torch.Tensor | np.ndarray) and want.ndim:
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        assert np.array_equal(got, want), where
    elif isinstance(want, dict):
        assert isinstance(got, dict) and got.keys() == want.keys(), where
        for key in want:
            assert_same(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert isinstance(got, tuple) == isinstance(want, tuple) and len(got) == len(want), where
        for position, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{where}[{position}]")
    else:
        got, want = (
            v.item() if isinstance(v, torch.Tensor | np.ndarray | np.generic) else v for v in (got, want)
        )
        assert isinstance(got, type(want)), f"{where}: {got!r} is not {want!r}"
        assert got == want or (got != got and want != want), f"{where}: {got!r} is not {want!r}"
        assert str(getattr(got, "tzinfo", None)) == str(getattr(want, "tzinfo", None)), where
