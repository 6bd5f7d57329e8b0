"""The kinds of dataset: map-style, a stream, or a factory of either."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeAlias, TypeGuard

from torch.utils.data import DataLoader, IterableDataset, Subset

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.held import held

_OURS = "ray_torchsource"


class MapStyle(Protocol):
    """A dataset that is read by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


AnyDataset: TypeAlias = MapStyle | Iterable[Any]


def is_map_style(dataset: object) -> bool:
    """Whether `dataset` is read by index. Streams can have `__len__` and `__getitem__` too."""
    if isinstance(dataset, IterableDataset) or is_instance(dataset, "datasets", "IterableDataset"):
        return False
    return hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")


def is_factory(value: object) -> TypeGuard[Callable[..., AnyDataset]]:
    """A dataset may be callable too, and is then still a dataset."""
    return callable(value) and not (is_map_style(value) or isinstance(value, Iterable))


def check_dataset(dataset: object, origin: str) -> None:
    """Refuses what is no dataset. `origin` begins the message, as in "The factory returned"."""
    if isinstance(dataset, DataLoader):
        fix = "Give its `.dataset` instead."
    elif isinstance(dataset, Mapping):
        fix = f"Give one of its values instead; its keys begin with {list(dataset)[:5]}."
    elif isinstance(dataset, str | bytes) or not (is_map_style(dataset) or isinstance(dataset, Iterable)):
        fix = "A dataset has __len__ and __getitem__, or __iter__."
    else:
        return
    raise TypeError(f"{origin} a {type(dataset).__name__}, which is not a dataset. {fix}")


def pass_on_epoch(dataset: object, seed: int | None, epoch: int) -> None:
    """Tells each of our datasets in `dataset`, through any wrappers, which pass is about to start.

    Ours are those with a method `_follow(seed, epoch)`. A `seed` of None leaves the order to their own.
    """
    for value in dataset, *(value for _, value, _ in held(dataset)):
        if callable(follow := getattr(type(value), "_follow", None)) and follow.__module__.startswith(_OURS):
            follow(value, seed, epoch)


def is_parquet_dataset(dataset: object) -> bool:
    """False for a subclass with an `__iter__` of its own."""
    return (
        getattr(getattr(type(dataset), "__iter__", None), "__module__", "")
        == f"{_OURS}._datasets.parquet.dataset"
    )


def advice_on_decoding(dataset: Any) -> str | None:
    """Names the faster decoder, for a dataset that keeps the CPU busy and is known to use PIL's."""
    if isinstance(dataset, Subset):
        return advice_on_decoding(dataset.dataset)
    is_folder = is_instance(dataset, "torchvision.datasets", "DatasetFolder")
    if not (is_folder and getattr(dataset.loader, "__name__", "") in ("default_loader", "pil_loader")):
        return None
    return "PIL decodes these images. ray_torchsource.ImageFolder(root, resize=..., crop=...) is faster."
