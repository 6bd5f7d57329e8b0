"""What the trainer does with each dataset."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ray_torchsource._core.checks import whole_number
from ray_torchsource._ray.preprocess.options import BatchSize, checked_size

logger = logging.getLogger(__name__)

_FLAGS = (
    "fit",
    "split",
    "required",
    "transform",
    "use_stream_api",
    "global_shuffle",
    "randomize_block_order",
    "skip_seen_rows",
)


@dataclass(frozen=True, kw_only=True)
class DatasetConfig:
    """How one dataset reaches the training workers. A field left at None takes its default.

    Args:
        fit: Fit the preprocessor on this dataset. By default only "train".
        split: Give each worker an equal share, not all rows. By default only "train".
        required: Fail if the trainer is not given this dataset. Off by default.
        transform: Apply the preprocessor. On by default.
        transform_batch_size: Rows per call of the preprocessor, or "block". It wins over its own size.
        use_stream_api: Read and transform anew each epoch, the default. False does it once.
        stream_window_size: About how many bytes a stream may read ahead. None or -1 leaves it to Ray.
        global_shuffle: Shuffle all rows each epoch. Off by default.
        randomize_block_order: Shuffle the order of the blocks each epoch. Off by default.
        skip_seen_rows: After a failure, leave out the rows that the checkpoint had seen. On by default.
            False starts that epoch again.
    """

    fit: bool | None = None
    split: bool | None = None
    required: bool | None = None
    transform: bool | None = None
    transform_batch_size: BatchSize | None = None
    use_stream_api: bool | None = None
    stream_window_size: int | float | None = None
    global_shuffle: bool | None = None
    randomize_block_order: bool | None = None
    skip_seen_rows: bool | None = None

    def __post_init__(self) -> None:
        for name in _FLAGS:
            if not isinstance(getattr(self, name), bool | None):
                raise TypeError(f"{name} must be True or False, but got {getattr(self, name)!r}.")
        checked_size("transform_batch_size", self.transform_batch_size)
        if window_bytes(self) is not None and self.use_stream_api is False:
            raise ValueError(
                f"stream_window_size={self.stream_window_size!r} bounds a stream, and use_stream_api=False "
                "keeps the whole dataset. Remove one of the two."
            )


def window_bytes(config: DatasetConfig) -> int | None:
    size = config.stream_window_size
    if size is None or size == -1:
        return None
    # 1e9 is a common way to write a size; 0.25, Ray AIR's share of the object store, is refused.
    return whole_number(
        "stream_window_size", int(size) if isinstance(size, float) and size.is_integer() else size
    )


def resolve(given: Mapping[str, DatasetConfig], names: Collection[str]) -> dict[str, DatasetConfig]:
    """Each dataset's configuration, with the defaults filled in."""
    if not isinstance(given, Mapping) or not all(isinstance(c, DatasetConfig) for c in given.values()):
        raise TypeError(
            "dataset_config must map names to DatasetConfig, as in {'train': DatasetConfig()}, "
            f"but got {given!r}."
        )
    for name, config in given.items():
        if name == "*" or name in names:
            continue
        if config.required:
            raise ValueError(f"The dataset {name!r} is required, but datasets has only {list(names)}.")
        logger.warning("dataset_config names %r, which is not among the datasets %s.", name, list(names))
    configs = {name: _filled(name, given) for name in names}
    fitted = [name for name, config in configs.items() if config.fit]
    if len(fitted) > 1:
        raise ValueError(
            f"The preprocessor is fitted on one dataset, but fit is on for {fitted}. "
            "Pass fit=False for the others; it is on by default for 'train'."
        )
    return configs


def _filled(name: str, given: Mapping[str, DatasetConfig]) -> DatasetConfig:
    training = name == "train"
    config = given.get(name) or (None if training else given.get("*")) or DatasetConfig()
    defaults = DatasetConfig(
        fit=training, split=training, transform=True, use_stream_api=True, skip_seen_rows=True
    )
    return replace(defaults, **{field: value for field, value in vars(config).items() if value is not None})
