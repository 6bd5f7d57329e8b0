"""A preprocessor, flattened into the steps that each transform one batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data.preprocessor import Preprocessor as RayPreprocessor
from ray.data.preprocessors import Chain as RayChain

from ray_torchsource._core.errors import is_out_of_memory
from ray_torchsource._core.hangs import named_if_stuck
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.importing import ARRAY_COLUMN, from_batch
from ray_torchsource._ray.compat import chain_members
from ray_torchsource._ray.preprocess.builtin import is_built_into_ray, on_plain_values
from ray_torchsource._ray.preprocess.options import BatchSize, Concurrency, Resources

_HOOKS = {"pyarrow": "_transform_arrow", "numpy": "_transform_numpy", "pandas": "_transform_pandas"}
# The formats that have bare arrays, and have no categorical columns.
_ARRAY_FORMATS = ("numpy", "torch")


class StagedPreprocessor(RayPreprocessor):
    """What planning knows of our preprocessors, beyond Ray's."""

    transform_batch_size: BatchSize | None = None
    num_cpus: float | None = None
    num_gpus: float | None = None
    concurrency: Concurrency | None = None

    def _stage_resources(self) -> Resources:
        return Resources(num_cpus=self.num_cpus, num_gpus=self.num_gpus or None, concurrency=self.concurrency)

    def _stage_members(self) -> Sequence[RayPreprocessor] | None:
        """The members, if this is a chain."""
        return None

    def _stage_name(self) -> str:
        return type(self).__name__

    def _stage_needs_actor(self) -> bool:
        return False

    def _stage_function(self) -> tuple[str, Callable[[Any], Any]]:
        """The batch format, and the function that transforms such a batch."""
        return _hook(self)


@dataclass(frozen=True)
class Step:
    """One member, with the size and the resources that hold for it."""

    preprocessor: RayPreprocessor
    size: BatchSize | None = None
    resources: Resources = Resources()  # noqa: RUF009 (it is frozen)
    # The position, in the tree of chains, of the nearest preprocessor that asked for resources.
    owner: tuple[int, ...] | None = None
    is_chosen: bool = False  # Its size is the user's own for preprocessing, and no fallback.

    @property
    def name(self) -> str:
        member = self.preprocessor
        return member._stage_name() if isinstance(member, StagedPreprocessor) else type(member).__name__

    @property
    def needs_actor(self) -> bool:
        return isinstance(self.preprocessor, StagedPreprocessor) and self.preprocessor._stage_needs_actor()

    def start(self, argument: str, *, bare_arrays: bool = False) -> Callable[[pa.Table], pa.Table]:
        """The step as a function of tables.

        Args:
            argument: What the user lowers when memory runs out.
            bare_arrays: Whether the caller gave a bare array, so that the function gets and may return one.
        """
        member = self.preprocessor
        batch_format, function = (
            member._stage_function() if isinstance(member, StagedPreprocessor) else _hook(member)
        )

        @named_if_stuck(lambda names: f"The preprocessor {names['self'].name}, on one batch,")
        def transform(table: pa.Table) -> pa.Table:
            is_bare = bare_arrays and batch_format in _ARRAY_FORMATS and table.column_names == [ARRAY_COLUMN]
            try:
                batch = to_batch(table, batch_format)
                output = function(batch[ARRAY_COLUMN] if is_bare else batch)
                return self._to_table(output, table, batch_format, bare_arrays)
            except StopIteration as error:  # It would pass for the end of the batches.
                raise RuntimeError(f"The preprocessor {self.name} raised StopIteration.") from error
            except Exception as error:
                if is_out_of_memory(error):
                    raise MemoryError(
                        f"The preprocessing stage ran out of memory in {self.name}, on a batch of "
                        f"{table.num_rows} rows. Lower {argument}."
                    ) from error
                error.add_note(self._note(table, batch_format, is_bare))
                raise

        return on_plain_values(transform, member) if is_built_into_ray(member) else transform

    def _note(self, table: pa.Table, batch_format: str, is_bare: bool) -> str:
        """What an error says of the batch that the function got."""
        if is_bare:
            return (
                f"Raised by the preprocessor {self.name}, on a bare {batch_format} array of {table.num_rows} "
                f"rows. If it takes a dict of columns, pass one, such as {{{ARRAY_COLUMN!r}: array}}."
            )
        return (
            f"Raised by the preprocessor {self.name}, on a {batch_format} batch of "
            f"{table.num_rows} rows with the columns {table.column_names}."
        )

    def _to_table(self, batch: Any, like: pa.Table, batch_format: str, bare_arrays: bool) -> pa.Table:
        """What the function returned for the input `like`, as a table."""
        if bare_arrays and isinstance(batch, np.ndarray | torch.Tensor | list):
            batch = {ARRAY_COLUMN: batch}
        if not isinstance(batch, Mapping | pa.Table) and not hasattr(batch, "columns"):
            allowed = "a dict of columns, a DataFrame or an Arrow table"
            if bare_arrays:
                allowed = f"an array, {allowed}"
            raise TypeError(f"{self.name} must return {allowed}, but returned {type(batch).__name__}.")
        table = from_batch(batch, like, restores_categories=batch_format in _ARRAY_FORMATS)
        # pandas would cast a rewritten column back to the type that this metadata records.
        metadata = {key: value for key, value in (table.schema.metadata or {}).items() if key != b"pandas"}
        return table.replace_schema_metadata(metadata or None)


def check_preprocessor(preprocessor: object) -> None:
    if not isinstance(preprocessor, RayPreprocessor):
        hint = " To use a function or a class, wrap it in BatchMapper." if callable(preprocessor) else ""
        raise TypeError(f"Expected an instance of Preprocessor, but got {preprocessor!r}.{hint}")


def steps_of(preprocessor: RayPreprocessor) -> list[Step]:
    """The members in order, each with its own size and resources, or else its chain's."""
    check_preprocessor(preprocessor)
    return list(_flatten(Step(preprocessor), ()))


def _flatten(step: Step, position: tuple[int, ...]) -> Iterator[Step]:
    preprocessor, members = step.preprocessor, None
    if isinstance(preprocessor, StagedPreprocessor):
        members = preprocessor._stage_members()
        step = replace(step, size=preprocessor.transform_batch_size or step.size)
        if own := preprocessor._stage_resources():
            step = replace(step, resources=own.over(step.resources), owner=position)
    elif isinstance(preprocessor, RayChain):
        members = chain_members(preprocessor)
    if members is None:
        yield step
        return
    for index, member in enumerate(members):
        yield from _flatten(replace(step, preprocessor=member), (*position, index))


def _hook(preprocessor: RayPreprocessor) -> tuple[str, Callable[[Any], Any]]:
    cls = type(preprocessor)
    given = [
        name for name, hook in _HOOKS.items() if getattr(cls, hook) is not getattr(RayPreprocessor, hook)
    ]
    if not given:
        raise TypeError(f"{cls.__name__} must define one of {', '.join(_HOOKS.values())}.")
    preferred = cls.preferred_batch_format()
    preferred = "pyarrow" if preferred == "arrow" else preferred
    batch_format = next((name for name in given if name == preferred), given[0])
    return batch_format, getattr(preprocessor, _HOOKS[batch_format])
