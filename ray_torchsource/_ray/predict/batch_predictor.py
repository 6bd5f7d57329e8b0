"""Scoring a Ray dataset, in tasks or on a pool of actors."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import ray.data
from ray.data.preprocessor import Preprocessor
from ray.train import Checkpoint

from ray_torchsource._core.checks import column_list, whole_number
from ray_torchsource._ray.checkpoint.torch_checkpoint import TorchCheckpoint
from ray_torchsource._ray.monitor.monitor import Monitor
from ray_torchsource._ray.pools import Pool
from ray_torchsource._ray.predict import arguments
from ray_torchsource._ray.predict.blocks import PredictorRecipe, Scoring
from ray_torchsource._ray.predict.calls import ON_GPU, BatchLimit, GpuCalls, on_cpus
from ray_torchsource._ray.predict.mapping import asked_pool, gpu_actors, map_with_model
from ray_torchsource._ray.predict.predictor import FunctionPredictor, Predictor
from ray_torchsource._ray.predict.torch_predictor import TorchPredictor, as_torch_checkpoint
from ray_torchsource._ray.preprocess.options import DEFAULT_BATCH_SIZE, BatchSize
from ray_torchsource._ray.preprocess.stages import Stage, plan_stages, rows_to_join

logger = logging.getLogger(__name__)

_SMALL_MODEL_BYTES = 128 * 2**20
_FROM_CHECKPOINT: Any = object()


class BatchPredictor:
    """Scores a Ray dataset. Each worker builds its predictor once.

    Args:
        checkpoint: The model and its preprocessor.
        predictor_cls: A subclass of `Predictor`.
        **predictor_kwargs: For `predictor_cls.from_checkpoint`, such as `model`, `collate_fn` or `autocast`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint | None,
        predictor_cls: type[Predictor] = TorchPredictor,
        **predictor_kwargs: Any,
    ) -> None:
        arguments.check_predictor(predictor_cls, predictor_kwargs)
        is_torch = issubclass(predictor_cls, TorchPredictor)
        self._checkpoint = as_torch_checkpoint(checkpoint) if is_torch else checkpoint
        self._predictor_cls = predictor_cls
        self._predictor_kwargs = predictor_kwargs
        self._preprocessor = _FROM_CHECKPOINT

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint | None,
        predictor_cls: type[Predictor] = TorchPredictor,
        **predictor_kwargs: Any,
    ) -> "BatchPredictor":
        """The constructor, under Ray AIR's name.

        Args:
            checkpoint, predictor_cls, **predictor_kwargs: As for `BatchPredictor`.
        """
        return cls(checkpoint, predictor_cls, **predictor_kwargs)

    @classmethod
    def from_pandas_udf(cls, pandas_udf: Callable[..., Any]) -> "BatchPredictor":
        """Scores with a plain function.

        Args:
            pandas_udf: From a DataFrame of features to a DataFrame of outputs.
        """
        if not callable(pandas_udf):
            raise TypeError(f"from_pandas_udf takes a function of a DataFrame, but got {pandas_udf!r}.")
        return cls(None, FunctionPredictor, pandas_udf=pandas_udf)

    def __repr__(self) -> str:
        return f"BatchPredictor({self._checkpoint!r}, {self._predictor_cls.__name__})"

    def get_preprocessor(self) -> Preprocessor | None:
        if self._preprocessor is not _FROM_CHECKPOINT:
            return self._preprocessor
        return getattr(self._checkpoint, "get_preprocessor", lambda: None)()

    def set_preprocessor(self, preprocessor: Preprocessor | None) -> None:
        """Replaces the checkpoint's preprocessor. The checkpoint stays as it is.

        Args:
            preprocessor: One of ours or of Ray's, or None for none.
        """
        self._preprocessor = preprocessor

    def predict(
        self,
        data: ray.data.Dataset,
        *,
        feature_columns: Sequence[str] | None = None,
        keep_columns: Sequence[str] | None = None,
        batch_size: int | None = None,
        preprocess_batch_size: BatchSize | None = None,
        min_scoring_workers: int | None = None,
        max_scoring_workers: int | None = None,
        num_cpus_per_worker: float | None = None,
        num_gpus_per_worker: float | None = None,
        separate_gpu_stage: bool = True,
        ray_remote_args: Mapping[str, Any] | None = None,
        monitor: Monitor | None = None,
        **predict_kwargs: Any,
    ) -> ray.data.Dataset:
        """Returns a lazy dataset of the model's outputs and `keep_columns`.

        Args:
            data: A Ray dataset.
            feature_columns: The model's inputs, after preprocessing. All by default.
            keep_columns: Columns to copy into the result.
            batch_size: The most rows in one call of the model. By default 256, within 64 MiB on GPUs,
                and within 1.5 MiB for each of a worker's CPUs for a PyTorch model.
            preprocess_batch_size: The most rows in one call of the preprocessor, or "block".
            min_scoring_workers: Score on a pool of at least this many actors, not in tasks.
            max_scoring_workers: The most workers.
            num_cpus_per_worker: 1 by default, or 0 with GPUs.
            num_gpus_per_worker: A fraction shares one.
            separate_gpu_stage: With GPUs, whether preprocessing is a stage of its own.
            ray_remote_args: More of Ray's options, such as `memory`.
            monitor: Collects the rows and the time per phase.
            **predict_kwargs: For the predictor's `predict`, such as `dtype`.
        """
        if not isinstance(data, ray.data.Dataset):
            raise TypeError(
                f"data must be a ray.data.Dataset, but got a {type(data).__name__}. "
                "Use from_torch(data) for a PyTorch dataset, or TorchPredictor for one batch."
            )
        if monitor is not None and not isinstance(monitor, Monitor):
            raise TypeError(f"monitor must be a Monitor, but got {monitor!r}.")
        arguments.check_predict_kwargs(self._predictor_cls, predict_kwargs)
        pool = asked_pool(min_scoring_workers, max_scoring_workers, num_cpus_per_worker, num_gpus_per_worker)
        scoring = Scoring(
            batch_size=DEFAULT_BATCH_SIZE if batch_size is None else whole_number("batch_size", batch_size),
            feature_columns=column_list("feature_columns", feature_columns),
            keep_columns=column_list("keep_columns", keep_columns) or (),
            predict_kwargs=predict_kwargs,
            limit=self._default_limit(pool) if batch_size is None else None,
        )
        if scoring.feature_columns == ():
            raise ValueError("feature_columns is empty. Name a column, or leave it out to use them all.")
        plan = partial(plan_stages, caller_size=preprocess_batch_size, fallback_size=batch_size)
        stages = plan(self.get_preprocessor(), warn=True)
        # Any other predictor may set a preprocessor of its own, which adds columns.
        is_plain = arguments.builds_plainly(self._predictor_cls)
        if is_plain and not stages and (schema := data.schema(fetch_if_missing=False)) and schema.names:
            scoring.check_columns(schema.names)

        reporter = None if monitor is None else monitor._reporter("predict")
        apart = len(stages) if pool.gpus and separate_gpu_stage else _count_apart(stages)
        for stage in stages[:apart]:
            data = stage.apply(data, reporter=reporter)
        scoring = replace(scoring, stages=stages[apart:])
        plan_own = plan if self._preprocessor is _FROM_CHECKPOINT else None
        parts = self._predictor_parts(use_gpu=pool.gpus > 0)
        recipe = PredictorRecipe(*parts, scoring, plan_own, apart > 0)
        options = _without_resources(ray_remote_args or {})
        # Whole blocks let a read fuse with the scoring. With a number, Ray joins blocks to reach it.
        options["batch_size"] = rows_to_join(data, scoring.stages)
        enough = None
        if calls := _gpu_calls(scoring, pool):
            data = calls.cut(data)
            options["batch_size"] = calls.most_rows
            enough = calls.enough
        # Any worker may take a task, and then holds the model for a while.
        is_bounded_for_memory = pool.most is not None and not _is_small(parts[0], parts[1])
        on_actors = min_scoring_workers is not None or is_bounded_for_memory
        return map_with_model(
            data,
            recipe.build,
            _stage_name(scoring),
            pool,
            options,
            on_actors=on_actors,
            reporter=reporter,
            enough=enough,
        )

    def _default_limit(self, pool: Pool) -> BatchLimit | None:
        if pool.gpus:
            return ON_GPU
        return on_cpus(pool.cpus) if issubclass(self._predictor_cls, TorchPredictor) else None

    def _predictor_parts(self, *, use_gpu: bool) -> tuple[type[Predictor], Any, dict[str, Any]]:
        """What a worker on any node needs to build the predictor."""
        kwargs = dict(self._predictor_kwargs)
        if use_gpu and "use_gpu" in inspect.signature(self._predictor_cls.from_checkpoint).parameters:
            kwargs.setdefault("use_gpu", True)
        checkpoint = self._checkpoint
        if isinstance(checkpoint, TorchCheckpoint):
            checkpoint._check_trust(model=issubclass(self._predictor_cls, TorchPredictor), preprocessor=False)
            checkpoint = checkpoint._portable(with_preprocessor=self._preprocessor is _FROM_CHECKPOINT)
        return self._predictor_cls, checkpoint, kwargs


def _is_small(predictor_cls: type[Predictor], checkpoint: Any) -> bool:
    if not (issubclass(predictor_cls, TorchPredictor) and arguments.builds_plainly(predictor_cls)):
        return predictor_cls is FunctionPredictor
    return checkpoint._weights_bytes() <= _SMALL_MODEL_BYTES


def _count_apart(stages: Sequence[Stage]) -> int:
    """Only what follows the last stage with resources of its own can run in the scoring workers."""
    return max((number + 1 for number, stage in enumerate(stages) if stage.standalone), default=0)


def _stage_name(scoring: Scoring) -> str:
    """When Ray kills a worker for its memory, this name is all that its error can say."""
    sizes = "/".join(dict.fromkeys(str(step.size) for stage in scoring.stages for step in stage.steps))
    return f"Predict, batch_size={scoring.batch_size}" + (f", preprocess_batch_size={sizes}" if sizes else "")


def _gpu_calls(scoring: Scoring, pool: Pool) -> GpuCalls | None:
    """None where the workers take the blocks as they are."""
    steps = [step for stage in scoring.stages for step in stage.steps]
    if not pool.gpus or any(step.size == "block" for step in steps):
        return None
    chosen = [step.size for step in steps if step.is_chosen and isinstance(step.size, int)]
    batches = -(-max(chosen, default=1) // scoring.batch_size)
    is_chosen = bool(chosen) or scoring.limit is None
    return GpuCalls(batches * scoring.batch_size, is_chosen, gpu_actors(pool))


def _without_resources(remote_args: Mapping[str, Any]) -> dict[str, Any]:
    for name in {"num_cpus", "num_gpus"} & remote_args.keys():
        logger.warning("ray_remote_args[%r] is ignored. Pass %s_per_worker instead.", name, name)
    return {name: value for name, value in remote_args.items() if name not in ("num_cpus", "num_gpus")}
