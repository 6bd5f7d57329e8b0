"""Telling map-style datasets from streams."""

import sys

from torch.utils.data import IterableDataset


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional package, which is never imported just to ask."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def is_map_style(dataset: object) -> bool:
    """Whether `dataset` is read by index. Streams can have `__len__` and `__getitem__` too."""
    if isinstance(dataset, IterableDataset) or is_instance(dataset, "datasets", "IterableDataset"):
        return False
    return hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")
