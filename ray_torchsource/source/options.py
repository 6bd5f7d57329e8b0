"""A read's options, checked once."""

from collections.abc import Sequence
from dataclasses import dataclass

from ray_torchsource._checks import one_of, whole_number


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    column_names: Sequence[str] | None = None
    unpack: bool = True
    index_column: str | None = None
    shuffle: bool = False
    seed: int | None = None
    epoch: int | None = None
    sharding: str = "auto"
    num_shards: int | None = None
    io_threads: int = 1
    retries: int = 0
    max_errors: int = 0
    verify: bool = True

    def __post_init__(self) -> None:
        one_of("sharding", self.sharding, ("auto", "worker_info", "none"))
        for name, minimum in ("io_threads", 1), ("retries", 0), ("max_errors", 0):
            whole_number(name, getattr(self, name), minimum=minimum)
        for name, minimum in ("seed", 0), ("epoch", 0), ("num_shards", 1):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), minimum=minimum)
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
            (self.index_column, "index_column", "Have the stream yield an id with each sample."),
            (self.io_threads > 1, "io_threads", "Read more shards at once instead, with num_shards."),
        ):
            if given:
                raise ValueError(f"{option} needs a map-style dataset, but {name} is a stream. {fix}")
