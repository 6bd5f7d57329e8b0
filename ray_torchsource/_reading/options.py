"""A read's options, declared and checked once."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from ray_torchsource._core.checks import one_of, whole_number

SHARDINGS = ("auto", "worker_info", "none")
# What a read derives from its seed, as mix(seed, epoch, purpose).
ORDER, TASK_DRAWS, SAMPLE_DRAWS, STREAM_SHUFFLE, SET_UP, EXPAND_DRAWS = range(6)
POSITION = "__position__"  # A job's own `index_column`, which in a stream counts through each shard.
T = TypeVar("T", bound=Callable[..., Any])


def _option(default: Any, text: str, minimum: int | None = None) -> Any:
    return field(default=default, metadata={"help": text, "minimum": minimum})


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The signatures, the docstrings and the command's flags all come from these fields."""

    column_names: Sequence[str] | None = _option(None, "Names for the fields of a tuple sample.")
    unpack: bool = _option(True, "Make a column of each field of a sample, not the one column `item`.")
    index_column: str | None = _option(None, "Add each sample's index under this name.")
    shuffle: bool = _option(False, "Read a map-style dataset in a new random order each epoch.")
    seed: int | None = _option(None, "Fixes the order and the samples' random draws.", 0)
    epoch: int | None = _option(None, "The epoch whose order and draws every pass uses.", 0)
    sharding: str = _option("auto", "How a stream is split: auto, by its own worker_info, or none.")
    num_shards: int | None = _option(None, "Tasks that read a stream.", 1)
    io_threads: int = _option(1, "Threads that fetch samples in each task.", 1)
    retries: int = _option(0, "Further tries of a failing sample.", 0)
    max_errors: int = _option(0, "Bad samples that one pass may skip.", 0)
    verify: bool = _option(True, "Check that all workers build the same dataset.")

    def __post_init__(self) -> None:
        one_of("sharding", self.sharding, SHARDINGS)
        for option in fields(self):
            value, minimum = getattr(self, option.name), option.metadata["minimum"]
            if minimum is not None and (value, option.default) != (None, None):
                whole_number(option.name, value, minimum=minimum)
        if self.sharding == "none" and (self.num_shards or 1) > 1:
            raise ValueError(f'sharding="none" reads in one task, but num_shards is {self.num_shards}.')
        if not isinstance(self.index_column, str | None):
            raise TypeError(f'index_column must be a name, such as "index", but got {self.index_column!r}.')

    def check_kind(self, name: str, *, map_style: bool) -> None:
        """Refuses options that this kind of dataset would have to ignore."""
        if map_style:
            if self.num_shards is not None or self.sharding == "worker_info":
                raise ValueError(
                    f'num_shards and sharding="worker_info" are for streams, but {name} is map-style and is '
                    "split by index. Leave them out; override_num_blocks sets the number of tasks."
                )
            return
        for given, option, fix in (
            (self.shuffle, "shuffle", "Shuffle inside the stream, or use Dataset.random_shuffle()."),
            (
                self.index_column not in (None, POSITION),
                "index_column",
                "Have the stream yield an id with each sample.",
            ),
            (self.io_threads > 1, "io_threads", "Read more shards at once instead, with num_shards."),
        ):
            if given:
                raise ValueError(f"{option} needs a map-style dataset, but {name} is a stream. {fix}")


def takes_read_options(target: T) -> T:
    """Spells out the `**read_options` of a function or class, in its signature and under its `Args:`."""
    function: Any = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
    signature = inspect.signature(function)
    parameters = [*signature.parameters.values()][:-1]
    parameters += inspect.signature(ReadOptions).parameters.values()
    function.__signature__ = signature.replace(parameters=parameters)
    lines = [f"\n    {option.name}: {option.metadata['help']}" for option in fields(ReadOptions)]
    target.__doc__ = inspect.cleandoc(target.__doc__ or "") + "".join(lines)
    return target
