"""`map_batches` with a model, in tasks or on a pool of actors. `BatchPredictor` and whole jobs use it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import ray
import ray.data

from ray_torchsource._core.checks import amount, whole_number
from ray_torchsource._ray import compat
from ray_torchsource._ray.monitor.totals import Reporter
from ray_torchsource._ray.pools import Pool, check_possible, current_cluster, size_pool
from ray_torchsource._ray.predict.model_thread import LoadedModel
from ray_torchsource._ray.predict.workers import ModelStage, Predict, score_in_task
from ray_torchsource._ray.session import ensure_ray

_ACTOR_OPTIONS = {"max_restarts", "max_task_retries", "max_concurrency", "max_pending_calls", "lifetime"}


def asked_pool(least: Any, most: Any, cpus: Any, gpus: Any) -> Pool:
    """The pool that the user's arguments ask for. Each may be None."""
    least = 1 if least is None else whole_number("min_scoring_workers", least)
    if most is not None and whole_number("max_scoring_workers", most) < least:
        raise ValueError(f"max_scoring_workers={most} is below min_scoring_workers={least}.")
    gpus = _amount("num_gpus_per_worker", gpus, default=0)
    cpus = _amount("num_cpus_per_worker", cpus, default=0 if gpus else 1)
    return Pool(least, None if most is None else int(most), cpus, gpus)


def gpu_actors(pool: Pool) -> int:
    """How many of a GPU pool's actors the cluster has room for now. At least one."""
    fitting = int(ray.cluster_resources().get("GPU", 0) / pool.gpus)
    return max(1, min(fitting, pool.most or fitting))


def _amount(argument: str, value: Any, *, default: float) -> float:
    given = amount(argument, default if value is None else value) or 0.0
    if given > 1 and not given.is_integer():
        raise ValueError(f"{argument} must be from 0 to 1, or a whole number, but got {value!r}.")
    return int(given) if given.is_integer() else given


def map_with_model(
    data: ray.data.Dataset,
    build: Callable[[], LoadedModel],
    name: str,
    pool: Pool,
    options: dict[str, Any],
    *,
    on_actors: bool,
    reporter: Reporter | None = None,
    enough: compat.Enough | None = None,
) -> ray.data.Dataset:
    """Adds a stage whose workers each call `build` once, and then its result on each block.

    Args:
        data: The blocks.
        build: Loads the model.
        name, reporter: As for `ModelStage`.
        pool: The workers that the user has asked for.
        options: More arguments of `map_batches`, among them `batch_size`.
        on_actors: Use actors, even where the pool and the options would allow tasks.
        enough: For actors and a `batch_size`, when to stop joining small blocks.
    """
    ensure_ray()
    stage = ModelStage(ray.put(build), name, pool.cpus, reporter)
    if on_actors or pool.gpus or not pool.cpus or options.keys() & _ACTOR_OPTIONS:
        return _on_actors(data, stage, pool, options, enough)
    check_possible(pool, current_cluster(settled=False), {})

    def run(block: pa.Table) -> Iterator[pa.Table]:
        yield from score_in_task(stage, block)

    run.__name__ = name
    compat.may_enlarge_rows(run)
    compute = ray.data.TaskPoolStrategy(size=pool.most)
    return compat.map_tables(data, run, compute=compute, num_cpus=pool.cpus, **options)


def _on_actors(
    data: ray.data.Dataset,
    stage: ModelStage,
    asked: Pool,
    options: dict[str, Any],
    enough: compat.Enough | None,
) -> ray.data.Dataset:
    cluster = current_cluster()
    if asked.most is not None and asked.most * asked.cpus < cluster.total("CPU"):
        # A read that fused with so few actors would leave CPUs idle. Unlike resources keep them apart.
        options.setdefault("memory", 1)

    actor_class = type(stage.name, (Predict,), {})
    if enough is not None:
        compat.join_blocks_until(actor_class, enough)
    has_users_threads = "max_concurrency" in options
    overlaps = asked.gpus > 0 and not has_users_threads
    if overlaps:
        compat.mark_as_gpu_stage(actor_class)
        options["max_concurrency"] = compat.CALLS_PER_GPU_ACTOR

    def score_on(pool: Pool) -> ray.data.Dataset:
        return compat.map_tables(
            data,
            actor_class,
            fn_constructor_args=(stage, overlaps),
            compute=_strategy(pool, has_users_threads),
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
            **options,
        )

    return score_on(size_pool(asked, cluster, _room(score_on(asked))))


def _strategy(pool: Pool, has_users_threads: bool) -> ray.data.ActorPoolStrategy:
    return ray.data.ActorPoolStrategy(
        min_size=pool.least,
        max_size=pool.most,
        initial_size=max(pool.first, pool.least),
        # A GPU actor has its own thread for the model. For any other, this only keeps Ray from moving the
        # model off the main thread, whose heap is the one that `keep_freed_memory` tunes.
        enable_true_multi_threading=not has_users_threads,
    )


def _room(scores: ray.data.Dataset) -> Mapping[str, float]:
    """What the stages around the scoring actors need at the least."""
    held, per_task = compat.upstream_needs(scores)
    if scores.context.checkpoint_config is not None:
        # Progress is saved only by a write that can run, and a resumed job adds an actor after the read.
        held["CPU"] += 1
        per_task["CPU"] = max(per_task["CPU"], 1)
    return {name: held[name] + per_task[name] for name in ("CPU", "GPU")}
