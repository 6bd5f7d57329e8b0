"""Settles each step's batch size, groups the steps into Ray stages, and runs them."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy
from ray.data.preprocessor import Preprocessor as RayPreprocessor
from ray.data.preprocessor import PreprocessorNotFittedException

from ray_torchsource import _blocks, _ray_compat
from ray_torchsource.preprocess.options import DEFAULT_BATCH_SIZE, BatchSize, Resources, checked_size
from ray_torchsource.preprocess.steps import Step, steps_of

if TYPE_CHECKING:
    from ray_torchsource.monitor.totals import Reporter

logger = logging.getLogger(__name__)

# A block's output is held until it is this large, so a step that inflates its rows stays bounded.
_OUTPUT_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Stage:
    """Neighbouring steps that share one Ray stage. `argument` names the caller's batch size."""

    steps: tuple[Step, ...]
    argument: str

    @property
    def standalone(self) -> bool:
        """Whether it has resources or concurrency of its own, so cannot run inside another stage."""
        return bool(self._resources)

    @property
    def actor_cpus(self) -> float:
        """The CPUs that its actors hold at the least; 0 for tasks."""
        return self._least_actors() * self._cpus if self._on_actors else 0

    def start(self) -> Callable[[pa.Table], Iterator[pa.Table]]:
        """Builds the classes, and returns the function from a block to its transformed batches."""
        started = [(step.start(self.argument), step.size) for step in self.steps]

        def run(block: pa.Table) -> Iterator[pa.Table]:
            tables: Iterator[pa.Table] = iter([block])
            for transform, size in started:
                tables = map(transform, _batches(tables, size))
            return tables

        return run

    def apply(self, ds: Dataset, *, reporter: Reporter | None = None) -> Dataset:
        """Adds the stage to `ds`, lazily."""
        _ray_compat.watch_passes(ds.context)
        resources = self._resources
        options: dict[str, Any] = {"batch_format": "pyarrow", "memory": resources.memory}
        if not self._on_actors:

            def run(block: pa.Table) -> Iterator[pa.Table]:
                with _ray_compat.errors_kept():  # Around the start too, which a retry runs again.
                    worker = _Worker(self, reporter)
                yield from worker(block)

            run.__name__ = self._name
            compute = TaskPoolStrategy(size=self._bounds[1])
            return ds.map_batches(run, compute=compute, num_cpus=resources.num_cpus, **options)

        self._log_shortage()
        sizes = [step.size for step in self.steps if isinstance(step.size, int)]
        # The public map_batches refuses a GPU stage that takes whole blocks.
        return ds.map_batches_internal(
            type(self._name, (_Worker,), {}),
            fn_constructor_args=(self, reporter),
            batch_size=max(sizes) if resources.num_gpus and len(sizes) == len(self.steps) else None,
            compute=ActorPoolStrategy(min_size=self._least_actors(), max_size=self._bounds[1]),
            num_cpus=self._cpus,
            num_gpus=resources.num_gpus,
            **options,
        )

    @property
    def _name(self) -> str:
        # When Ray kills a worker for its memory, this name is all that the error can say.
        sizes = "/".join(dict.fromkeys(str(step.size) for step in self.steps))
        return f"{'+'.join(step.name for step in self.steps)}, {self.argument}={sizes}"

    @property
    def _resources(self) -> Resources:
        return self.steps[0].resources

    @property
    def _on_actors(self) -> bool:
        # Ray ends a worker after each task that used a GPU, so GPU stages keep actors.
        return bool(self._resources.num_gpus) or any(step.needs_actor for step in self.steps)

    @property
    def _cpus(self) -> float:
        if self._resources.num_cpus is not None:
            return self._resources.num_cpus
        return 0 if self._resources.num_gpus else 1

    @property
    def _bounds(self) -> tuple[int, int | None]:
        concurrency = self._resources.concurrency
        return concurrency if isinstance(concurrency, tuple) else (concurrency or 1, concurrency)

    def _least_actors(self) -> int:
        # Actors that hold every CPU would wait for ever for the tasks that feed them.
        least = self._bounds[0]
        if least > 1 and self._cpus:
            return max(1, min(least, int((ray.cluster_resources().get("CPU", 0) - 1) / self._cpus)))
        return least

    def _log_shortage(self) -> None:
        asked, least = self._bounds[0], self._least_actors()
        if least < asked:
            logger.warning(
                "%s starts %d actors, not %d, to leave a CPU for its input.", self._name, least, asked
            )
        needed = least * (self._resources.num_gpus or 0)
        if needed and needed > (present := ray.cluster_resources().get("GPU", 0)):
            logger.warning(
                "%s needs %g GPUs and the cluster has %g, so it will wait. Add GPUs or lower num_gpus.",
                self._name,
                needed,
                present,
            )


class _Worker:
    """Ray's view of a stage: a whole block in, and one block out unless that is very large."""

    def __init__(self, stage: Stage, reporter: Reporter | None) -> None:
        self._run = stage.start()
        self._reporter = reporter

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        seconds, since = 0.0, time.perf_counter()
        with _ray_compat.errors_kept():
            for table in _joined(self._run(_blocks.as_table(block))):
                seconds += time.perf_counter() - since
                yield table
                since = time.perf_counter()
        if self._reporter is not None:
            self._reporter.send(0, {"preprocessing": seconds})
            self._reporter.flush()


def _batches(tables: Iterable[pa.Table], size: BatchSize | None) -> Iterator[pa.Table]:
    filled = (table for table in tables if table.num_rows)
    if isinstance(size, int):
        yield from _blocks.rebatch(filled, size)
    elif whole := list(filled):
        yield _blocks.concat(whole)


def _joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    # Ray replays a failed task and expects the same blocks, so cut by bytes, never by time.
    held, nbytes = [], 0
    for table in tables:
        if not table.num_rows:
            continue
        held.append(table)
        nbytes += table.nbytes
        if nbytes >= _OUTPUT_BYTES:
            yield _blocks.concat(held)
            held, nbytes = [], 0
    if held:
        yield _blocks.concat(held)


def plan_stages(
    preprocessor: RayPreprocessor | None,
    *,
    caller_size: BatchSize | None = None,
    fallback_size: BatchSize | None = None,
    warn: bool = False,
    argument: str = "preprocess_batch_size",
    resources: Resources | None = None,
) -> list[Stage]:
    """The stages of a fitted preprocessor.

    A step's size is the first of: `caller_size`, its own or its chain's, `fallback_size`, the default.
    `argument` is the user's name for `caller_size`, and `resources` win over the steps' own.
    """
    caller_size = checked_size(argument, caller_size)
    steps = [] if preprocessor is None else steps_of(preprocessor)
    for step in steps:
        if step.preprocessor.fit_status() not in ("FITTED", "NOT_FITTABLE"):
            raise PreprocessorNotFittedException(
                f"The preprocessor {step.name} has not been fitted. Call fit(dataset) on it first, "
                "or pass it to TorchTrainer, which fits it."
            )
    if warn and not (caller_size or fallback_size):
        warn_of_default_size(steps, argument)
    if resources:
        steps = [replace(step, resources=resources.over(step.resources)) for step in steps]
    return _grouped(steps, caller_size, fallback_size, argument)


def warn_of_default_size(steps: Sequence[Step], argument: str) -> None:
    if unsized := [step.name for step in steps if step.size is None]:
        warnings.warn(
            f"No batch size is set for {', '.join(unsized)}, so preprocessing takes {DEFAULT_BATCH_SIZE} "
            f"rows at a time. Pass {argument}, or call set_transform_batch_size() on the preprocessor.",
            stacklevel=4,
        )


def fit_steps(
    preprocessor: RayPreprocessor, ds: Dataset, caller_size: BatchSize | None, argument: str
) -> None:
    """Fits each step on the output of those before it."""
    steps = steps_of(preprocessor)
    for index, step in enumerate(steps):
        if step.preprocessor.fit_status() != "NOT_FITTABLE":
            step.preprocessor.fit(apply_stages(_grouped(steps[:index], caller_size, None, argument), ds))


def apply_stages(stages: Iterable[Stage], ds: Dataset) -> Dataset:
    for stage in stages:
        ds = stage.apply(ds)
    return ds


def _grouped(
    steps: Sequence[Step], caller_size: BatchSize | None, fallback_size: BatchSize | None, argument: str
) -> list[Stage]:
    sized = [replace(s, size=caller_size or s.size or fallback_size or DEFAULT_BATCH_SIZE) for s in steps]
    return [Stage(tuple(group), argument) for _, group in groupby(sized, key=lambda step: step.owner)]
