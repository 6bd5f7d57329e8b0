"""What WebDataset needs beyond `get_worker_info()`."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

from torch.utils.data import get_worker_info

from ray_torchsource._reading.kinds import is_instance
from ray_torchsource._torch_compat import iterate_with

_NODE_SPLITTERS = ("single_node_only", "split_by_node")


def kind(dataset: object) -> str:
    return "WebDataset" if is_instance(dataset, "webdataset", "DataPipeline") else "stream"


def on_one_node(samples: Iterable[Any]) -> Iterable[Any]:
    """Makes any WebDataset inside `samples` go by `get_worker_info()` alone.

    Our shards already count the ranks. Left alone, it would also look at torch.distributed and at
    RANK, WORLD_SIZE, WORKER and NUM_WORKERS, and then refuse to run or split a second time.
    """
    utils = sys.modules.get("webdataset.utils")
    return samples if utils is None else iterate_with(samples, utils, "pytorch_worker_info", _worker_only)


def _worker_only(group: object = None) -> tuple[int, int, int, int]:
    worker = get_worker_info()
    # The node splitters ask too, but ignore the id, so they must not pass for sharding by it.
    if worker is None or sys._getframe(1).f_code.co_name in _NODE_SPLITTERS:
        return 0, 1, 0, 1
    return 0, 1, worker.id, worker.num_workers


def allowed_to_be_empty(dataset: Any) -> Any:
    """Returns `dataset` without its `empty_check`, which fails wherever shards outnumber the tar files."""
    if not is_instance(dataset, "webdataset", "DataPipeline"):
        return dataset
    check = sys.modules["webdataset.compat"].check_empty
    relaxed = copy.copy(dataset)
    relaxed.pipeline = [allowed_to_be_empty(stage) for stage in dataset.pipeline if stage is not check]
    return relaxed
