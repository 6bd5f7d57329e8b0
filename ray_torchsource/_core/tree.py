"""Batches as trees: mappings, lists, tuples, named tuples and dataclasses, with anything as leaves."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeGuard

import numpy as np
import torch

logger = logging.getLogger(__name__)

Dtypes = torch.dtype | Mapping[str, torch.dtype] | None
_IMMUTABLE: frozenset[type] = frozenset({str, bytes, int, float, bool, type(None)})
_PLAIN_LEAVES = _IMMUTABLE | {torch.Tensor}
NARROWED_FOR_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}  # It has no doubles.


def to_device(batch: Any, device: str | torch.device, *, non_blocking: bool = False) -> Any:
    """Returns `batch` with `.to(device)` called on whatever has it, in containers of the same types.

    Args:
        batch: Tensors and other values, alone or in mappings, lists, tuples and dataclasses.
        device: Where they go. On MPS, which has no float64, such a tensor becomes float32.
        non_blocking: Passed to each tensor's `.to`.
    """
    target = torch.device(device)

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if target.type == "mps" and leaf.dtype in NARROWED_FOR_MPS:
                _warn_of_narrowing()
                leaf = leaf.to(NARROWED_FOR_MPS[leaf.dtype])
            return leaf.to(target, non_blocking=non_blocking)
        if not _moves_itself(leaf):
            return leaf
        # A user's own `to` need not take `non_blocking`, and may work in place.
        moved = leaf.to(target)
        return leaf if moved is None else moved

    return map_leaves(move, batch)


@functools.cache
def _warn_of_narrowing() -> None:
    logger.warning("MPS has no float64, so such tensors go there as float32. Pass device='cpu' to keep them.")


def map_leaves(fn: Callable[[Any], Any], batch: Any) -> Any:
    """Returns `batch` with `fn` applied to each leaf. No container is altered.

    A container with a `to` of its own is a leaf: a PackedSequence, say, must keep one field on the CPU.
    """
    kind = type(batch)
    if kind is list:
        return [map_leaves(fn, item) for item in batch]
    if kind is dict:
        return {key: map_leaves(fn, value) for key, value in batch.items()}
    if kind in _PLAIN_LEAVES or _moves_itself(batch):
        return fn(batch)
    if dataclasses.is_dataclass(kind):
        return _map_dataclass(fn, batch)
    if isinstance(batch, Mapping):
        return map_values(lambda value: map_leaves(fn, value), batch)
    if isinstance(batch, list):
        rebuilt = copy.copy(batch)
        rebuilt[:] = [map_leaves(fn, item) for item in batch]
        return rebuilt
    if isinstance(batch, tuple):
        return getattr(kind, "_make", kind)([map_leaves(fn, item) for item in batch])
    return fn(batch)


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's (key, child) pairs, and None for any other value."""
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return enumerate(value) if isinstance(value, list | tuple) else None


def leaves(batch: Any) -> Iterator[Any]:
    """The leaves that `map_leaves` visits, in its order."""
    if _moves_itself(batch) or (fields := children(batch)) is None:
        yield batch
    else:
        for _, child in fields:
            yield from leaves(child)


def copied(value: Any) -> Any:
    """A sample or a batch that can be written to without changing `value`."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if isinstance(value, torch.Tensor):  # `deepcopy` would give a row of a table the whole table.
        return value.detach().clone()
    if kind is list and _IMMUTABLE.issuperset(map(type, value)):
        return list(value)
    if kind in (list, tuple):
        return kind(map(copied, value))
    if kind is dict:
        return {key: copied(item) for key, item in value.items()}
    try:
        tensors = {id(leaf): copied(leaf) for leaf in leaves(value) if is_dense(leaf)}
        return copy.deepcopy(value, tensors)
    except Exception:  # It holds something like a lock or an open file, which has no copy.
        return value


def cast(batch: Any, dtypes: Dtypes, argument: str) -> Any:
    """Casts every tensor, or those under the keys that `dtypes` names. `argument` is the user's word."""
    if isinstance(dtypes, torch.dtype):
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        return map_leaves(lambda leaf: leaf.to(dtypes) if isinstance(leaf, torch.Tensor) else leaf, batch)
    if not dtypes:
        return batch
    names = list(batch) if isinstance(batch, Mapping) else []
    if unknown := [name for name in dtypes if name not in names]:
        raise ValueError(f"{argument} names {unknown}, but the batch has {names}.")
    return {name: cast(batch[name], dtypes.get(name), argument) for name in names}


def check_dtypes(argument: str, dtypes: object) -> None:
    given = dtypes.values() if isinstance(dtypes, Mapping) else [dtypes]
    if not all(isinstance(dtype, torch.dtype | None) for dtype in given):
        raise TypeError(f"{argument} must be a torch.dtype, or a dict of them by column, but got {dtypes!r}.")


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Whether this is a tensor of no subclass, whose elements lie in ordinary memory."""
    return (
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_meta)
    )


def tensor_bytes(tensor: torch.Tensor) -> np.ndarray:
    """The bytes of a strided tensor's values, in order. They may share its memory."""
    flat = tensor.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:  # Also for a tensor of one value, which is contiguous whatever its stride.
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def summary(value: Any) -> str:
    """A batch's structure, types and shapes, for an error message."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {summary(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _moves_itself(value: object) -> bool:
    # Asks the class, since an attribute dict answers for any name and a record may have a field `to`.
    return callable(getattr(type(value), "to", None))


def _map_dataclass(fn: Callable[[Any], Any], batch: Any) -> Any:
    # Copying, unlike `dataclasses.replace`, neither reruns __post_init__ nor fails on init=False fields.
    rebuilt = copy.copy(batch)
    assign = object.__setattr__ if batch.__dataclass_params__.frozen else setattr
    for field in dataclasses.fields(batch):
        if hasattr(batch, field.name):
            assign(rebuilt, field.name, map_leaves(fn, getattr(batch, field.name)))
    return rebuilt


def map_values(fn: Callable[[Any], Any], batch: Any) -> Any:
    """A mapping of the same type, with `fn` applied to each value."""
    mapped = {key: fn(value) for key, value in batch.items()}
    # The shallow copy of a mapping that wraps a dict shares that dict, unless its class says how to copy.
    if isinstance(batch, dict) or (isinstance(batch, MutableMapping) and hasattr(type(batch), "__copy__")):
        rebuilt = copy.copy(batch)
        for key, value in mapped.items():
            rebuilt[key] = value
        return rebuilt
    try:
        return type(batch)(mapped)
    except TypeError:  # As in torch's collate, a mapping that cannot be built from a dict becomes one.
        return mapped
