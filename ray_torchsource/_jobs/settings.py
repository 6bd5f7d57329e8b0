"""A job's arguments, once they have been checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ray_torchsource._datasets.options import ReadOptions
from ray_torchsource._jobs.keys import KeyArgument
from ray_torchsource._scoring.model import Calling


@dataclass(frozen=True, kw_only=True)
class Batching:
    """What a worker that fetches needs to know of a prediction."""

    keep: Sequence[str] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    batch_size: int | None = None
    stages: Sequence[Any] = ()  # Of a checkpoint's preprocessor.
    on_gpu: bool = False


@dataclass(frozen=True, kw_only=True)
class Job:
    """An export has no `batching` and no `model`."""

    call: str  # "predict", "export" or "write_parquet"
    data: Any
    options: ReadOptions = field(default_factory=ReadOptions)
    key: KeyArgument = None
    num_workers: int | None = None
    worker_init_fn: Callable[[int], None] | None = None
    model: nn.Module | Callable[[], nn.Module] | None = None
    calling: Calling = field(default_factory=Calling)
    batching: Batching | None = None
    # Only the commands set these.
    limit: int | None = None
    read_tasks: int | None = None
    pool: Mapping[str, Any] = field(default_factory=dict)  # Arguments of BatchPredictor.predict.
