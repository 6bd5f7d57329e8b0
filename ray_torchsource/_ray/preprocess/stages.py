"""Settles each step's batch size, groups the steps into Ray stages, and runs them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import pyarrow as pa
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy
from ray.data.preprocessor import Preprocessor as RayPreprocessor
from ray.data.preprocessor import PreprocessorNotFittedException

from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._ray import compat
from ray_torchsource._ray.blocks.joining import concat, rebatch
from ray_torchsource._ray.blocks.ray_types import as_table
from ray_torchsource._ray.monitor.totals import Reporter
from ray_torchsource._ray.pools import Pool, fit_beside_its_input
from ray_torchsource._ray.preprocess.options import DEFAULT_BATCH_SIZE, BatchSize, Resources, checked_size
from ray_torchsource._ray.preprocess.steps import Step, steps_of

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
    def pool(self) -> Pool | None:
        """The actors that it asks for, or None if it runs in tasks."""
        cpus, gpus = self._resources.num_cpus, self._resources.num_gpus or 0
        # Ray ends a worker after each task that used a GPU, so GPU stages keep actors.
        if not (gpus or any(step.needs_actor for step in self.steps)):
            return None
        return Pool(*self._bounds, (0 if gpus else 1) if cpus is None else cpus, gpus)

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
        compat.watch_passes(ds.context)
        resources = self._resources
        if self.pool is None:

            def run(block: pa.Table) -> Iterator[pa.Table]:
                with compat.errors_kept():  # Around the start too, which a retry runs again.
                    worker = _Worker(self, reporter)
                yield from worker(block)

            run.__name__ = self._name
            compute = TaskPoolStrategy(size=self._bounds[1])
            return compat.map_tables(
                ds,
                run,
                batch_size=None,
                compute=compute,
                num_cpus=resources.num_cpus,
                memory=resources.memory,
            )

        sizes = [step.size for step in self.steps if isinstance(step.size, int)]
        pool = fit_beside_its_input(self.pool, self._name)
        return compat.map_tables(
            ds,
            type(self._name, (_Worker,), {}),
            fn_constructor_args=(self, reporter),
            batch_size=max(sizes) if pool.gpus and len(sizes) == len(self.steps) else None,
            compute=ActorPoolStrategy(min_size=pool.least, max_size=pool.most),
            num_cpus=pool.cpus,
            num_gpus=resources.num_gpus,
            memory=resources.memory,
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


class _Worker:
    """Ray's view of a stage: a whole block in, and one block out unless that is very large."""

    def __init__(self, stage: Stage, reporter: Reporter | None) -> None:
        self._run = stage.start()
        self._reporter = reporter

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        watch = Stopwatch()
        with compat.errors_kept():
            yield from watch.timed("preprocessing", _joined(self._run(as_table(block))))
        if self._reporter is not None:
            self._reporter.send(0, watch.seconds)
            self._reporter.flush()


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
    sized = [replace(s, size=caller_size or s.size or fallback_size or DEFAULT_BATCH_SIZE) for s in steps]
    return [Stage(tuple(group), argument) for _, group in groupby(sized, key=lambda step: step.owner)]
