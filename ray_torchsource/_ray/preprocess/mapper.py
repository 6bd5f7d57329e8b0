"""A function of batches, as a preprocessor."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from ray_torchsource._core.checks import one_of
from ray_torchsource._ray.preprocess.base import Preprocessor
from ray_torchsource._ray.preprocess.options import BatchSize, Concurrency, checked_size


class BatchMapper(Preprocessor):
    """Applies `fn` to each batch.

    Args:
        fn: A function from a batch to a batch. A class, or a `functools.partial` of one, is built
            once on each actor, and its instance is called. Where `transform_batch` is given a bare array,
            a "numpy" or "torch" function gets one.
        batch_format: "numpy", "torch", "pandas" or "pyarrow".
        batch_size: Ray AIR's name for `transform_batch_size`.
        transform_batch_size, num_cpus, num_gpus, concurrency: As for `Preprocessor`.
    """

    __module__ = "ray_torchsource"
    _instance: Callable[[Any], Any] | None = None

    def __init__(
        self,
        fn: Callable[..., Any],
        batch_format: str = "numpy",
        batch_size: BatchSize | None = None,
        *,
        transform_batch_size: BatchSize | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        concurrency: Concurrency | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function or a class, but got {fn!r}.")
        batch_size = checked_size("batch_size", batch_size)
        if None not in (batch_size, transform_batch_size) and batch_size != transform_batch_size:
            raise ValueError(
                f"batch_size={batch_size!r} and transform_batch_size={transform_batch_size!r} "
                "are two names for one setting. Pass only one."
            )
        super().__init__(
            transform_batch_size=batch_size or transform_batch_size,
            num_cpus=num_cpus,
            num_gpus=num_gpus,
            concurrency=concurrency,
        )
        self.fn = fn
        if self._stage_needs_actor() and "__call__" not in dir(self._target()):
            raise TypeError(f"The class {self._stage_name()} must define __call__(self, batch).")
        self.batch_format = one_of("batch_format", batch_format, ("numpy", "torch", "pandas", "pyarrow"))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self._stage_name()}, batch_format={self.batch_format!r}, "
            f"transform_batch_size={self.transform_batch_size!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_instance"}

    def _target(self) -> Any:
        return self.fn.func if isinstance(self.fn, partial) else self.fn

    def _stage_name(self) -> str:
        return getattr(self._target(), "__name__", type(self._target()).__name__)

    def _stage_needs_actor(self) -> bool:
        return inspect.isclass(self._target())

    def _stage_function(self) -> tuple[str, Callable[[Any], Any]]:
        if not self._stage_needs_actor():
            return self.batch_format, self.fn
        if self._instance is None:
            self._instance = self.fn()
        return self.batch_format, self._instance
