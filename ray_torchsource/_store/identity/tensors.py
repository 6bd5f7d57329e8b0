"""Digests of tensors, arrays, bytes and files, by content alone."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ray_torchsource._core.tree import tensor_bytes
from ray_torchsource._store.identity.digests import hashed

# What has to be copied, from a GPU or out of another memory format, is copied in pieces of this size.
_PIECE_BYTES = 32 * 2**20


def content_digest(value: Any) -> str:
    """The digest of a tensor, an array or bytes."""
    if isinstance(value, torch.Tensor):
        return tensor_digest(value)
    if isinstance(value, np.ndarray):
        return array_digest(value)
    return xxhash.xxh3_128_hexdigest(value)


def tensor_digest(tensor: torch.Tensor) -> str:
    """The digest of a tensor's type, shape and values, whatever its device and memory format."""
    if torch.nn.parameter.is_lazy(tensor):
        return "not initialised"
    shape = "nested" if tensor.is_nested else str(tuple(tensor.shape))
    digest = xxhash.xxh3_128(f"{tensor.dtype}{shape}".encode())
    for component in _components(tensor.detach()):
        for piece in _pieces(component):
            digest.update(tensor_bytes(piece).data)
    return digest.hexdigest()


def array_digest(array: NDArray[Any]) -> str:
    """The digest of an array that holds no Python objects."""
    if array.dtype.names:  # The padding between a record's fields holds arbitrary bytes.
        return hashed(*[name + array_digest(array[name]) for name in array.dtype.names])
    digest = xxhash.xxh3_128(f"{array.dtype.str}{array.shape}".encode())
    for piece in _pieces(np.asarray(array)):
        digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def file_digest(path: str) -> str:
    """The same as `content_digest` of the file's bytes."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _components(tensor: Any) -> list[torch.Tensor]:
    """The dense tensors that hold a tensor's content."""
    if hasattr(tensor, "__tensor_flatten__"):  # A subclass around other tensors, such as torchao's.
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for held in inner if isinstance(held, torch.Tensor) for part in _components(held)]
    if tensor.is_meta:
        return []
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.is_quantized:
        return [tensor.int_repr(), *_scales(tensor)]
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.as_subclass(torch.Tensor)]


def _scales(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return [torch.tensor([tensor.q_scale(), tensor.q_zero_point()], dtype=torch.float64, device="cpu")]
    axis = torch.tensor(tensor.q_per_channel_axis(), device="cpu")
    return [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), axis]


def _pieces(values: Any) -> Iterator[Any]:
    """Views of a tensor or array that hold its values in order."""
    if values.nbytes == 0:
        return
    if values.nbytes <= _PIECE_BYTES or values.ndim == 0:
        yield values
    elif len(values) == 1:
        yield from _pieces(values[0, ...])
    else:
        half = len(values) // 2
        yield from _pieces(values[:half])
        yield from _pieces(values[half:])
