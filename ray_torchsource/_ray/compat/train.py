"""Ray Train's data configuration and workers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ray.data.iterator import _IterableFromIterator


def records_rows_seen(data: Any) -> bool:
    """Whether this is a DataIterator that Ray Train checkpoints, to resume in mid-epoch."""
    return getattr(data, "_checkpointer", None) is not None


def datasets_to_split(config: Any, names: Iterable[str]) -> list[str]:
    return [name for name in names if config._datasets_to_split == "all" or name in config._datasets_to_split]


def default_execution_options(config: Any, options: dict[str, Any]) -> None:
    """Gives Ray Train's `DataConfig` these options by dataset, unless its user gave some."""
    if getattr(config, "_user_execution_options", options) is None:
        config._user_execution_options = options


def watch_train_worker(on_report: Callable[[Any], None], after_pass: Callable[[str], None]) -> None:
    """Calls `on_report(checkpoint)` before an upload, and `after_pass(name)` as a loop over a shard ends."""
    from ray.train.v2._internal.execution.train_fn_utils import get_train_fn_utils

    utils = get_train_fn_utils()
    rays_report, rays_shard = utils.report, utils.get_dataset_shard

    def report(*args: Any, **kwargs: Any) -> None:
        if kwargs.get("checkpoint") is not None:
            on_report(kwargs["checkpoint"])
        rays_report(*args, **kwargs)

    def get_dataset_shard(info: Any) -> Any:
        shard, name = rays_shard(info), info.dataset_name

        def one_pass(batches: Iterable[Any]) -> Iterator[Any]:
            try:
                yield from batches
            finally:
                after_pass(name)

        def iter_batches(**options: Any) -> Iterable[Any]:
            batches = type(shard)._iter_batches(shard, **options)
            return _IterableFromIterator(lambda: one_pass(batches))

        shard._iter_batches = iter_batches
        return shard

    utils.report, utils.get_dataset_shard = report, get_dataset_shard
