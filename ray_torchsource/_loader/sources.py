"""From what the user passed to the source that reads it."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ray_torchsource._core.checks import is_instance
from ray_torchsource._datasets.kinds import is_parquet_dataset
from ray_torchsource._loader import released, subclasses
from ray_torchsource._loader.memory import Memory
from ray_torchsource._loader.source import WORKER_SETTINGS, Options, Source, unchanged
from ray_torchsource._loader.streams.batching import Batching
from ray_torchsource._loader.streams.dataloader2 import dataloader2_stream
from ray_torchsource._loader.streams.plain import PlainStream
from ray_torchsource._loader.streams.web_loader import WebLoaderStream, inner_loader, is_bare

# Makes a loader of ours for a DataLoader inside another loader.
Nested = Callable[[DataLoader, Options], Any]

_SETTINGS = (*WORKER_SETTINGS, "collate_fn", "worker_init_fn")


def source_for(loader: Any, options: Options, memory: Memory, version: int, nested: Nested) -> Source:
    """The source that deals an epoch as `version` of the state does."""
    rules = released.RULES.get(version, released.Rules())
    of_batches = Batching(None, False, unchanged)
    if is_dataloader2(loader):
        if options.remote_workers:
            raise TypeError(
                "A DataLoader2 has workers of its own. For remote_workers, give its pipe to a DataLoader."
            )
        stream, options = dataloader2_stream(loader, options)
        return rules.streamed(rules.of_dataloader2(stream), of_batches, options, memory, None)
    if (inner := inner_loader(loader)) is not None:
        if not is_bare(loader):
            return rules.streamed(WebLoaderStream(loader, options, nested), of_batches, options, memory, None)
        loader = inner
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"setup_dataloader() takes a DataLoader or a DataLoader2, but got {type(loader).__name__}. "
            "Wrap a dataset in one: DataLoader(dataset, batch_size=...)."
        )
    if subclasses.makes_own_batches(loader):
        batches = PlainStream(loader)
        batches.already_split = options.sharding == "none"
        return rules.streamed(batches, of_batches, options, memory, None)
    loader = subclasses.for_one_epoch(loader)
    if not isinstance(loader.dataset, IterableDataset):
        return rules.indexed(loader, options, memory)
    if rules.parquet and is_parquet_dataset(loader.dataset) and options.sharding != "none":
        return rules.parquet(loader, options, memory)
    batching = Batching(loader.batch_size, loader.drop_last, loader.collate_fn)
    return rules.streamed(
        rules.stream_for(loader.dataset, options.sharding), batching, options, memory, loader
    )


def settings_of(loader: Any) -> list[Any]:
    """All that a source reads from `loader` when it is made, and that the user may assign to later."""
    if (inner := inner_loader(loader)) is not None:
        loader = inner
    if not isinstance(loader, DataLoader):
        return []
    batches = loader.batch_sampler
    of_batches = [getattr(batches, name, None) for name in ("batch_size", "drop_last", "sampler")]
    values = [*(getattr(loader, name, None) for name in _SETTINGS), *of_batches]
    return [value if type(value) in (int, bool, float) else _Same(value) for value in values]


def dataset_of(loader: Any) -> Any:
    if is_dataloader2(loader):
        return loader.datapipe
    inner = inner_loader(loader)
    return (loader if inner is None else inner).dataset


def is_dataloader2(loader: Any) -> bool:
    return is_instance(loader, "torchdata.dataloader2", "DataLoader2")


class _Same:
    """Equal only for one and the same object. A sampler may be a tensor, whose `==` gives no answer."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value
