"""Batches as trees: mappings, lists, tuples, named tuples and dataclasses, with anything as leaves."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

_PLAIN_LEAVES = frozenset({torch.Tensor, str, bytes, int, float, bool, type(None)})


def to_device(batch: Any, device: str | torch.device, *, non_blocking: bool = False) -> Any:
    """Returns `batch` with `.to(device)` called on whatever has it, in containers of the same types."""
    target = torch.device(device)

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(target, non_blocking=non_blocking)
        if not _moves_itself(leaf):
            return leaf
        # A user's own `to` need not take `non_blocking`, and may work in place.
        moved = leaf.to(target)
        return leaf if moved is None else moved

    return map_leaves(move, batch)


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
        return _map_mapping(fn, batch)
    if isinstance(batch, list):
        rebuilt = copy.copy(batch)
        rebuilt[:] = [map_leaves(fn, item) for item in batch]
        return rebuilt
    if isinstance(batch, tuple):
        return getattr(kind, "_make", kind)([map_leaves(fn, item) for item in batch])
    return fn(batch)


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


def _map_mapping(fn: Callable[[Any], Any], batch: Any) -> Any:
    mapped = {key: map_leaves(fn, value) for key, value in batch.items()}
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
