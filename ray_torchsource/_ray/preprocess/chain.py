"""Several preprocessors as one."""

from collections.abc import Sequence
from typing import Any, Self

from ray.data import Dataset
from ray.data.preprocessor import Preprocessor as RayPreprocessor

from ray_torchsource._ray.preprocess.base import Preprocessor
from ray_torchsource._ray.preprocess.options import BatchSize, Concurrency, checked_size
from ray_torchsource._ray.preprocess.stages import fit_steps
from ray_torchsource._ray.preprocess.steps import check_preprocessor


class Chain(Preprocessor):
    """Applies preprocessors, ours or Ray's, in order.

    Args:
        *preprocessors: The members.
        transform_batch_size, num_cpus, num_gpus, concurrency: As for `Preprocessor`. They hold for each
            member that has none of its own.
    """

    __module__ = "ray_torchsource"

    def __init__(
        self,
        *preprocessors: RayPreprocessor,
        transform_batch_size: BatchSize | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        concurrency: Concurrency | None = None,
    ) -> None:
        for member in preprocessors:
            check_preprocessor(member)
        super().__init__(
            transform_batch_size=transform_batch_size,
            num_cpus=num_cpus,
            num_gpus=num_gpus,
            concurrency=concurrency,
        )
        self.preprocessors = preprocessors

    def __repr__(self) -> str:
        arguments = [*map(repr, self.preprocessors), f"transform_batch_size={self.transform_batch_size!r}"]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def fit_status(self) -> RayPreprocessor.FitStatus:
        status = RayPreprocessor.FitStatus
        found = {member.fit_status() for member in self.preprocessors} - {status.NOT_FITTABLE}
        if len(found) > 1:
            return status.PARTIALLY_FITTED
        return found.pop() if found else status.NOT_FITTABLE

    @property
    def _is_fittable(self) -> bool:  # type: ignore[override]
        return self.fit_status() != RayPreprocessor.FitStatus.NOT_FITTABLE

    def fit(self, ds: Dataset) -> Self:
        """Fits each member on the output of those before it.

        Args:
            ds: A Ray dataset.
        """
        fit_steps(self, ds, None, "transform_batch_size")
        return self

    def fit_transform(
        self, ds: Dataset, *, transform_batch_size: BatchSize | None = None, **options: Any
    ) -> Dataset:
        """Fits, then transforms.

        Args:
            ds: A Ray dataset.
            transform_batch_size: It holds for both.
            **options: `transform_num_cpus`, `transform_memory` and `transform_concurrency`.
        """
        size = checked_size("transform_batch_size", transform_batch_size)
        fit_steps(self, ds, size, "transform_batch_size")
        named = {name.removeprefix("transform_"): value for name, value in options.items()}
        return self.transform(ds, batch_size=size, **named)

    def get_input_columns(self) -> list[str]:
        """The columns that members say they read, except those that an earlier member has written."""
        inputs: list[str] = []
        written: set[str] = set()
        for member in self.preprocessors:
            inputs.extend(name for name in member.get_input_columns() if name not in written)
            written.update(member.get_output_columns())
        return list(dict.fromkeys(inputs))

    def get_output_columns(self) -> list[str]:
        """The columns that members say they write. A `BatchMapper` names none."""
        outputs = [name for member in self.preprocessors for name in member.get_output_columns()]
        return list(dict.fromkeys(outputs))

    def _stage_members(self) -> Sequence[RayPreprocessor]:
        return self.preprocessors
