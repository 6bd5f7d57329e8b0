"""Taking back what a filler step has added to the counters, lists and metrics of the user's objects."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

# An attribute may be a dict of lists of counters.
_DEPTH = 3
# A larger tensor is taken for a weight or a cache.
_LARGEST_COUNTER = 2**24
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"_buffers"}


@contextmanager
def undone(owners: Iterable[object]) -> Iterator[None]:
    """On leaving, each owner's numbers, tensors, lists, sets and dicts are as they were on entering."""
    saved: list[tuple[Any, Any]] = []
    attributes = [(vars(owner), _results_of(owner)) for owner in owners]
    for _, results in attributes:
        for value in results.values():
            _save(value, saved, _DEPTH)
    yield
    for now, results in attributes:
        now.update(results)
    for value, content in saved:
        _restore(value, content)


def _results_of(owner: object) -> dict[str, Any]:
    kinds = (int, float, list, set, dict, torch.Tensor)
    return {
        name: value
        for name, value in vars(owner).items()
        if isinstance(value, kinds) and name not in _OF_EVERY_MODULE
    }


def _save(value: Any, saved: list[tuple[Any, Any]], depth: int) -> None:
    if type(value) is torch.Tensor:
        if _may_be_a_counter(value):
            saved.append((value, value.clone()))
    elif isinstance(value, list | set | dict) and depth:
        saved.append((value, dict(value) if isinstance(value, dict) else list(value)))
        # A list holds the outputs of earlier steps, which a step does not write to.
        for inner in value.values() if isinstance(value, dict) else ():
            _save(inner, saved, depth - 1)


def _may_be_a_counter(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    # FSDP leaves views of its weights on a module, whose memory it frees between steps.
    return tensor._base is None and 0 < tensor.untyped_storage().size() <= _LARGEST_COUNTER


def _restore(value: Any, content: Any) -> None:
    if isinstance(value, torch.Tensor):
        if value.shape == content.shape and not torch.equal(value, content):
            value.copy_(content)
    elif isinstance(value, list):
        value[:] = content
    elif isinstance(value, set):
        value.intersection_update(content)
    else:
        for key in value.keys() - content.keys():
            del value[key]
        for key, item in content.items():
            if key not in value or value[key] is not item:
                value[key] = item
