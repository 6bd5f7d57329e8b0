"""The stages of a WebDataset."""

import copy
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.torch_compat.workers import (
    iterate_with,
)

_NODE_SPLITTERS = ("single_node_only", "split_by_node")


def on_one_node(samples: Iterable[Any]) -> Iterable[Any]:
    """Makes any WebDataset inside `samples` go by `get_worker_info()` alone.

    Our shards already count the ranks. Left alone, it would also look at torch.distributed and at
    RANK, WORLD_SIZE, WORKER and NUM_WORKERS, and then refuse to run or split a second time.
    """
    utils = sys.modules.get("webdataset.utils")
    return samples if utils is None else iterate_with(samples, utils, "pytorch_worker_info", _worker_only)


def with_one_node() -> list[tuple[object, str, object]]:
    """For `Replaced`: what `on_one_node` does."""
    utils = sys.modules.get("webdataset.utils")
    return [] if utils is None else [(utils, "pytorch_worker_info", _worker_only)]


def _worker_only(group: object = None) -> tuple[int, int, int, int]:
    worker = get_worker_info()
    # The node splitters ask too, but ignore the id, so they must not pass for sharding by it.
    if worker is None or sys._getframe(1).f_code.co_name in _NODE_SPLITTERS:
        return 0, 1, 0, 1
    return 0, 1, worker.id, worker.num_workers


def _stages(dataset: Any) -> Iterator[Any]:
    """The pipelines and the stages of a WebDataset, in the order in which samples pass them."""
    if is_instance(dataset, "webdataset", "DataPipeline"):
        for stage in dataset.pipeline:
            yield from _stages(stage)
    yield dataset


def shard_urls(dataset: object) -> list[str] | None:
    """The tar files of a WebDataset, or None for any other dataset."""
    is_web_dataset = is_instance(dataset, "webdataset", "DataPipeline")
    return getattr(next(_stages(dataset)), "urls", None) if is_web_dataset else None


def is_resampled(dataset: object) -> bool:
    """Whether a WebDataset draws its tar files with replacement, and so promises no sample once."""
    return any(is_instance(stage, "webdataset", "ResampledShards") for stage in _stages(dataset))


def counts_per_worker(dataset: object) -> bool:
    """Whether a WebDataset has `with_epoch(n)`, under which each worker gives n samples."""
    return any(is_instance(s, "webdataset", "DataPipeline") and s.nsamples > 0 for s in _stages(dataset))


def shuffles_before_it_splits(dataset: object) -> bool:
    """Whether the workers of a WebDataset would each deal out another order of its tar files."""
    stages = list(_stages(dataset))
    names = [getattr(getattr(stage, "f", stage), "__name__", "") for stage in stages]
    before = names.index("split_by_worker") if "split_by_worker" in names else 0
    # `seed=True` becomes the time, as a float.
    by_clock = any(isinstance(getattr(stage, "seed", None), float) for stage in stages[:before])
    return by_clock or any("shuffle" in name for name in names[:before])


def allowed_to_be_empty(dataset: Any) -> Any:
    """Returns `dataset` without its `empty_check`, which fails wherever shards outnumber the tar files."""
    if not is_instance(dataset, "webdataset", "DataPipeline"):
        return dataset
    check = sys.modules["webdataset.compat"].check_empty
    relaxed = copy.copy(dataset)
    relaxed.pipeline = [allowed_to_be_empty(stage) for stage in dataset.pipeline if stage is not check]
    return relaxed
