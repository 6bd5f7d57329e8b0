"""The classes by which one version of the loader deals an epoch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ray_torchsource._loader.indexed import IndexedSource
from ray_torchsource._loader.parquet import ParquetSource
from ray_torchsource._loader.streams.base import Stream
from ray_torchsource._loader.streams.kinds import stream_for
from ray_torchsource._loader.streams.source import StreamedSource


class Rules(NamedTuple):
    """The defaults are today's. Without `parquet`, a ParquetDataset is a stream like any other."""

    indexed: type[IndexedSource] = IndexedSource
    parquet: type[ParquetSource] | None = ParquetSource
    streamed: type[StreamedSource] = StreamedSource
    stream_for: Callable[[Any, str], Stream] = stream_for
    of_dataloader2: Callable[[Stream], Stream] = lambda todays: todays
