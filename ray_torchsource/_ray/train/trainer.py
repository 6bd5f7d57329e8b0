"""Ray Train's trainer, with a preprocessor that is fitted once and kept in every checkpoint."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import ray
from ray.data import Dataset, ExecutionOptions
from ray.data.preprocessor import Preprocessor
from ray.train import Checkpoint, DataConfig, Result, RunConfig, ScalingConfig, UserCallback
from ray.train.torch import TorchTrainer as RayTorchTrainer

from ray_torchsource._ray import compat
from ray_torchsource._ray.checkpoint.files import Folder
from ray_torchsource._ray.checkpoint.layout import add_preprocessor
from ray_torchsource._ray.checkpoint.preprocessors import StoredPreprocessor
from ray_torchsource._ray.checkpoint.torch_checkpoint import TorchCheckpoint
from ray_torchsource._ray.preprocess.stages import apply_stages, fit_steps, plan_stages, warn_of_default_size
from ray_torchsource._ray.preprocess.steps import check_preprocessor, steps_of
from ray_torchsource._ray.session import ensure_ray
from ray_torchsource._ray.train.config import DatasetConfig, resolve, window_bytes
from ray_torchsource._ray.train.course import plan_course
from ray_torchsource._ray.train.resuming import Resumption

logger = logging.getLogger(__name__)

_SIZE_ARGUMENT = "DatasetConfig.transform_batch_size"


class TorchTrainer(RayTorchTrainer):
    """Trains on preprocessed datasets, and keeps the fitted preprocessor in the run's checkpoints.

    Args:
        train_loop_per_worker: The function that each worker runs.
        datasets: Ray datasets by name, as `ray.train.get_dataset_shard(name)` will give them.
        preprocessor: Fitted in place by `fit()`, unless it is fitted already.
        dataset_config: A `DatasetConfig` by name. "*" serves those not named, except "train". Or
            Ray's own `DataConfig`.
        **ray_trainer_args: As for `ray.train.torch.TorchTrainer`.
    """

    scaling_config: ScalingConfig

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        datasets: Mapping[str, Dataset] | None = None,
        preprocessor: Preprocessor | None = None,
        dataset_config: Mapping[str, DatasetConfig] | DataConfig | None = None,
        **ray_trainer_args: Any,
    ) -> None:
        self._sources = _checked_datasets({} if datasets is None else datasets)
        rays_config = copy.copy(dataset_config) if isinstance(dataset_config, DataConfig) else None
        if rays_config is not None:
            split = compat.datasets_to_split(rays_config, self._sources)
            left_to_ray = compat.checkpointed_by_ray(rays_config)
            dataset_config = {
                name: DatasetConfig(split=name in split, skip_seen_rows=name not in left_to_ray)
                for name in self._sources
            }
        self._configs = resolve(dataset_config or {}, self._sources)
        self.preprocessor = preprocessor
        if preprocessor is not None:
            check_preprocessor(preprocessor)
            _check_fitting(preprocessor, self._configs)
        self._keeper = _KeepPreprocessor()
        run_config = copy.copy(ray_trainer_args.pop("run_config", None) or RunConfig())
        # Ours goes first, so that the user's callbacks see complete checkpoints.
        run_config.callbacks = [self._keeper, *(run_config.callbacks or [])]
        options = {name: _execution_options(ds, self._configs[name]) for name, ds in self._sources.items()}
        split = [name for name, config in self._configs.items() if config.split]
        data_config = rays_config or DataConfig(datasets_to_split=split, execution_options=options)
        compat.default_execution_options(data_config, options)
        is_dealt_by_user = getattr(data_config.configure, "__func__", None) is not DataConfig.configure
        courses = {
            name: plan_course(ds, self._configs[name], is_dealt_by_user=is_dealt_by_user)
            for name, ds in self._sources.items()
        }
        self._resumption = Resumption(courses, has_preprocessor=preprocessor is not None)
        data_config.configure = self._resumption.before(copy.copy(data_config).configure)
        super().__init__(
            self._resumption.around(train_loop_per_worker),
            datasets=self._sources,
            dataset_config=data_config,
            run_config=run_config,
            **ray_trainer_args,
        )

    def __repr__(self) -> str:
        return f"TorchTrainer(datasets={list(self._sources)}, preprocessor={self.preprocessor!r})"

    def fit(self) -> Result:
        """Fits the preprocessor, then trains. The result's checkpoints are `TorchCheckpoint`s."""
        ensure_ray()
        if self.preprocessor is not None:
            self._fit_preprocessor(self.preprocessor)
            self._keeper.preprocessor = StoredPreprocessor.of(self.preprocessor)
        self.datasets = {name: self._prepared(ds, self._configs[name]) for name, ds in self._sources.items()}
        for ds in self.datasets.values():
            compat.forget_passes(ds.context)  # Fitting, or a look at the data, is no epoch of the run.
        self._leave_room_for_reading()
        self._log_plan()
        try:
            result = super().fit()
        finally:
            self._resumption.forget()
        result.checkpoint = result.checkpoint and _as_ours(result.checkpoint)
        result.best_checkpoints = [(_as_ours(c), metrics) for c, metrics in result.best_checkpoints or []]
        return result

    def _fit_preprocessor(self, preprocessor: Preprocessor) -> None:
        if any(config.transform and config.transform_batch_size is None for config in self._configs.values()):
            warn_of_default_size(steps_of(preprocessor), _SIZE_ARGUMENT)
        for name, config in self._configs.items():
            if config.fit and _needs_fitting(preprocessor):
                fit_steps(preprocessor, self._sources[name], config.transform_batch_size, _SIZE_ARGUMENT)

    def _prepared(self, ds: Dataset, config: DatasetConfig) -> Dataset:
        # Ray Train writes each dataset's options into its context, which related datasets share.
        ds = compat.with_own_context(ds)
        preprocessor = self.preprocessor if config.transform else None
        stages = plan_stages(preprocessor, caller_size=config.transform_batch_size, argument=_SIZE_ARGUMENT)
        if not config.use_stream_api:
            return _shuffled(apply_stages(stages, ds).materialize(), config)
        # A shuffle waits for all of its input, so it goes first and the preprocessing still streams.
        return apply_stages(stages, _shuffled(ds, config))

    def _log_plan(self) -> None:
        split = [name for name, config in self._configs.items() if config.split]
        if split and self.scaling_config.num_workers != 1:
            logger.info(
                "Each worker gets an equal share of %s, which can drop fewer rows than there are workers.",
                ", ".join(map(repr, split)),
            )

    def _leave_room_for_reading(self) -> None:
        """Workers that reserve every CPU would wait for ever for the tasks that feed them."""
        configs, scaling = self._configs.values(), self.scaling_config
        held, present = scaling.total_resources.get("CPU", 0), ray.cluster_resources().get("CPU", 0)
        has_tasks = any(config.use_stream_api or config.global_shuffle for config in configs)
        if not has_tasks or not present - 1 < held <= present:
            return
        if present < 2:
            raise ValueError(
                "The cluster has one CPU, which cannot both train and read. Start Ray with num_cpus=2, or "
                "pass DatasetConfig(use_stream_api=False) for each dataset."
            )
        resources = dict(scaling.resources_per_worker or {})
        half = resources.get("CPU", 1) / 2
        resources["CPU"] = half if half < 1 else int(half)
        self.scaling_config = replace(scaling, resources_per_worker=resources)
        logger.info("Each worker reserves %g CPUs, which leaves some for reading.", resources["CPU"])


class _KeepPreprocessor(UserCallback):
    preprocessor: StoredPreprocessor | None = None

    def after_report(self, run_context: Any, metrics: Any, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None and self.preprocessor is not None:
            add_preprocessor(Folder.at(checkpoint.path, checkpoint.filesystem), self.preprocessor)


def _checked_datasets(datasets: Mapping[str, Dataset]) -> dict[str, Dataset]:
    if not isinstance(datasets, Mapping):
        raise TypeError(
            f"datasets must be a dict such as {{'train': ds}}, but got {type(datasets).__name__}."
        )
    for name, ds in datasets.items():
        if not isinstance(ds, Dataset):
            raise TypeError(
                f"datasets[{name!r}] must be a ray.data.Dataset, but got {type(ds).__name__}. "
                "from_torch() makes one from a PyTorch dataset or a function that returns one."
            )
    return dict(datasets)


def _needs_fitting(preprocessor: Preprocessor) -> bool:
    return preprocessor.fit_status() not in ("FITTED", "NOT_FITTABLE")


def _check_fitting(preprocessor: Preprocessor, configs: Mapping[str, DatasetConfig]) -> None:
    for name, config in configs.items():
        if config.fit and not config.transform:
            raise ValueError(f"The dataset {name!r} has fit on and transform off. Pass fit=False as well.")
    if _needs_fitting(preprocessor) and not any(config.fit for config in configs.values()):
        raise ValueError(
            f"The preprocessor has not been fitted, and none of the datasets {list(configs)} has fit on. "
            "Name one 'train', or give one DatasetConfig(fit=True)."
        )


def _execution_options(ds: Dataset, config: DatasetConfig) -> ExecutionOptions:
    # Ray Train would replace the dataset's own options, and with them preserve_order.
    options = copy.deepcopy(ds.context.execution_options)
    if (window := window_bytes(config)) is not None:
        options.resource_limits = options.resource_limits.copy(object_store_memory=window)
    return options


def _shuffled(ds: Dataset, config: DatasetConfig) -> Dataset:
    if config.global_shuffle:
        return ds.random_shuffle()
    return ds.randomize_block_order() if config.randomize_block_order else ds


def _as_ours(checkpoint: Checkpoint) -> TorchCheckpoint:
    return TorchCheckpoint(checkpoint.path, checkpoint.filesystem, trust=True)
