"""The base class of preprocessors."""

from collections.abc import Mapping
from typing import Any, Self

import pyarrow as pa
from ray.data import Dataset
from ray.data.preprocessor import Preprocessor as RayPreprocessor

from ray_torchsource._core.checks import amount
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.importing import ARRAY_COLUMN, from_batch
from ray_torchsource._ray.blocks.joining import concat
from ray_torchsource._ray.preprocess.options import (
    BatchSize,
    Concurrency,
    Resources,
    checked_concurrency,
    checked_size,
)
from ray_torchsource._ray.preprocess.stages import apply_stages, plan_stages
from ray_torchsource._ray.preprocess.steps import StagedPreprocessor


class Preprocessor(StagedPreprocessor):
    """A `ray.data.Preprocessor` that keeps a batch size and resources of its own.

    A subclass defines `_transform_numpy`, `_transform_pandas` or `_transform_arrow`. If it learns
    from data, it also defines `_fit(ds)`, which returns `self`.

    Args:
        transform_batch_size: The most rows in one call, or "block" for a whole block.
        num_cpus: CPUs for each task or actor. More of them means fewer at once.
        num_gpus: GPUs for each actor.
        concurrency: The most tasks at once; for actors their number, or a pair (least, most).
    """

    # A checkpoint pickles a user's subclass with the name of its base, which must outlive our file layout.
    __module__ = "ray_torchsource"
    _is_fittable = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls._fit is not RayPreprocessor._fit and "_is_fittable" not in vars(cls):
            cls._is_fittable = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Subclasses written for Ray AIR never call super().__init__(), which fit() now depends on.
        self = super().__new__(cls)
        RayPreprocessor.__init__(self)
        return self

    def __init__(
        self,
        *,
        transform_batch_size: BatchSize | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        concurrency: Concurrency | None = None,
    ) -> None:
        self.set_transform_batch_size(transform_batch_size)
        self.num_cpus = amount("num_cpus", num_cpus)
        self.num_gpus = amount("num_gpus", num_gpus)
        self.concurrency = checked_concurrency(concurrency)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(transform_batch_size={self.transform_batch_size!r})"

    def set_transform_batch_size(self, batch_size: BatchSize | None) -> None:
        """Sets the size for later transforms and predictions.

        Args:
            batch_size: The most rows in one call, "block" for a whole block, or None to clear it.
        """
        self.transform_batch_size = checked_size("transform_batch_size", batch_size)

    def transform(
        self,
        ds: Dataset,
        *,
        batch_size: BatchSize | None = None,
        num_cpus: float | None = None,
        memory: float | None = None,
        concurrency: Concurrency | None = None,
    ) -> Dataset:
        """Transforms `ds` lazily. Each argument wins over the preprocessor's own setting.

        Args:
            ds: A Ray dataset.
            batch_size: The most rows in one call, or "block".
            num_cpus: CPUs for each task or actor.
            memory: Bytes of memory for each.
            concurrency: The most tasks at once; for actors their number, or a pair (least, most).
        """
        if not isinstance(ds, Dataset):
            raise TypeError(
                f"transform() takes a ray.data.Dataset, but got {type(ds).__name__}. "
                "For one batch, call transform_batch()."
            )
        resources = Resources(
            num_cpus=amount("num_cpus", num_cpus),
            memory=amount("memory", memory),
            concurrency=checked_concurrency(concurrency),
        )
        stages = plan_stages(self, caller_size=batch_size, argument="batch_size", resources=resources)
        return apply_stages(stages, ds)

    def transform_batch(self, data: Any) -> Any:
        """Transforms one batch in this process, and answers in the format that it was given.

        Args:
            data: A dict of columns, a DataFrame, an Arrow table or an array. NumPy and torch functions
                get an array bare, and may return one. Others get it as the column `__value__`.
        """
        return self._transform_batch_to(data, _format_of(data))

    def _transform_batch_to(self, data: Any, batch_format: str) -> Any:
        """As `transform_batch`, but it answers in `batch_format`."""
        is_bare = _is_bare_array(data)
        table = from_batch({ARRAY_COLUMN: data} if is_bare else data)
        for stage in plan_stages(self, argument="transform_batch_size"):
            tables = list(stage.start(bare_arrays=is_bare)(table))
            table = concat(tables or [table.slice(0, 0)])
        batch = to_batch(table, batch_format)
        if is_bare and isinstance(batch, dict) and list(batch) == [ARRAY_COLUMN]:
            return batch[ARRAY_COLUMN]
        return batch


def _is_bare_array(batch: Any) -> bool:
    return hasattr(batch, "shape") and not hasattr(batch, "columns")


def _format_of(batch: Any) -> str:
    if _is_bare_array(batch):
        return _format_of({ARRAY_COLUMN: batch})
    if isinstance(batch, pa.Table):
        return "pyarrow"
    if isinstance(batch, Mapping):
        return "torch" if any(hasattr(column, "requires_grad") for column in batch.values()) else "numpy"
    if hasattr(batch, "columns"):
        return "pandas"
    raise TypeError(
        "transform_batch() takes a dict of columns, a DataFrame, an Arrow table or an array, "
        f"but got {type(batch).__name__}."
    )
