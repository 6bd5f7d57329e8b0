"""Comparing and sending samples between processes."""

import pickle
import zlib
from typing import Any

import numpy as np
import torch

from ray_torchsource._nested import map_leaves

# How many samples of a sequence stand for it.
HEAD = 8


def digest(samples: list[Any]) -> int:
    """A positive checksum of the values that are sure to have the same bytes in every process."""
    checksum = 0

    def add(leaf: Any) -> Any:
        nonlocal checksum
        checksum = zlib.crc32(_bytes_of(leaf), checksum)
        return leaf

    map_leaves(add, samples)
    return checksum + 1


def pack(samples: Any) -> bytes:
    """Pickles `samples`. A tensor view would otherwise bring all of its storage along."""
    return pickle.dumps(map_leaves(_own_storage, samples), protocol=pickle.HIGHEST_PROTOCOL)


def _own_storage(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _bytes_of(leaf: Any) -> bytes:
    if isinstance(leaf, bytes):
        return leaf
    if isinstance(leaf, str | int | float):
        return f"{leaf},".encode(errors="replace")
    if (
        type(leaf) is torch.Tensor
        and leaf.layout == torch.strided
        and not (leaf.is_nested or leaf.is_quantized)
    ):
        flat = torch.empty(leaf.numel(), dtype=leaf.dtype, device="cpu").copy_(leaf.detach().reshape(-1))
        return flat.view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray | np.generic) or hasattr(type(leaf), "__array_interface__"):
        array = np.asarray(leaf)
        return b"" if array.dtype.hasobject else array.tobytes()
    if callable(getattr(type(leaf), "items", None)):  # A tokenizer's output, or a graph.
        return digest(list(leaf.items())).to_bytes(8)
    return b""
