"""Settles each step's batch size, groups the steps into Ray stages, and runs them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any

import pyarrow as pa
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy
from ray.data.preprocessor import Preprocessor as RayPreprocessor
from ray.data.preprocessor import PreprocessorNotFittedException

from ray_torchsource._core.freshness import note_modules
from ray_torchsource._core.hangs import watch_for_hangs
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._ray import compat
from ray_torchsource._ray.attempts import Attempt
from ray_torchsource._ray.blocks.joining import concat, rebatch
from ray_torchsource._ray.monitor.totals import Reporter
from ray_torchsource._ray.pools import Names, Pool, current_cluster, size_pool
from ray_torchsource._ray.preprocess.builtin import is_built_into_ray
from ray_torchsource._ray.preprocess.options import DEFAULT_BATCH_SIZE, BatchSize, Resources, checked_size
from ray_torchsource._ray.preprocess.steps import Step, steps_of
from ray_torchsource._ray.preprocess.tracing import RowTracer
from ray_torchsource._ray.row_numbers import split_numbers
from ray_torchsource._ray.session import ensure_ray
from ray_torchsource._ray.worker import FreshCode

# A block's output is held until it is this large, so a step that inflates its rows stays bounded.
_OUTPUT_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Stage:
    """Neighbouring steps that share one Ray stage. `argument` names the caller's batch size."""

    steps: tuple[Step, ...]
    argument: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded_stage, (FreshCode(), self.steps, self.argument)

    @property
    def standalone(self) -> bool:
        """Whether it has resources or concurrency of its own, so cannot run inside another stage."""
        return bool(self._resources)

    @property
    def pool(self) -> Pool | None:
        """The actors that it asks for, or None if it runs in tasks."""
        cpus, gpus = self._resources.num_cpus, self._resources.num_gpus or 0
        # Ray ends a worker after each task that used a GPU, so GPU stages keep actors.
        if not (gpus or any(step.needs_actor for step in self.steps)):
            return None
        return Pool(*self._bounds, (0 if gpus else 1) if cpus is None else cpus, gpus)

    def start(self, *, bare_arrays: bool = False) -> Callable[[pa.Table], Iterator[pa.Table]]:
        """Builds the classes, and returns the function from a block to its transformed batches.

        `bare_arrays` is as for `Step.start`.
        """
        started = [(step.start(self.argument, bare_arrays=bare_arrays), step.size) for step in self.steps]

        def run(block: pa.Table) -> Iterator[pa.Table]:
            tables: Iterator[pa.Table] = iter([block])
            for transform, size in started:
                tables = map(transform, _batches(tables, size))
            return tables

        return run

    def apply(self, ds: Dataset, *, reporter: Reporter | None = None) -> Dataset:
        """Adds the stage to `ds`, lazily."""
        ensure_ray()
        resources = self._resources
        sizes = [step.size for step in self.steps if isinstance(step.size, int)]
        largest = max(sizes) if len(sizes) == len(self.steps) else None
        options: dict[str, Any] = {"batch_size": rows_to_join(ds, [self]), "memory": resources.memory}
        if self.pool is None:

            def run(block: pa.Table) -> Iterator[pa.Table]:
                yield from _Worker(self, reporter)(block)

            run.__name__ = self._name
            compute = TaskPoolStrategy(size=self._bounds[1])
            return compat.map_tables(ds, run, compute=compute, num_cpus=resources.num_cpus, **options)

        pool = size_pool(self.pool, current_cluster(settled=False), {"CPU": 1}, Names(self._name))
        return compat.map_tables(
            ds,
            type(self._name, (_Worker,), {}),
            fn_constructor_args=(self, reporter),
            compute=ActorPoolStrategy(min_size=pool.least, max_size=pool.most),
            num_cpus=pool.cpus,
            num_gpus=resources.num_gpus,
            **options | ({"batch_size": largest} if pool.gpus else {}),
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
    def _bounds(self) -> tuple[int, int | None]:
        concurrency = self._resources.concurrency
        return concurrency if isinstance(concurrency, tuple) else (concurrency or 1, concurrency)


def _loaded_stage(_: object, steps: tuple[Step, ...], argument: str) -> Stage:
    note_modules()
    return Stage(steps, argument)


def rows_to_join(ds: Dataset, stages: Sequence[Stage]) -> int | None:
    """The rows up to which Ray should join blocks, so that a size that the user chose is reached.

    Joining stops a read from fusing with the stage, so blocks that are large enough are taken whole.
    """
    steps = [step for stage in stages for step in stage.steps]
    chosen = [step.size for step in steps if step.is_chosen and isinstance(step.size, int)]
    if not chosen or any(step.size == "block" for step in steps) or compat.has_blocks_of(ds, max(chosen)):
        return None
    return max(chosen)


class _Worker:
    """Ray's view of a stage: a whole block in, and one block out unless that is very large."""

    def __init__(self, stage: Stage, reporter: Reporter | None) -> None:
        self._stage, self._reporter = stage, reporter
        self._run: Callable[[pa.Table], Iterator[pa.Table]] | None = None
        watch_for_hangs()

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        watch, name = Stopwatch(), self._stage._name
        with (
            compat.blaming_the_data(),
            Attempt.current().on_block(name, f"Lower {self._stage.argument}.") as draws,
        ):
            self._run = self._run or self._stage.start()
            tables = watch.timed("preprocessing", self._outputs(self._run, block))
            while True:
                with draws:
                    table = next(tables, None)
                if table is None:
                    break
                compat.count_output(table)
                yield table
        if self._reporter is not None:
            self._reporter.send(0, watch.seconds)
            self._reporter.flush()

    def _outputs(self, run: Callable[[pa.Table], Iterator[pa.Table]], block: pa.Table) -> Iterator[pa.Table]:
        numbers, block = split_numbers(block)
        tables = _joined(run(block))
        if numbers is None:
            return tables
        keeps_rows = all(is_built_into_ray(step.preprocessor) for step in self._stage.steps)
        tracer = RowTracer(block, numbers, keeps_rows=keeps_rows)
        return (tracer.numbered(table, is_last=table.nbytes < _OUTPUT_BYTES) for table in tables)


def _batches(tables: Iterable[pa.Table], size: BatchSize | None) -> Iterator[pa.Table]:
    filled = (table for table in tables if table.num_rows)
    if isinstance(size, int):
        yield from rebatch(filled, size)
    elif whole := list(filled):
        yield concat(whole)


def _joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    # Ray replays a failed task and expects the same blocks, so cut by bytes, never by time.
    held, nbytes = [], 0
    for table in tables:
        if not table.num_rows:
            continue
        held.append(table)
        nbytes += table.nbytes
        if nbytes >= _OUTPUT_BYTES:
            yield concat(held)
            held, nbytes = [], 0
    if held:
        yield concat(held)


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
    sized = [
        replace(
            s,
            size=caller_size or s.size or fallback_size or DEFAULT_BATCH_SIZE,
            is_chosen=bool(caller_size or s.size),
        )
        for s in steps
    ]
    return [Stage(tuple(group), argument) for _, group in groupby(sized, key=lambda step: step.owner)]


def start_all(stages: Sequence[Stage]) -> Callable[[pa.Table], Iterable[pa.Table]]:
    """Starts the stages in this process, and returns the function that puts a block through them all."""
    transforms = [stage.start() for stage in stages]

    def run(block: pa.Table) -> Iterable[pa.Table]:
        tables: Iterable[pa.Table] = [block]
        for transform in transforms:
            tables = chain.from_iterable(map(transform, tables))
        return tables

    return run
