"""Ray Train's data configuration and workers."""

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

from ray.data import DataContext, DataIterator, Dataset
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.operators.limit_operator import LimitOperator
from ray.data._internal.logical.operators import Project, Read

if TYPE_CHECKING:  # Reading and scoring do without Ray Train, which is slow to import.
    from ray.train import Checkpoint, DataConfig


def records_rows_seen(data: Any) -> bool:
    """Whether this is a DataIterator that Ray Train checkpoints, to resume in mid-epoch."""
    return getattr(data, "_checkpointer", None) is not None


def datasets_to_split(config: Any, names: Iterable[str]) -> list[str]:
    return [name for name in names if config._datasets_to_split == "all" or name in config._datasets_to_split]


def default_execution_options(config: Any, options: dict[str, Any]) -> None:
    """Gives Ray Train's `DataConfig` these options by dataset, unless its user gave some."""
    if getattr(config, "_user_execution_options", options) is None:
        config._user_execution_options = options


def checkpointed_by_ray(config: "DataConfig") -> Collection[str]:
    """The datasets for which the user has turned on the data checkpoints of Ray 2.61."""
    return getattr(config, "dataset_checkpoint_configs", {}).keys()


def stages_on_rows(data: Dataset) -> list[str]:
    """The names of the stages after a dataset's reads, but for those that only pick or compute columns."""
    stages = data._logical_plan.dag.post_order_iter()
    return [stage.name for stage in stages if not isinstance(stage, Read | Project)]


def forget_passes(context: DataContext) -> None:
    context._execution_idx = 0


def set_passes_done(context: DataContext, passes: int) -> None:
    """Unless Ray's own data checkpoint has said how many there were."""
    context._execution_idx = context._execution_idx or passes


def count_no_pass_for_schema(context: DataContext) -> None:
    """Ray finds a schema by a pass with a limit, which would use up an epoch. The dataset has no limit."""
    context.custom_execution_callback_classes = [*context.custom_execution_callback_classes, _UncountLimited]


class _UncountLimited(ExecutionCallback):
    def after_execution_succeeds(self, executor: Any) -> None:
        if any(isinstance(operator, LimitOperator) for operator in executor._topology):
            executor._data_context._execution_idx -= 1


def watch_train_worker(
    watched: Callable[[str, DataIterator], DataIterator],
    before_report: Callable[[], None],
    before_upload: Callable[["Checkpoint"], None],
) -> None:
    """Hooks into this worker's `ray.train.get_dataset_shard` and `ray.train.report`.

    Args:
        watched: Gets a dataset's name and Ray's shard, and returns the shard for the loop.
        before_report: Called as the worker enters a report.
        before_upload: Called with its checkpoint, if it has one, once all workers have entered that report.
    """
    from ray.train.v2._internal.execution.context import get_train_context
    from ray.train.v2._internal.execution.train_fn_utils import DistributedTrainFnUtils, get_train_fn_utils

    utils = get_train_fn_utils()
    if not isinstance(utils, DistributedTrainFnUtils):  # With num_workers=0, nothing is stored or resumed.
        return
    context = get_train_context()
    rays_report = utils.report
    rays_shard = utils.get_dataset_shard
    rays_meeting = context._sync_checkpoint_dir_name_across_ranks
    checkpoint: Checkpoint | None = None

    def report(*args: Any, **kwargs: Any) -> None:
        nonlocal checkpoint
        checkpoint = kwargs.get("checkpoint")
        before_report()
        try:
            rays_report(*args, **kwargs)
        finally:
            checkpoint = None

    def meet(*args: Any, **kwargs: Any) -> str:
        folder_name = rays_meeting(*args, **kwargs)
        if checkpoint is not None:
            before_upload(checkpoint)
        return folder_name

    utils.report = report
    utils.get_dataset_shard = lambda info: watched(info.dataset_name, rays_shard(info))
    context._sync_checkpoint_dir_name_across_ranks = meet
