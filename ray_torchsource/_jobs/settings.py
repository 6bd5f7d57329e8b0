"""A job's arguments, once they have been checked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ray_torchsource._core.checks import is_instance
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._scoring.adapters.base import Calling
from ray_torchsource._scoring.collating import Collator

# A field's name, or a function of (dataset, index).
FieldOrFunction = str | Callable[[Any, int], Any] | None
Expand = Callable[[Any], Iterable[Any]]  # From a sample to its chunks.


@dataclass(frozen=True, kw_only=True)
class Batching:
    """What a worker that fetches needs to know of a prediction."""

    keep: Sequence[str] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    batch_size: int | None = None
    stages: Sequence[Any] = ()  # Of a checkpoint's preprocessor.
    like_torch: bool = False  # The data came as a `DataLoader`, so lists are collated as by its default.
    on_gpu: bool = False
    takes_mask: bool = False  # The model gets the attention mask, so samples may be regrouped by length.
    model_collates: bool = False  # The model takes a list of samples.
    model_sorts: bool = False  # It takes texts, which may be regrouped by length.
    model_generates: bool = False  # A batch takes a step for each token of its longest answer.
    inputs: Sequence[str] | None = None
    keeps_samples: bool = False  # `call` or `postprocess` asks for them.

    @property
    def may_pad(self) -> bool:
        """Whether a `collate_fn` or the model makes the batches' tensors."""
        return self.collate_fn is not None or self.model_collates

    @property
    def may_regroup(self) -> bool:
        """Whether samples of like length may go together."""
        return self.takes_mask if self.collate_fn else self.model_sorts

    def collator(self, column_names: Sequence[str] | None) -> Collator:
        return Collator(self.collate_fn, column_names, self.like_torch, self.model_collates)


@dataclass(frozen=True, kw_only=True)
class Job:
    """An export has no `batching` and no `model`."""

    call: str  # "predict", "export" or "write_parquet"
    data: Any
    options: ReadOptions = field(default_factory=ReadOptions)
    key: FieldOrFunction = None
    stamp: FieldOrFunction = None
    expand: Expand | None = None
    version: str | None = None
    prune: bool = False
    num_workers: int | None = None
    worker_init_fn: Callable[[int], None] | None = None
    model: Any = None  # Of a kind that has an adapter, or a function that builds one.
    preprocessor: Any = None  # A checkpoint's.
    calling: Calling = field(default_factory=Calling)
    batching: Batching | None = None
    limit: int | None = None
    read_tasks: int | None = None  # Only the commands set it.
    pool: Mapping[str, Any] = field(
        default_factory=dict
    )  # Ray's scoring workers, as `BatchPredictor` names them.

    @property
    def preprocesses_samples(self) -> bool:
        """Whether a checkpoint's preprocessor gets the samples themselves, and so may make their keys."""
        return bool(self.batching and self.batching.stages) and self.expand is None

    @property
    def is_ray_dataset(self) -> bool:
        return is_instance(self.data, "ray.data", "Dataset")
